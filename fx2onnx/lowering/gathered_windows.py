"""Pooling over windows of any dynamic size and spacing, by gathering their elements one axis at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.conv_geometry import Window
from fx2onnx.core.symbolic import Size, ceil_div, is_static
from fx2onnx.lowering.reducing import reduce
from fx2onnx.lowering.reductions import sum_
from fx2onnx.lowering.spatial import along


@dataclass(frozen=True)
class Runs:
    """The elements that each window has along one axis. `first` and `last` are columns, a row per window."""

    first: Value
    last: Value
    longest: Size
    step: Size = 1

    def reach(self, g: Builder) -> Value:
        """A row of positions for each window. Those of a short window go past its end."""
        return self.first + g.arange(0, self.longest * self.step, self.step)


def sliding_runs(g: Builder, window: Window, size: Size) -> Runs:
    """The elements that each sliding window covers along one axis, padding excluded."""
    step = window.dilation
    starts = g.unsqueeze(g.arange(0, window.count(size)), 1) * window.stride - window.before
    ends = starts + (window.span - 1)
    if step == 1:
        return Runs(g.Max(starts, 0), g.Min(ends, size - 1), window.kernel)
    first = g.Max(starts, g.Mod(starts, step))
    return Runs(first, g.Min(ends, size - 1 - g.Mod(size - 1 - ends, step)), window.kernel, step)


def adaptive_runs(g: Builder, size: Size, count: Size) -> Runs:
    """The elements that each window of adaptive pooling covers along one axis."""
    scaled = g.unsqueeze(g.arange(0, count), 1) * size
    divides = count == 1 or (is_static(size, count) and count and size % count == 0)
    longest = ceil_div(size, count) + (0 if divides else 1) if count != 0 else 1
    return Runs(scaled / count, (scaled + (size - 1)) / count, longest)


def maximum_of_runs(g: Builder, x: Value, runs: Sequence[Runs], with_indices: bool) -> Any:
    """Max pooling over runs, last axis first, so that the first of equal maxima wins as in PyTorch."""
    indices, stride = None, 1
    for axis, run in zip(reversed(range(x.rank)), reversed(runs)):
        size, positions = x.dims[axis], g.Min(run.reach(g), run.last)
        windows = g.Gather(x, positions, axis=axis)
        x = reduce(g, "ReduceMax", windows, axis + 1)
        if run.step != 1:  # a dilated window can straddle the whole axis
            lowest = -math.inf if x.dtype.is_floating_point() else x.dtype.min
            x = g.Where(along(g, g.squeeze(run.first > run.last, 1), axis, x.rank), lowest, x)
        if with_indices:
            best = g.ArgMax(windows, axis=axis + 1, keepdims=0)
            chosen = along(g, g.squeeze(run.first, 1), axis, x.rank) + best * run.step
            inner = None if indices is None else g.GatherElements(indices, chosen, axis=axis)
            indices = chosen if inner is None else chosen * stride + inner
            stride *= size
    return (x, indices) if with_indices else x


def average_of_runs(g: Builder, x: Value, runs: Sequence[Runs], divisor: Size | None = None) -> Value:
    """Average pooling over runs. Without a `divisor`, each sum is divided by its number of elements."""
    x = g.cast(x, DType.FLOAT) if x.dtype in (DType.FLOAT16, DType.BFLOAT16) else x
    area = None
    for axis, run in enumerate(runs, start=x.rank - len(runs)):
        reach = run.reach(g)
        windows = g.Gather(x, g.Min(reach, run.last), axis=axis)
        inside = along(g, reach <= run.last, axis, windows.rank)
        x = sum_(g, g.Where(inside, windows, 0), axis + 1)
        lengths = along(g, g.squeeze(run.last - run.first + 1, 1), axis, x.rank)
        area = lengths if area is None else area * lengths
    return x / g.value(area if divisor is None else divisor, x.dtype)  # type: ignore[arg-type]
