"""Comparisons, tests for NaN and infinity, logic, and choices by a mask."""

from collections.abc import Callable

import torch

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.dtypes import to_torch_dtype
from fx2onnx.core.symbolic import Number
from fx2onnx.lowering.numerics import precise, sign_bit
from fx2onnx.lowering.registry import Promote, lowers, pointwise

aten, prims = torch.ops.aten, torch.ops.prims


def _float_test(test: Callable[[Builder, Value], Value], otherwise: bool = False) -> Callable[..., Value]:
    """A lowering for a predicate that has the same value for all integers."""
    return lambda g, x: test(g, x) if x.dtype.is_floating_point() else g.full(x.dims, otherwise, DType.BOOL)


pointwise(
    {
        (aten.eq, prims.eq): "Equal",
        (aten.ne, prims.ne): lambda g, x, other: ~g.Equal(x, other),
        (aten.lt, prims.lt): "Less",
        (aten.le, prims.le): "LessOrEqual",
        (aten.gt, prims.gt): "Greater",
        (aten.ge, prims.ge): "GreaterOrEqual",
        aten.isnan: _float_test(lambda g, x: g.IsNaN(x)),
        aten.isinf: _float_test(lambda g, x: g.IsInf(x)),
        aten.isposinf: _float_test(lambda g, x: g.IsInf(x, detect_negative=0)),
        aten.isneginf: _float_test(lambda g, x: g.IsInf(x, detect_positive=0)),
        (aten.isfinite, prims.isfinite): _float_test(lambda g, x: g.Abs(x) < torch.inf, otherwise=True),
    },
    Promote.COMMON,
)
pointwise({aten.logical_and: "And", aten.logical_or: "Or", aten.logical_xor: "Xor", aten.logical_not: "Not"})


@lowers(aten.signbit, prims.signbit)
def signbit(g: Builder, x: Value) -> Value:
    return sign_bit(g, x) if x.dtype.is_floating_point() else g.cast(x, DType.INT64) < 0


@lowers(aten.isclose)
def isclose(g: Builder, x: Value, other: Value, rtol: float, atol: float, equal_nan: bool) -> Value:
    same = g.Equal(x, other)
    if not x.dtype.is_floating_point():
        x, other = g.cast(x, DType.FLOAT), g.cast(other, DType.FLOAT)
    elif equal_nan:
        same = same | (g.IsNaN(x) & g.IsNaN(other))
    if rtol == 0 and atol == 0:
        return same
    error = precise(g, g.Abs(x - other))
    return same | ((error < torch.inf) & (error <= g.Abs(precise(g, other) * rtol) + atol))


@lowers(
    *(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar, prims.where),
)
def where(g: Builder, condition: Value, x: Value | Number, other: Value | Number) -> Value:
    return g.Where(g.cast(condition, DType.BOOL), g.value(x, g.result.dtype), g.value(other, g.result.dtype))


@lowers(aten.masked_fill)
def masked_fill(g: Builder, x: Value, mask: Value, fill: Value | Number) -> Value:
    return where(g, mask, fill, x)


@lowers(aten.nan_to_num)
def nan_to_num(g: Builder, x: Value, nan: float | None, posinf: float | None, neginf: float | None) -> Value:
    if not x.dtype.is_floating_point():
        return x
    limits = torch.finfo(to_torch_dtype(x.dtype))
    y = g.Where(g.IsNaN(x), nan or 0.0, x)
    y = g.Where(g.Equal(x, torch.inf), limits.max if posinf is None else posinf, y)
    return g.Where(g.Equal(x, -torch.inf), limits.min if neginf is None else neginf, y)


@lowers(aten.fmax, prims.fmax, promote=Promote.RESULT)
def fmax(g: Builder, x: Value, other: Value) -> Value:
    return _unless_nan(g, x > other, x, other)


@lowers(aten.fmin, prims.fmin, promote=Promote.RESULT)
def fmin(g: Builder, x: Value, other: Value) -> Value:
    return _unless_nan(g, x < other, x, other)


def _unless_nan(g: Builder, prefers_x: Value, x: Value, other: Value) -> Value:
    return g.Where(prefers_x | g.IsNaN(other) if x.dtype.is_floating_point() else prefers_x, x, other)
