"""Workarounds for a runtime that ranks NaN, ties and overlapping boxes in its own way."""

import math

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of, outputs_of
from fx2onnx.builder.emptiness import may_be_zero
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.passes.expansions.table import works_around
from fx2onnx.passes.rewriter.driver import emit_like
from fx2onnx.passes.rewriter.matching import is_used, operand

_LARGEST_KEY = 2**31 - 1
_LONGEST_STABLE = 2**20  # of the axes whose length is dynamic
_FLOAT32 = np.finfo(np.float32)


@works_around("TopK", feature="order")
def rank_as_the_standard_does(g: Builder, node: ir.Node) -> list[Value]:
    """Ranks NaN above all numbers. In a whole sort, equal elements keep their order."""
    (x, k), (values, indices) = inputs_of(node), outputs_of(node)
    axis = attribute(node, "axis", -1) % x.rank
    keys = x
    if x.dtype.is_floating_point():
        keys = x if x.dtype == DType.DOUBLE else g.cast(x, DType.FLOAT)
        keys = g.Where(g.IsNaN(keys), math.inf, g.Where(g.Equal(keys, math.inf), _FLOAT32.max, keys))
    count = g.Max(k, 1) if may_be_zero(g, values.dims[axis]) else k  # for 0, it returns an earlier result
    if may_be_zero(g, size := x.dims[axis]):
        missing = g.Max(1 - g.value([size], DType.INT64), 0)
        keys = g.Pad(keys, [*[0] * (x.rank + axis), missing, *[0] * (x.rank - axis - 1)])
    ranked, order = emit_like(g, node, keys, count, outputs=2)
    if is_used(indices) and values.dims == x.dims:
        order = _stabilized(g, keys, ranked, order, axis)
    if count is not k:
        order = g.Slice(order, [0], k, [axis], outputs=indices.typed)
    return [g.GatherElements(x, order, axis=axis), order]


def _stabilized(g: Builder, x: Value, ranked: Value, order: Value, axis: int) -> Value:
    """The order with each run of equal elements sorted by index: a radix sort whose keys never tie."""
    size = x.dims[axis]
    if isinstance(size, int):
        radix = max(_LARGEST_KEY // max(size, 1), 2)
        digits = next(count for count in range(1, 32) if radix**count >= size)
    else:
        radix, digits = math.isqrt(_LONGEST_STABLE), 2
    positions = g.arange(0, size)
    starts_run = ~g.Equal(ranked, g.Gather(ranked, g.Max(positions - 1, 0), axis=axis))
    runs = g.CumSum(g.cast(starts_run, DType.INT64), axis)
    stable = tie_breaker = order
    for left in reversed(range(digits)):
        keys = (g.Mod(runs, radix) if left else runs) * size + tie_breaker
        _, moves = g.TopK(keys, [size], axis=axis, largest=0, outputs=[order.typed] * 2)
        stable = g.GatherElements(stable, moves, axis=axis)
        if left:
            runs = g.GatherElements(runs, moves, axis=axis) / radix
            tie_breaker = g.unsqueeze(positions, *range(1, x.rank - axis))
    return stable if isinstance(size, int) else g.Where(size <= _LONGEST_STABLE, stable, order)


@works_around("NonMaxSuppression", feature="threshold", when=lambda node: operand(node, 3))
def keep_boxes_at_the_threshold(g: Builder, node: ir.Node) -> Value | None:
    """Raises the threshold to the next float, for a runtime that suppresses a box which just reaches it."""
    boxes, scores, most, threshold, *others = inputs_of(node)
    if threshold.literal is None:
        return None
    raised = np.clip(np.nextafter(threshold.literal, np.float32(2)), _FLOAT32.tiny, 1)
    return emit_like(g, node, boxes, scores, most, g.constant(raised, DType.FLOAT), *others)
