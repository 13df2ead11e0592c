"""An entry of `custom_translation_table` as a lowering. The function is called as torch.onnx calls it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import evaluator
from torch._ops import OpOverload

from fx2onnx.builder import Builder, Type, Value
from fx2onnx.builder.fragments import emit_fragment
from fx2onnx.core.errors import Refusal
from fx2onnx.core.op_schemas import PLACEMENT, arguments_of
from fx2onnx.core.symbolic import Symbolic, is_static
from fx2onnx.extensions.failures import blaming
from fx2onnx.extensions.opsets import typed_at_opset
from fx2onnx.extensions.recording import Recorder
from fx2onnx.lowering import LOWERINGS, Lowering, Promote


def lowering_from(op: OpOverload, function: Callable[..., Any]) -> Lowering:
    """The lowering that records an ONNX Script function and emits its nodes."""

    def lowering(g: Builder, *args: Any, **kwargs: Any) -> Any:
        with blaming(function):
            results = _translate(g, op, function, args, kwargs)
        return results if _returns_several(op) else results[0]

    # Translations count on operands of one dtype, which torch.onnx sees to beforehand.
    ours = LOWERINGS.get(op, Lowering(lowering))
    promote = Promote.RESULT if ours.promote is Promote.PRECISE else ours.promote
    return Lowering(lowering, promote if torch.Tag.pointwise in op.tags else None, ours.keep, as_called=True)


def _translate(
    g: Builder, op: OpOverload, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Value]:
    recorder = Recorder(g.spelling)

    def convert(arg: Any) -> Any:
        if isinstance(arg, list):
            return [convert(item) for item in arg]
        if isinstance(arg, (Value, Symbolic)):
            return recorder.proxy(g.value(arg))
        return str(arg) if isinstance(arg, (torch.device, torch.layout, torch.memory_format)) else arg

    args, kwargs = _with_required_defaults(op, function, args, kwargs)
    with evaluator.default_as(recorder):
        returned = function(*map(convert, args), **{name: convert(arg) for name, arg in kwargs.items()})
        if _returns_several(op) and _is_sequence(returned, len(g.results)):
            returned = [recorder.op.SequenceAt(returned, index) for index in range(len(g.results))]
        results = list(returned) if isinstance(returned, (list, tuple)) else [returned]
        if len(results) != len(g.results) or any(result is None for result in results):
            raise Refusal(f"Its translation must return {len(g.results)} value(s), one for each result.")
        model = recorder.finish(results)
    fragment = typed_at_opset(model, g.spelling)
    types = [_result_type(value, traced) for value, traced in zip(fragment.outputs, g.results)]
    return list(emit_fragment(g, fragment, recorder.sources, types))


def _with_required_defaults(
    op: OpOverload, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments, plus the operator's defaults for parameters that the function requires."""
    parameters = inspect.signature(function).parameters
    required = [p for p in parameters.values() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    left_out = [a for a in arguments_of(op)[len(args) : len(required)] if not a.is_keyword]
    needed = {
        a.name: a.default
        for a in arguments_of(op)
        if a.is_keyword and a.name in parameters and parameters[a.name].default is inspect.Parameter.empty
    }
    given = {name: arg for name, arg in kwargs.items() if name in parameters or name not in PLACEMENT}
    if given.get("dtype", 0) is None:
        given["dtype"] = -1
    return [*args, *(a.default for a in left_out)], needed | given


def _returns_several(op: OpOverload) -> bool:
    returns = op._schema.returns
    return len(returns) != 1 or isinstance(returns[0].type, torch.ListType)


def _is_sequence(returned: Any, count: int) -> bool:
    producer = returned.producer() if isinstance(returned, ir.Value) else None
    return producer is not None and (count > 1 or "Sequence" in producer.op_type)


def _result_type(value: ir.Value, traced: Type) -> Type:
    """The traced sizes, with the dtype that the translation gives. The interpreter casts it if need be."""
    if value.shape is not None:
        dims = [dim if isinstance(dim, int) else None for dim in value.shape]
        clashes = any(m is not None and is_static(n) and m != n for m, n in zip(dims, traced.dims))
        if clashes or len(dims) != traced.rank:
            raise Refusal(f"Its translation gives the shape {value.shape}, but the operator gives {traced}.")
    return Type(value.dtype or traced.dtype, traced.dims)
