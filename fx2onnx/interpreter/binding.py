"""Hands a node's arguments to its lowering: bound by the schema, promoted, and none of them ignored."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.dtypes import onnx_dtype, to_torch_dtype
from fx2onnx.core.errors import Refusal
from fx2onnx.core.op_schemas import PLACEMENT, Argument, arguments_of, bind
from fx2onnx.core.symbolic import Symbolic
from fx2onnx.lowering import Lowering, Promote

_HALVES = (DType.FLOAT16, DType.BFLOAT16)


class _Accepts(NamedTuple):
    positional: float
    keywords: frozenset[str] | None  # None for any


def call_lowering(g: Builder, lowering: Lowering, node: fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a lowering with the node's arguments. Refuses one that it would ignore, unless at its default."""
    op = node.target
    if not isinstance(op, OpOverload):
        return lowering.function(g, *args, **kwargs)
    given = bind(op, args, kwargs)
    schema = [argument for argument in arguments_of(op) if argument.name not in PLACEMENT]
    if lowering.promote is not None:
        given |= _promoted(g, lowering, {a.name: given[a.name] for a in schema if _is_operand(a, lowering)})
    if lowering.as_called:
        return lowering.function(
            g, *list(given.values())[: len(args)], **{name: given[name] for name in kwargs}
        )

    accepts = _accepted_by(lowering.function)
    positional, named = list[Any](), {}
    for argument in schema:
        value = _spread(given[argument.name], argument)
        if argument.is_keyword and (accepts.keywords is None or argument.name in accepts.keywords):
            named[argument.name] = value
        elif not argument.is_keyword and len(positional) < accepts.positional:
            positional.append(value)
        elif not _may_be_left_out(argument, given[argument.name], lowering):
            raise Refusal(
                f"Its argument {argument.name}={value!r} is not supported. Leave it at its default."
            )
    return lowering.function(g, *positional, **named)


@functools.cache
def _accepted_by(function: Callable[..., Any]) -> _Accepts:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    kinds = [parameter.kind for parameter in parameters]
    count = (
        float("inf")
        if inspect.Parameter.VAR_POSITIONAL in kinds
        else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    )
    return _Accepts(
        count, None if inspect.Parameter.VAR_KEYWORD in kinds else frozenset(p.name for p in parameters)
    )


def _spread(value: Any, argument: Argument) -> Any:
    """The argument with one item for each axis: `stride=[2]` stands for a 2 on each."""
    if argument.length and isinstance(value, int):
        value = [value]
    return (
        value * argument.length if argument.length and isinstance(value, list) and len(value) == 1 else value
    )


def _may_be_left_out(argument: Argument, value: Any, lowering: Lowering) -> bool:
    if argument.name == "dtype" and lowering.promote in (Promote.RESULT, Promote.PRECISE):
        return True  # promotion has applied it
    return not isinstance(value, Value) and value == argument.default


def _is_operand(argument: Argument, lowering: Lowering) -> bool:
    is_scalar = argument.type == "number" and argument.name in ("self", "other")
    return (is_scalar or "Tensor" in argument.type) and argument.name not in lowering.keep


def _promoted(g: Builder, lowering: Lowering, operands: dict[str, Any]) -> dict[str, Any]:
    if lowering.promote is Promote.COMMON:
        dtype = _common_dtype(tuple(_promotion_key(x) for x in operands.values() if x is not None))
    else:
        dtype = g.result.dtype
    wide = DType.FLOAT if lowering.promote is Promote.PRECISE and dtype in _HALVES else dtype

    def convert(operand: Any) -> Any:
        if isinstance(operand, list):
            return [convert(item) for item in operand]
        return None if operand is None else g.value(operand, wide)

    return {name: convert(operand) for name, operand in operands.items()}


def _promotion_key(operand: Any) -> Any:
    """All that promotion looks at: a number's kind, or a tensor's dtype and whether it has dimensions."""
    if isinstance(operand, Value):
        return to_torch_dtype(operand.dtype), min(operand.rank, 1)
    return operand.kind if isinstance(operand, Symbolic) else type(operand)


@functools.cache
def _common_dtype(keys: tuple[Any, ...]) -> DType:
    samples = [
        key() if isinstance(key, type) else torch.empty([0] * key[1], dtype=key[0], device="cpu")
        for key in keys
    ]
    return onnx_dtype(
        elementwise_dtypes(*samples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]
    )
