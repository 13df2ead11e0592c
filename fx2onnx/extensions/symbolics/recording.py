"""Calls a symbolic function with its arguments as the TorchScript exporter passes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import onnx
import torch
from torch.onnx import JitScalarType

from fx2onnx.core.errors import Refusal
from fx2onnx.core.pytree import flattened
from fx2onnx.core.symbolic import SYMBOLIC_TYPES
from fx2onnx.extensions.symbolics.context import GraphContext
from fx2onnx.extensions.symbolics.values import LIST, JitTensorType, JitValue

# For a tensor or a symbolic number: its type, and what reads its content if it is a constant.
Describe: TypeAlias = Callable[[Any], tuple[JitTensorType, Callable[[], torch.Tensor] | None]]
VARIABLES = (torch.Tensor, *SYMBOLIC_TYPES)


class Recorded(NamedTuple):
    """What one call of a symbolic function built."""

    model: onnx.ModelProto
    inputs: list[Any]  # the argument that each input of the model stands for
    is_given: list[bool]  # for each result, whether it is an output of the model, and not None
    is_single: bool  # whether it returned a value, and not a tuple


def record_function(
    symbolic: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    opset: int,
    describe: Describe,
) -> Recorded:
    """Runs the symbolic of a Function, which gets values for tensors and all else as it is."""
    g = GraphContext(opset)

    def convert(arg: Any) -> Any:
        if isinstance(arg, (tuple, list)) and any(isinstance(item, VARIABLES) for item in flattened(arg)):
            return (list if isinstance(arg, list) else tuple)(map(convert, arg))
        return g.argument(arg, *describe(arg)) if isinstance(arg, VARIABLES) else arg

    return _finish(g, symbolic(g, *map(convert, args), **{name: convert(x) for name, x in kwargs.items()}))


def record_operator(
    symbolic: Callable[..., Any], args: Sequence[Any], opset: int, describe: Describe
) -> Recorded:
    """Runs the symbolic of an operator, which gets a value for every argument of the schema."""
    g = GraphContext(opset)

    def convert(arg: Any) -> JitValue:
        if isinstance(arg, VARIABLES):
            return g.argument(arg, *describe(arg))
        if isinstance(arg, (tuple, list)) and not all(isinstance(item, (int, float)) for item in arg):
            return g.list_of(map(convert, arg))
        if arg is None or isinstance(arg, (torch.device, torch.layout, torch.memory_format)):
            return g.none()
        return g.constant(int(JitScalarType.from_dtype(arg)) if isinstance(arg, torch.dtype) else arg)

    return _finish(g, symbolic(g, *map(convert, args)))


def _finish(g: GraphContext, returned: Any) -> Recorded:
    if type(returned) is JitValue and returned.node().kind() == LIST:
        returned = returned.node().sources
    is_single = not isinstance(returned, (tuple, list))
    results = [returned] if is_single else list(returned)
    if other := [type(result) for result in results if result is not None and type(result) is not JitValue]:
        raise Refusal(f"It returns a {other[0].__name__}, and not what g.op gives.")
    is_given = [result is not None and not result.node().mustBeNone() for result in results]
    if not any(is_given):
        raise Refusal("It returns no value.")
    model = g.finish([result for result, given in zip(results, is_given) if given])
    if not all(output.type.WhichOneof("value") in (None, "tensor_type") for output in model.graph.output):
        raise Refusal("It returns a sequence or an optional, and only tensors are supported.")
    return Recorded(model, [g.arguments[entry.name] for entry in model.graph.input], is_given, is_single)
