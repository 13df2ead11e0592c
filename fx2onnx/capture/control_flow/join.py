"""Joins the values of two branches, or of two iterations of a loop, into one value of the graph."""

from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from fx2onnx.capture.control_flow.lists import JoinError, TracedList, join_sequences
from fx2onnx.capture.shapes.layouts import DimOrder, dense_order, dense_type
from fx2onnx.capture.tracer.scalars import DTYPE_OF_KIND, NUMBER_TYPES, number_type_of
from fx2onnx.capture.tracer.tensors import Storage, Traced
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Size, Symbolic, expr_of
from fx2onnx.core.types import SequenceType, TensorType

aten = torch.ops.aten

# A number's abstract value is its Python type. It crosses a graph's boundary as a 0-d tensor.
AbstractValue: TypeAlias = TensorType | SequenceType | type
JOINABLE = (Tensor, TracedList, fx.Node, *NUMBER_TYPES)
_KINDS = [bool, int, float]


def flatten_joinable(tree: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """As `tree_flatten`, but a `TracedList` stays one leaf."""
    return pytree.tree_flatten(tree, is_leaf=lambda value: isinstance(value, JOINABLE))


def abstract_value_of(tracer: Tracer, value: Any) -> AbstractValue:
    """The type of a tensor, list, number or node, without its layout."""
    if isinstance(value, NUMBER_TYPES):
        return number_type_of(value)
    if isinstance(value, TracedList):
        return replace(value.typed, kinds=value.kinds)
    typed = tracer.traced(value).storage_view.type if isinstance(value, Tensor) else value.meta["type"]
    if isinstance(typed, SequenceType):
        return typed
    return TensorType.contiguous(typed.dtype, [tracer.shape_env.current(size) for size in typed.shape])


def join(
    tracer: Tracer, a: AbstractValue, b: AbstractValue, first_is_taken: bool | None = None
) -> AbstractValue:
    """The abstract value that covers both. Raises `JoinError` if there is none.

    `first_is_taken` tells which of the two the example has, if that is known.
    """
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


def type_in_graph(aval: AbstractValue) -> TensorType | SequenceType:
    """The type of the node that carries an abstract value."""
    return TensorType.contiguous(DTYPE_OF_KIND[aval], ()) if isinstance(aval, type) else aval


def to_graph_value(tracer: Tracer, value: Any, aval: AbstractValue) -> fx.Node:
    """The value as a node, of the type that carries `aval`."""
    tracer.cut_gradients([value])
    if isinstance(value, NUMBER_TYPES):
        value = tracer.record(aten.scalar_tensor.default, (value,), {"dtype": type_in_graph(aval).dtype})
    node = value.node if isinstance(value, TracedList) else tracer.argument(value)
    if isinstance(aval, SequenceType) and node.meta["type"].is_empty:
        return tracer.primitive(Primitive.SEQUENCE, (), aval)
    return node


def from_graph_value(
    tracer: Tracer, node: fx.Node, aval: AbstractValue, symbol: Symbolic | None = None
) -> Any:
    """What the model sees of a node that carries `aval`. A number becomes `symbol`, or a new one."""
    if isinstance(aval, SequenceType):
        return TracedList(tracer, node, aval.kinds)
    if isinstance(aval, type):
        symbol = tracer.shape_env.new_number(aval) if symbol is None else symbol
        node = tracer.node(aten.item.default, (node,), {}, symbol)
    return tracer.results(node)


def dim_order_of(tracer: Tracer, value: Any) -> DimOrder | None:
    """The order of a dense tensor's axes in memory. None for another layout, and for an unknown one."""
    if not isinstance(value, Tensor):
        return ()
    view = tracer.traced(value).storage_view
    return dense_order(view.type) if view.storage.is_layout_known else None


def lay_out(value: Any, order: DimOrder | None) -> Any:
    """Gives a tensor from a subgraph the layout that it had there, which abstract values leave out."""
    if not isinstance(value, Traced):
        return value
    view = value.storage_view
    if order is None:
        view.storage.is_layout_known = not view.type.shape
    elif list(order) != sorted(order):
        view.type = dense_type(view.type.dtype, view.type.shape, order)
        return Traced(value.tracer, view)
    return value


def storage_of(tracer: Tracer, value: Any) -> Storage | None:
    """The storage of a tensor or a traced list, or None for any other value."""
    if isinstance(value, TracedList):
        return value.storage
    return tracer.traced(value).storage_view.storage if isinstance(value, Tensor) else None


def _describe(aval: AbstractValue) -> str:
    if isinstance(aval, type):
        return f"a Python {aval.__name__}"
    return "a list" if isinstance(aval, SequenceType) else str(aval)
