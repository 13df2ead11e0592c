"""Uniform, normal and integer samples. The other distributions are decompositions of these."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.core.dtypes import to_torch_dtype
from fx2onnx.core.errors import Refusal
from fx2onnx.core.symbolic import Size, certainly, is_static
from fx2onnx.lowering.numerics import computing_dtype, is_half
from fx2onnx.lowering.reducing import reduce
from fx2onnx.lowering.registry import lowers

aten = torch.ops.aten

_WIDEST_SPAN_OF_ONE_DRAW = 2**32


def _digits_of(dtype: DType) -> int:
    return 1 - round(math.log2(torch.finfo(to_torch_dtype(dtype)).eps))


def _sample(g: Builder, op_type: str, dims: Sequence[Size], dtype: DType) -> Value:
    typed = Type(dtype, tuple(dims))
    if dims and is_static(*dims):
        return g.op(op_type, shape=dims, dtype=dtype, outputs=typed)
    return g.op(f"{op_type}Like", g.full(dims, 0, dtype), dtype=dtype, outputs=typed)


def _uniform(g: Builder, dims: Sequence[Size], dtype: DType) -> Value:
    """Samples from [0, 1)."""
    digits = _digits_of(dtype)
    if is_half(dtype):  # rounded down, so that none becomes 1
        return g.Floor(_uniform(g, dims, DType.FLOAT) * 2**digits) / 2**digits
    if g.supports("RandomUniform"):
        return _sample(g, "RandomUniform", dims, dtype)
    # ONNX Runtime has no Random operators from opset 22. Dropout's mask is its only randomness there.
    ones = g.full([*dims, digits], 1, DType.FLOAT)
    _, coins = g.Dropout(ones, 0.5, True, outputs=[ones.typed, Type(DType.BOOL, ones.dims)])
    return reduce(g, "ReduceSum", g.cast(coins, dtype) * [0.5**place for place in range(1, digits + 1)], -1)


def _refuse_generator(options: dict[str, object]) -> None:
    if options.get("generator") is not None:
        raise Refusal("ONNX cannot follow a torch.Generator. Leave it out, or pass the samples as an input.")


@lowers(aten.rand, aten.rand_like)
def rand(g: Builder, sizes: object, **options: object) -> Value:
    _refuse_generator(options)
    return _uniform(g, g.result.dims, g.result.dtype)


@lowers(aten.randn, aten.randn_like)
def randn(g: Builder, sizes: object, **options: object) -> Value:
    _refuse_generator(options)
    dims, dtype = g.result.dims, computing_dtype(g.result.dtype)
    if g.supports("RandomNormal"):
        return _sample(g, "RandomNormal", dims, dtype)
    radius = g.Sqrt(g.Log(1 - _uniform(g, dims, dtype)) * -2)  # the Box-Muller transform
    return radius * g.Cos(_uniform(g, dims, dtype) * math.tau)


def _integers_below(g: Builder, dims: Sequence[Size], span: Size | Value) -> Value:
    return g.cast(_uniform(g, dims, DType.DOUBLE) * g.value(span, DType.DOUBLE), DType.INT64)


@lowers(aten.randint, aten.randint_like)
def randint(g: Builder, *arguments: Any, **options: object) -> Value:
    """The bounds are `high` or `low, high`, beside a list of sizes or after a tensor to take them from."""
    _refuse_generator(options)
    *_, low, high = 0, *(arguments[:-1] if isinstance(arguments[-1], list) else arguments[1:])
    dims, span = g.result.dims, high - low
    if not certainly(span > _WIDEST_SPAN_OF_ONE_DRAW):
        return _integers_below(g, dims, span) + low
    halves = _integers_below(g, [2, *dims], 2**32)
    bits = g.cast(g.Gather(halves, 0) * 2**32 + g.Gather(halves, 1), DType.UINT64)
    return g.cast(g.Mod(bits, g.constant(span, DType.UINT64)), DType.INT64) + low


@lowers(aten.randperm)
def randperm(g: Builder, count: Size, **options: object) -> Value:
    _refuse_generator(options)
    return g.TopK(_uniform(g, [count], DType.DOUBLE), [count], outputs=2)[1]
