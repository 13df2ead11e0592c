"""How two values, from two arms of a branch or two turns of a loop, become one value of the graph."""

from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx

from fx2onnx.capture.control_flow.lists import JoinError, TracedList, join_sequences
from fx2onnx.capture.shapes.layouts import DimOrder, dense_order, dense_type
from fx2onnx.capture.tracer.scalars import DTYPE_OF_KIND, NUMBER_TYPES, kind_of
from fx2onnx.capture.tracer.tensors import Storage, Traced
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Size, Symbolic, expr_of
from fx2onnx.core.types import SequenceType, TensorType

aten = torch.ops.aten

# A Python number's form is its type. It crosses a graph's boundary as a 0-d tensor.
AbstractValue: TypeAlias = TensorType | SequenceType | type
JOINABLE = (Tensor, TracedList, fx.Node, *NUMBER_TYPES)
_KINDS = [bool, int, float]


def abstract_value_of(tracer: Tracer, value: Any) -> AbstractValue:
    if isinstance(value, NUMBER_TYPES):
        return kind_of(value)
    if isinstance(value, TracedList):
        return replace(value.typed, kinds=value.kinds)
    typed = tracer.traced(value).storage_view.type if isinstance(value, Tensor) else value.meta["type"]
    if isinstance(typed, SequenceType):
        return typed
    return TensorType.contiguous(typed.dtype, [tracer.shape_env.current(size) for size in typed.shape])


def join(
    tracer: Tracer, a: AbstractValue, b: AbstractValue, first_is_taken: bool | None = None
) -> AbstractValue:
    """A form that holds both. `first_is_taken` tells which of them the example has, if that is known."""
    if isinstance(a, type) and isinstance(b, type):
        return max(a, b, key=_KINDS.index)
    if isinstance(a, SequenceType) and isinstance(b, SequenceType):
        return replace(join_sequences(a, b), kinds=a.kinds | b.kinds)
    for number, tensor in ((a, b), (b, a)):
        is_scalar = isinstance(tensor, TensorType) and not tensor.shape
        if is_scalar and isinstance(number, type) and torch.can_cast(DTYPE_OF_KIND[number], tensor.dtype):  # type: ignore[union-attr]
            return tensor
    if (
        not (isinstance(a, TensorType) and isinstance(b, TensorType))
        or a.dtype != b.dtype
        or len(a.shape) != len(b.shape)
    ):
        raise JoinError(f"either {_describe(a)} or {_describe(b)}")

    def either(m: Size, n: Size) -> Size:
        hint = None if first_is_taken is None else tracer.shape_env.hint(expr_of(m if first_is_taken else n))
        return m if m == n else tracer.shape_env.new_size(hint)

    return TensorType.contiguous(a.dtype, list(map(either, a.shape, b.shape)))


def type_in_graph(form: AbstractValue) -> TensorType | SequenceType:
    return TensorType.contiguous(DTYPE_OF_KIND[form], ()) if isinstance(form, type) else form


def to_graph_value(tracer: Tracer, value: Any, form: AbstractValue) -> fx.Node:
    """The value as a node of this form."""
    tracer.cut_gradients([value])
    if isinstance(value, NUMBER_TYPES):
        value = tracer.record(aten.scalar_tensor.default, (value,), {"dtype": type_in_graph(form).dtype})
    node = value.node if isinstance(value, TracedList) else tracer.argument(value)
    if isinstance(form, SequenceType) and node.meta["type"].is_empty:
        return tracer.primitive(Primitive.SEQUENCE, (), form)
    return node


def from_graph_value(
    tracer: Tracer, node: fx.Node, form: AbstractValue, symbol: Symbolic | None = None
) -> Any:
    """What the model sees of a node of this form. A number becomes `symbol`, or a new one."""
    if isinstance(form, SequenceType):
        return TracedList(tracer, node, form.kinds)
    if isinstance(form, type):
        symbol = tracer.shape_env.new_number(form) if symbol is None else symbol
        node = tracer.node(aten.item.default, (node,), {}, symbol)
    return tracer.results(node)


def dim_order_of(tracer: Tracer, value: Any) -> DimOrder | None:
    """The order of a dense tensor's axes in memory. None for another layout, and for an unknown one."""
    if not isinstance(value, Tensor):
        return ()
    view = tracer.traced(value).storage_view
    return dense_order(view.type) if view.storage.is_layout_known else None


def lay_out(value: Any, order: DimOrder | None) -> Any:
    """A tensor that was just received, in the layout that it was sent in. Forms leave layouts out."""
    if not isinstance(value, Traced):
        return value
    view = value.storage_view
    if order is None:
        view.storage.is_layout_known = not view.type.shape
    elif list(order) != sorted(order):
        view.type = dense_type(view.type.dtype, view.type.shape, order)
        return Traced(value.tracer, view)
    return value


def memory_of(tracer: Tracer, value: Any) -> Storage | None:
    if isinstance(value, TracedList):
        return value.storage
    return tracer.traced(value).storage_view.storage if isinstance(value, Tensor) else None


def _describe(form: AbstractValue) -> str:
    if isinstance(form, type):
        return f"a Python {form.__name__}"
    return "a list" if isinstance(form, SequenceType) else str(form)
