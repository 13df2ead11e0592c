"""Running sums, products and extremes, at any length."""

import functools
from collections.abc import Callable, Sequence

import torch

from fx2onnx.builder import Builder, DType, Operand, Value
from fx2onnx.core.symbolic import Size
from fx2onnx.lowering.numerics import log_add_exp
from fx2onnx.lowering.registry import Promote, lowers

aten = torch.ops.aten


def doubling(
    g: Builder, limit: Size, carries: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """Runs `step(stride, *carries)` for strides 1, 2, 4... below `limit`. A dynamic one takes a Loop."""
    if isinstance(limit, int):
        for power in range(max(limit - 1, 0).bit_length()):
            carries = step(2**power, *carries)
        return carries

    def iteration(_: Value, stride: Value, *carried: Value) -> list[Operand]:
        doubled = stride * 2
        return [doubled < limit, doubled, *step(stride, *carried)]

    return g.loop(None, [g.value(1), *carries], iteration, limit > 1)[1:]


def _scan(
    g: Builder, parts: Sequence[Value], axis: int, combine: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """The running results of an associative `combine(*earlier, *later)`, in a logarithmic number of steps."""
    if parts[0].rank == 0:
        return parts
    axis %= parts[0].rank

    def step(stride: int | Value, *current: Value) -> list[Value]:
        earlier = [g.slice(part, axis, end=-stride) for part in current]
        later = [g.slice(part, axis, start=stride) for part in current]
        return [
            g.Concat(g.slice(part, axis, end=stride), combined, axis=axis, outputs=part.typed)
            for part, combined in zip(current, combine(*earlier, *later))
        ]

    return doubling(g, parts[0].dims[axis], parts, step)


@lowers(aten.cumsum, promote=Promote.PRECISE)
def cumsum(g: Builder, x: Value, dim: int) -> Value:
    return g.CumSum(x, dim) if x.rank else x


@lowers(aten.cumprod, promote=Promote.RESULT)
def running_product(g: Builder, x: Value, dim: int) -> Value:
    """The running product, in float64 as in eager: part of a row may overflow float32 if no prefix does."""
    wide = g.cast(x, DType.DOUBLE if x.dtype.is_floating_point() else DType.INT64)
    return _scan(g, [wide], dim, lambda earlier, later: [earlier * later])[0]


@lowers(aten.logcumsumexp, aten._logcumsumexp, promote=Promote.PRECISE)
def logcumsumexp(g: Builder, x: Value, dim: int) -> Value:
    return _scan(g, [x], dim, lambda earlier, later: [log_add_exp(g, earlier, later)])[0]


def _running_extreme(reaches: str, g: Builder, x: Value, dim: int) -> Sequence[Operand]:
    """The running maximum or minimum. The latest of equal extremes counts, and NaN beats every number."""
    if x.rank == 0:
        return x, 0

    def combine(best: Value, best_at: Value, later: Value, later_at: Value) -> list[Value]:
        wins = g.op(reaches, later, best)
        wins = wins | g.IsNaN(later) if x.dtype.is_floating_point() else wins
        return [g.Where(wins, later, best), g.Where(wins, later_at, best_at)]

    positions = g.unsqueeze(g.arange(0, x.dims[dim]), *range(1, x.rank - dim % x.rank))
    return _scan(g, [x, g.expand(positions, x.dims)], dim, combine)


lowers(aten.cummax)(functools.partial(_running_extreme, "GreaterOrEqual"))
lowers(aten.cummin)(functools.partial(_running_extreme, "LessOrEqual"))
