"""Sorting, and searching what is sorted. Whatever is built on these is in the decompositions."""

from collections.abc import Sequence
from typing import Any

import torch

from fx2onnx.builder import Builder, DType, Operand, Type, Value
from fx2onnx.builder.scans import doubling
from fx2onnx.core.symbolic import Size
from fx2onnx.lowering.reducing import any_of, merged_last
from fx2onnx.lowering.registry import Promote, lowers

aten = torch.ops.aten


@lowers(aten.topk)
def topk(g: Builder, x: Value, k: Size, dim: int, largest: bool, is_sorted: bool = True) -> Sequence[Operand]:
    """The top elements, always sorted, which is one of the orders that `sorted=False` allows."""
    if k == 0:  # ONNX wants a positive count
        return [g.full(typed.dims, 0, typed.dtype) for typed in g.results]
    if x.rank == 0:
        return x, 0
    if k == 0:  # which ONNX's checker rejects, although it runs
        nothing = g.slice(x, dim, end=0)
        return nothing, g.cast(nothing, DType.INT64)
    return g.TopK(x, [k], axis=dim % x.rank, largest=largest, outputs=2)


@lowers(aten.sort.default, aten.sort.stable)
def sort(
    g: Builder, x: Value, *positional: Any, stable: bool | None = None, **named: Any
) -> Sequence[Operand]:
    """TopK is always stable."""
    dim, descending = positional or (named["dim"], named["descending"])
    return topk(g, x, x.dims[dim] if x.rank else 1, dim, descending)


@lowers(aten.searchsorted, promote=Promote.COMMON, keep=("sorter",))
def searchsorted(
    g: Builder,
    knots: Value,
    x: Value,
    *,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Value | None,
) -> Value:
    """Eager's bisection step for step, so that NaN lands in the same place."""
    if sorter is not None:
        knots = g.GatherElements(knots, sorter, axis=-1)
    length = knots.dims[-1]
    reaches = "Greater" if right or side == "right" else "GreaterOrEqual"

    def halve(_: Operand, low: Value, high: Value) -> list[Value]:
        middle = (low + high) / 2
        knot = g.op(
            "Gather" if knots.rank == 1 else "GatherElements", knots, g.Min(middle, length - 1), axis=-1
        )
        is_left = g.op(reaches, knot, x)
        return [g.Where(is_left, low, g.Min(middle + 1, high)), g.Where(is_left, middle, high)]

    bounds = [g.full(x.dims, bound, DType.INT64) for bound in (0, length)]
    return doubling(g, length + 1, bounds, halve)[0]


@lowers(aten.bucketize, promote=Promote.COMMON)
def bucketize(g: Builder, x: Value, boundaries: Value, **options: bool) -> Value:
    return searchsorted(g, boundaries, x, side=None, sorter=None, **options)


@lowers(aten.unique_dim)
def unique_dim(g: Builder, x: Value, dim: int, *wanted: bool) -> Sequence[Value]:
    """On the CPU, eager too sorts and returns all three results, whatever is asked."""
    rows = merged_last(g, g.unsqueeze(g.movedim(x, dim, 0), -1), range(1, x.rank + 1))
    if x.dtype.is_floating_point():
        # The runtime takes NaN to equal everything. A serial number sets each row with one apart.
        is_nan = g.IsNaN(rows)
        serials = g.unsqueeze(g.cast(g.arange(1, x.dims[dim] + 1), DType.DOUBLE), 1)
        marks = g.Where(any_of(g, is_nan, 1, keepdims=True), serials, 0)
        rows = g.concat([g.Where(is_nan, torch.inf, g.cast(rows, DType.DOUBLE)), marks], 1)
    _, inverse, counts = g.results
    distinct = Type(rows.dtype, (*counts.dims, rows.dims[1]))
    _, firsts, *others = g.Unique(rows, axis=0, outputs=[distinct, counts, inverse, counts])
    return g.Gather(x, firsts, axis=dim), *others
