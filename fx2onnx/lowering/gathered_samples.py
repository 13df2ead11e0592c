"""Interpolation along one axis, spelt out: gather each sample's neighbours, weigh them, and add them up."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.symbolic import Size, Symbolic, maximum, minimum
from fx2onnx.lowering.reducing import reduce
from fx2onnx.lowering.spatial import along


@dataclass(frozen=True)
class Stretch:
    """An axis of `size` elements, from which `count` samples are taken."""

    axis: int
    size: Size
    count: Size
    scale: float | Symbolic | None  # None if it is just count / size

    def step(self, g: Builder, dtype: DType, aligned: bool = False) -> Value:
        """The distance between samples, rounded as eager rounds it."""
        if self.scale is not None:
            return g.value(1 / self.scale, dtype)
        if not aligned:
            return g.value(self.size, dtype) / self.count
        return g.value((self.size - 1) * minimum(self.count - 1, 1), dtype) / maximum(self.count - 1, 1)

    def ordinals(self, g: Builder, dtype: DType) -> Value:
        """The index of each output sample."""
        return g.cast(g.arange(0, self.count), dtype)


@dataclass(frozen=True)
class Filter:
    """An interpolation kernel: its radius, and the weight at each distance."""

    radius: int
    weigh: Callable[[Builder, Value], Value]  # given distances within the radius


def cubic(a: float) -> Filter:
    """The cubic convolution kernel with coefficient `a`."""

    def weigh(g: Builder, d: Value) -> Value:
        return g.Where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)

    return Filter(2, weigh)


def _lanczos(g: Builder, distance: Value) -> Value:
    angle = distance * math.pi
    return g.Where(g.Equal(distance, 0), 1, 3 * g.Sin(angle) * g.Sin(angle / 3) / (angle * angle))


TRIANGLE = Filter(1, lambda g, distance: 1 - distance)
LANCZOS = Filter(3, _lanczos)


def nearest(g: Builder, x: Value, stretch: Stretch, step: Value, offset: float) -> Value:
    """Nearest-neighbour resampling along one axis."""
    ordinals = stretch.ordinals(g, step.dtype)
    positions = g.cast((ordinals + offset if offset else ordinals) * step, DType.INT64)
    return g.Gather(x, g.Min(positions, stretch.size - 1), axis=stretch.axis)


def _weighted_sum(g: Builder, x: Value, axis: int, positions: Value, weights: Value) -> Value:
    neighbours = g.Gather(x, g.cast(positions, DType.INT64), axis=axis)
    return reduce(g, "ReduceSum", neighbours * along(g, weights, axis, neighbours.rank), axis + 1)


def interpolated(g: Builder, x: Value, stretch: Stretch, step: Value, kind: Filter, aligned: bool) -> Value:
    """`x` interpolated along one axis. Neighbours beyond the border repeat the border."""
    ordinals = g.unsqueeze(stretch.ordinals(g, x.dtype), 1)
    centres = ordinals * step if aligned else (ordinals + 0.5) * step - 0.5
    positions = g.Floor(centres) + list(range(1 - kind.radius, 1 + kind.radius))
    weights = kind.weigh(g, g.Abs(positions - centres))
    return _weighted_sum(g, x, stretch.axis, g.Clip(positions, 0, stretch.size - 1), weights)


def antialiased(g: Builder, x: Value, stretch: Stretch, step: Value, kind: Filter, in_bytes: bool) -> Value:
    """`x` resampled along one axis by a filter that widens with the step, and ends at the border."""
    width = g.Max(step, 1)
    centres = (g.unsqueeze(stretch.ordinals(g, x.dtype), 1) + 0.5) * step
    first = g.Max(g.Floor(centres - width * kind.radius + 0.5), 0)
    last = g.Min(g.Floor(centres + width * kind.radius + 0.5), stretch.size) - 1
    positions = first + g.Range(0, g.Ceil(width * kind.radius) * 2 + 1, 1)
    distances = g.Abs(positions - centres + 0.5) / width
    weights = g.Where((positions <= last) & (distances < kind.radius), kind.weigh(g, distances), 0)
    weights = weights / reduce(g, "ReduceSum", weights, 1, keepdims=True)
    y = _weighted_sum(
        g, x, stretch.axis, g.Min(positions, last), _in_16_bits(g, weights) if in_bytes else weights
    )
    return g.Clip(g.Floor(y + 0.5), 0, 255) if in_bytes else y


def _in_16_bits(g: Builder, weights: Value) -> Value:
    """The weights as eager rounds them for bytes: to as many bits as leave the largest within int16."""
    units = g.constant([2**places for places in range(23)], weights.dtype)
    fits = reduce(g, "ReduceMax", weights) * units + 0.5 < 2**15
    unit = reduce(g, "ReduceMax", g.Where(fits, units, 1))
    return g.Sign(weights) * g.Floor(g.Abs(weights) * unit + 0.5) / unit
