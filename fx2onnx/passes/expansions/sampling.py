"""Expansions of the operators that sample an image at computed points, by gathering the neighbours."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import Size, product
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import first_input, operand, result_of

_CUBIC = -0.75


class _Tap(NamedTuple):
    """One neighbour of each point along one axis."""

    position: Value  # a whole number, as a float
    weight: Value | None


def _is_cubic_to_the_border(node: ir.Node) -> bool:
    return "cubic" in attribute(node, "mode", "") and attribute(node, "padding_mode") == "border"


@expands("GridSample", since=16)
@expands("GridSample", feature="cubic_border", when=_is_cubic_to_the_border)
@expands("GridSample", feature="volumes", since=20, when=lambda node: first_input(node).rank != 4)
def sample_by_gathers(g: Builder, node: ir.Node) -> Value:
    """Turns the grid into coordinates in pixels, and samples there."""
    x, grid = (_precise(g, value) for value in inputs_of(node))
    mode, padding = (
        attribute(node, "mode", "linear").removeprefix("bi"),
        attribute(node, "padding_mode", "zeros"),
    )
    aligned = attribute(node, "align_corners", 0)

    def inside(points: Value, size: Size) -> Value:
        if padding == "reflection":
            edge, span = (0.0, size - 1) if aligned else (-0.5, size)
            points = span - g.Abs(g.Mod(g.Abs(points - edge), 2 * span, fmod=1) - span) + edge
        return points if padding == "zeros" else _clamped(g, points, 0, size - 1)

    taps = []
    for axis, size in enumerate(x.dims[2:]):
        unit = g.Gather(grid, x.rank - 3 - axis, axis=-1) + 1
        points = unit * 0.5 * (size - 1) if aligned else (unit * size - 1) * 0.5
        if mode == "cubic":
            taps.append([_Tap(inside(at, size), weight) for at, weight in _cubic_taps(g, points)])
        else:
            points = inside(points, size)
            taps.append(_linear_taps(g, points) if mode == "linear" else [_Tap(g.Round(points), None)])
    return g.cast(g.movedim(_weighted_sum(g, x, taps), -1, 1), result_of(node).dtype)


@expands("DeformConv", since=19)
def convolve_samples(g: Builder, node: ir.Node) -> Value | None:
    """Samples the image where each element of the kernel falls. A pointwise product does the rest."""
    image, weight, offset = inputs_of(node)[:3]
    if image.rank != 4:
        return None
    (batch, channels, *sizes), kernel, counts = image.dims, weight.dims[2:], offset.dims[2:]
    groups, area = attribute(node, "offset_group", 1), product(kernel)
    x = g.reshape(_precise(g, image), [batch * groups, channels // groups, *sizes])
    offset = g.reshape(g.cast(offset, x.dtype), [batch * groups, *kernel, 2, *counts])
    taps = []
    for axis in range(2):
        stride, dilation = (attribute(node, name, (1, 1))[axis] for name in ("strides", "dilations"))
        starts = g.arange(0, counts[axis]) * stride - attribute(node, "pads", (0, 0))[axis]
        within = g.arange(0, kernel[axis]) * dilation
        regular = g.unsqueeze(within, *range(1, 4 - axis)) + g.unsqueeze(starts, *range(1, 2 - axis))
        taps.append(_linear_taps(g, g.cast(regular, x.dtype) + g.Gather(offset, axis, axis=3)))
    samples = _weighted_sum(g, x, taps)
    if (mask := operand(node, 4)) is not None:
        samples = samples * g.reshape(g.cast(mask, x.dtype), [batch * groups, *kernel, *counts, 1])
    columns = g.reshape(g.movedim(g.cast(samples, image.dtype), -1, 1), [batch, channels * area, *counts])
    pointwise = g.reshape(weight, [weight.dims[0], weight.dims[1] * area, 1, 1])
    bias, group, typed = operand(node, 3), attribute(node, "group", 1), result_of(node).typed
    if g.supports("Conv", image.dtype):
        return g.Conv(columns, pointwise, bias, group=group, outputs=typed)
    rows = g.reshape(weight, [group, weight.dims[0] // group, pointwise.dims[1]])
    y = g.reshape(rows @ g.reshape(columns, [batch, group, pointwise.dims[1], product(counts)]), typed.dims)
    return y if bias is None else y + g.unsqueeze(bias, 1, 2)


def _precise(g: Builder, x: Value) -> Value:
    return x if x.dtype == DType.DOUBLE else g.cast(x, DType.FLOAT)


def _clamped(g: Builder, points: Value, low: Size, high: Size) -> Value:
    """The points within the bounds. Unlike Clip, this leaves no NaN to be cast to an index."""
    return g.Where(points > low, g.Min(points, high), low)


def _linear_taps(g: Builder, points: Value) -> list[_Tap]:
    before = g.Floor(points)
    share = points - before
    return [_Tap(before, 1 - share), _Tap(before + 1, share)]


def _cubic_taps(g: Builder, points: Value) -> list[_Tap]:
    def near(d: Value) -> Value:
        return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1

    def far(d: Value) -> Value:
        return (((d - 5) * d + 8) * d - 4) * _CUBIC

    before = g.Floor(points)
    share = points - before
    weights = far(share + 1), near(share), near(1 - share), far(2 - share)
    return [_Tap(before + step, weight) for step, weight in enumerate(weights, -1)]


def _weighted_sum(g: Builder, x: Value, taps: Sequence[Sequence[_Tap]]) -> Value:
    """The samples of `x`, with their channels last, given the taps along each axis. Outside, `x` is 0."""
    batch, channels, *sizes = x.dims
    points = taps[0][0].position.dims
    # A border of zeros takes the taps outside. A weight of 0 would not hide an infinite pixel.
    framed = g.Pad(g.movedim(x, 1, -1), [0, *[1] * len(sizes), 0] * 2)
    strides = [product(size + 2 for size in sizes[axis:]) for axis in range(len(sizes) + 1)]
    rows = g.reshape(framed, [batch * strides[0], channels])
    origins = g.unsqueeze(g.arange(0, batch) * strides[0] + sum(strides[1:]), *range(1, len(points)))
    steps = [
        [(g.cast(_clamped(g, at, -1, size), DType.INT64) * stride, weight) for at, weight in along]
        for along, size, stride in zip(taps, sizes, strides[1:])
    ]
    terms = []
    for corner in itertools.product(*steps):
        index = functools.reduce(operator.add, (step for step, _ in corner), origins)
        term = g.Gather(rows, index, outputs=Type(x.dtype, (*points, channels)))
        weights = [weight for _, weight in corner if weight is not None]
        terms.append(term * g.unsqueeze(functools.reduce(operator.mul, weights), -1) if weights else term)
    return functools.reduce(operator.add, terms)
