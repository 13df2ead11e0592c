"""Sums, means, extremes, tests, variances and norms over axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from fx2onnx.builder import Builder, DType, Value, inputs_of
from fx2onnx.core.symbolic import Number, certainly, is_static
from fx2onnx.lowering.cumulative import running_product
from fx2onnx.lowering.numerics import precise
from fx2onnx.lowering.reducing import Axes, any_of, axes_of, count_of, merged_last, reduce, reduced_dims
from fx2onnx.lowering.registry import Promote, lowers, pointwise

aten, prims = torch.ops.aten, torch.ops.prims


@lowers(aten.sum, promote=Promote.RESULT)
def sum_(g: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    if x.dtype.is_floating_point():
        return reduce(g, "ReduceSum", x, dim, keepdim)
    if _is_narrow(x):
        return reduce(g, "ReduceSum", g.cast(x, DType.INT64), dim, keepdim)
    # The runtime's ReduceSum adds integers in float64. Its CumSum is exact.
    return _last(g, g.CumSum(_rows(g, x, dim, 0), -1), x, dim, keepdim)


@lowers(aten.prod, promote=Promote.RESULT)
def prod(g: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    if x.dtype.is_floating_point():
        return reduce(g, "ReduceProd", x, dim, keepdim)
    # The runtime's ReduceProd multiplies integers in float64.
    return _last(g, running_product(g, _rows(g, x, dim, 1), -1), x, dim, keepdim)


def _is_narrow(x: Value) -> bool:
    """Whether the integers are known to have 32 bits at most."""
    producer = x.producer()
    source = inputs_of(producer)[0] if producer is not None and producer.op_type == "Cast" else x
    return any(not value.dtype.is_floating_point() and value.dtype.bitwidth < 64 for value in (x, source))


def _rows(g: Builder, x: Value, dim: Axes, neutral: int) -> Value:
    """What goes into each result as an int64 row that is not empty."""
    rows = merged_last(g, g.cast(x, DType.INT64), dim)
    if certainly(rows.dims[-1] > 0):
        return rows
    return g.Pad(rows, [0] * (2 * rows.rank - 1) + [1], neutral)


def _last(g: Builder, running: Value, x: Value, dim: Axes, keepdim: bool) -> Value:
    return g.reshape(g.Gather(running, -1, axis=-1), reduced_dims(x, axes_of(x, dim), keepdim))


@lowers(aten.nansum)
def nansum(g: Builder, x: Value, dim: Axes, keepdim: bool, *, dtype: DType | None) -> Value:
    known = g.Where(g.IsNaN(x), 0, x) if x.dtype.is_floating_point() else x
    return sum_(g, g.cast(known, g.result.dtype), dim, keepdim)


@lowers(aten.count_nonzero)
def count_nonzero(g: Builder, x: Value, dim: Axes) -> Value:
    return sum_(g, g.cast(x, DType.BOOL), dim)


@lowers(aten.mean, promote=Promote.RESULT)
def mean(g: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    count = count_of(x, dim)
    if certainly(count > 0):
        return reduce(g, "ReduceMean", x, dim, keepdim)
    # The mean of nothing is NaN, where ReduceMean gives 0.
    return reduce(g, "ReduceSum", precise(g, x), dim, keepdim) / count


def _has_nan(g: Builder, x: Value, dim: Axes, keepdim: bool) -> Value:
    """Whether any element is NaN, told in one pass: a sum of magnitudes is NaN only then."""
    return g.IsNaN(reduce(g, "ReduceL1", x, dim, keepdim))


def extreme(which: str, g: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    """The "Max" or "Min", which is NaN if any element is. The runtime's own skips most NaNs."""
    if x.dtype == DType.BOOL:
        return reduce(g, f"Reduce{which}", g.cast(x, DType.INT32), dim, keepdim) > 0
    found = reduce(g, f"Reduce{which}", x, dim, keepdim)
    return g.Where(_has_nan(g, x, dim, keepdim), math.nan, found) if x.dtype.is_floating_point() else found


def position_of_extreme(which: str, g: Builder, x: Value, dim: int | None, keepdim: bool) -> Value:
    """The position of the first NaN, or else of the first "Max" or "Min"."""
    if dim is None or x.rank == 0:
        return g.reshape(
            position_of_extreme(which, g, g.flatten(x), 0, False), [1] * x.rank if keepdim else []
        )
    along = {"axis": dim % x.rank, "keepdims": keepdim}
    found = g.op(f"Arg{which}", x, **along)
    if not x.dtype.is_floating_point():
        return found
    return g.Where(_has_nan(g, x, dim, keepdim), g.ArgMax(g.cast(g.IsNaN(x), DType.INT32), **along), found)


