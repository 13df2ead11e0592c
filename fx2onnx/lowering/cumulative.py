"""Running sums, products and extremes, at any length."""

import functools
from collections.abc import Sequence

import torch

from fx2onnx.builder import Builder, Operand, Value
from fx2onnx.builder.scans import scan
from fx2onnx.lowering.numerics import log_add_exp, widest_for
from fx2onnx.lowering.registry import Promote, lowers

aten = torch.ops.aten


@lowers(aten.cumsum, promote=Promote.PRECISE)
def cumsum(g: Builder, x: Value, dim: int) -> Value:
    return g.CumSum(x, dim) if x.rank else x


@lowers(aten.cumprod, promote=Promote.RESULT)
def running_product(g: Builder, x: Value, dim: int) -> Value:
    """The running product, in float64 as in eager: part of a row may overflow float32 if no prefix does."""
    wide = g.cast(x, widest_for(g, x.dtype))
    return scan(g, [wide], dim, lambda earlier, later: [earlier * later])[0]


@lowers(aten.logcumsumexp, aten._logcumsumexp, promote=Promote.PRECISE)
def logcumsumexp(g: Builder, x: Value, dim: int) -> Value:
    return scan(g, [x], dim, lambda earlier, later: [log_add_exp(g, earlier, later)])[0]


def _running_extreme(reaches: str, g: Builder, x: Value, dim: int) -> Sequence[Operand]:
    """The running maximum or minimum. The latest of equal extremes counts, and NaN beats every number."""
    if x.rank == 0:
        return x, 0

    def combine(best: Value, best_at: Value, later: Value, later_at: Value) -> list[Value]:
        wins = g.op(reaches, later, best)
        wins = wins | g.IsNaN(later) if x.dtype.is_floating_point() else wins
        return [g.Where(wins, later, best), g.Where(wins, later_at, best_at)]

    positions = g.unsqueeze(g.arange(0, x.dims[dim]), *range(1, x.rank - dim % x.rank))
    return scan(g, [x, g.expand(positions, x.dims)], dim, combine)


lowers(aten.cummax)(functools.partial(_running_extreme, "GreaterOrEqual"))
lowers(aten.cummin)(functools.partial(_running_extreme, "LessOrEqual"))