def _extreme_and_position(which: str, g: Builder, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return extreme(which, g, x, dim, keepdim), position_of_extreme(which, g, x, dim, keepdim)


lowers(aten.amax, aten.max.default)(functools.partial(extreme, "Max"))
lowers(aten.amin, aten.min.default)(functools.partial(extreme, "Min"))
lowers(aten.argmax)(functools.partial(position_of_extreme, "Max"))
lowers(aten.argmin)(functools.partial(position_of_extreme, "Min"))
lowers(aten.max.dim)(functools.partial(_extreme_and_position, "Max"))
lowers(aten.min.dim)(functools.partial(_extreme_and_position, "Min"))


@lowers(aten.aminmax)
def aminmax(g: Builder, x: Value, *, dim: int | None, keepdim: bool) -> tuple[Value, Value]:
    return extreme("Min", g, x, dim, keepdim), extreme("Max", g, x, dim, keepdim)


@lowers(aten.any)
def any_(g: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    """Unlike in other reductions, [] names no axis."""
    mask = g.cast(x, DType.BOOL)
    return mask if dim == [] else any_of(g, mask, dim, keepdim)


@lowers(aten.all)
def all_(g: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    mask = g.cast(x, DType.BOOL)
    return mask if dim == [] else extreme("Min", g, mask, dim, keepdim)


@lowers(aten.var_mean.correction, promote=Promote.PRECISE)
def var_mean(
    g: Builder, x: Value, dim: Axes, *, correction: Number | None, keepdim: bool
) -> tuple[Value, Value]:
    centre = mean(g, x, dim, keepdim=True)
    deviation = x - centre
    freedom = count_of(x, dim) - (1 if correction is None else correction)
    divisor = max(freedom, 0) if is_static(freedom) else g.Relu(g.value(freedom, x.dtype))
    variance = reduce(g, "ReduceSum", deviation * deviation, dim, keepdim) / divisor
    return variance, centre if keepdim else g.squeeze(centre, *axes_of(x, dim))


@lowers(aten.std_mean.correction, promote=Promote.PRECISE)
def std_mean(g: Builder, x: Value, dim: Axes, **options: Any) -> tuple[Value, Value]:
    variance, centre = var_mean(g, x, dim, **options)
    return g.Sqrt(variance), centre


@lowers(aten.var.correction, promote=Promote.PRECISE)
def var(g: Builder, x: Value, dim: Axes, **options: Any) -> Value:
    return var_mean(g, x, dim, **options)[0]


@lowers(aten.std.correction, promote=Promote.PRECISE)
def std(g: Builder, x: Value, dim: Axes, **options: Any) -> Value:
    return std_mean(g, x, dim, **options)[0]


@lowers(aten.logsumexp, promote=Promote.PRECISE)
def logsumexp(g: Builder, x: Value, dim: Axes, keepdim: bool) -> Value:
    """The runtime's ReduceLogSumExp underflows in a row that starts with -inf."""
    peak = reduce(g, "ReduceMax", x, dim, keepdims=True)
    shift = g.Where(g.IsInf(peak), 0, peak)
    total = g.Log(reduce(g, "ReduceSum", g.Exp(x - shift), dim, keepdims=True)) + shift
    return total if keepdim else g.squeeze(total, *axes_of(x, dim))


@lowers(aten.linalg_vector_norm, promote=Promote.PRECISE)
def vector_norm(g: Builder, x: Value, order: float, dim: Axes, keepdim: bool) -> Value:
    if order == 0:
        return sum_(g, g.cast(x, DType.BOOL), dim, keepdim)
    if count_of(x, dim) == 1:  # whose square might overflow
        return g.reshape(g.Abs(x), reduced_dims(x, axes_of(x, dim), keepdim))
    if order in (1, 2):
        return reduce(g, f"ReduceL{order:.0f}", x, dim, keepdim)
    if order in (math.inf, -math.inf):
        return extreme("Max" if order > 0 else "Min", g, g.Abs(x), dim, keepdim)
    return g.Pow(sum_(g, g.Pow(g.Abs(x), g.value(order, x.dtype)), dim, keepdim), g.value(1 / order, x.dtype))


def _as_primitive(reduction: Callable[..., Value]) -> Callable[..., Value]:
    """A primitive reduces exactly the axes that it lists."""
    return lambda g, x, dims: reduction(g, x, dims) if dims else x


pointwise(
    {
        prims.sum: _as_primitive(sum_),
        prims.prod: _as_primitive(prod),
        prims.amax: _as_primitive(functools.partial(extreme, "Max")),
        prims.amin: _as_primitive(functools.partial(extreme, "Min")),
    }
)


@lowers(prims.var, promote=Promote.PRECISE)
def primitive_var(g: Builder, x: Value, dims: Axes, correction: Number | None) -> Value:
    return var(g, x, dims, correction=correction, keepdim=False)
