"""The expansion of linear and cubic Resize, as one matrix product for each axis."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import Size
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import first_input, known_from_inputs, operand, result_of

_TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


@dataclass(frozen=True)
class _Samples:
    """Where an axis is sampled, in pixels."""

    centres: Value
    step: Value


@expands("Resize", feature="linear", when=lambda node: attribute(node, "mode") == "linear")
@expands("Resize", feature="cubic", when=lambda node: attribute(node, "mode") == "cubic")
@expands("Resize", feature="antialias", when=lambda node: attribute(node, "antialias"))
def resize_by_matrices(g: Builder, node: ir.Node) -> Value | None:
    """Multiplies each axis by the weight of each pixel in each sample.

    A weight of 0 would not hide a pixel that is not finite. So those count as 0, and a second product finds
    the samples that they reach, which are NaN.
    """
    x, scales = first_input(node), operand(node, 2)
    scales = None if operand(node, 3) is not None else scales
    if not _fits_matrices(node) or (scales is not None and scales.literal is None):
        return None
    dtype = DType.DOUBLE if x.dtype == DType.DOUBLE else DType.FLOAT
    y = g.cast(x, dtype)
    is_finite = g.Abs(y) < math.inf
    y, flaws = g.Where(is_finite, y, 0), g.cast(~is_finite, dtype)
    for index, axis in reversed(list(enumerate(attribute(node, "axes", range(x.rank))))):
        size, count = x.dims[axis], result_of(node).dims[axis]
        scale = None if scales is None else float(scales.literal[index])  # type: ignore[index]
        if scale == 1 or (scale is None and size == count):
            continue
        samples = _samples(g, node, size, _count(g, node, index, axis, scale), scale, dtype)
        weights = _weights(g, node, size, samples)
        y, flaws = _product(g, y, axis, weights), _product(g, flaws, axis, g.Abs(weights))
    return g.cast(g.Where(flaws > 0, math.nan, y), x.dtype)


def _fits_matrices(node: ir.Node) -> bool:
    """Whether the attributes are among those that PyTorch's interpolations come to."""
    return (
        first_input(node).dtype.is_floating_point()
        and attribute(node, "mode") in ("linear", "cubic")
        and attribute(node, "coordinate_transformation_mode", "half_pixel") in _TRANSFORMS
        and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        and attribute(node, "antialias", 0) <= attribute(node, "exclude_outside", 0)
    )


def _count(g: Builder, node: ir.Node, index: int, axis: int, scale: float | None) -> Size | Value:
    """The number of samples. One that depends on data is read from the node's operands."""
    count = result_of(node).dims[axis]
    if known_from_inputs(g, [count]):
        return count
    if scale is None:
        return g.Gather(operand(node, 3), index)
    return g.cast(g.value(first_input(node).dims[axis], DType.FLOAT) * scale, DType.INT64)


def _samples(
    g: Builder, node: ir.Node, size: Size, count: Size | Value, scale: float | None, dtype: DType
) -> _Samples:
    ordinals = g.cast(g.Range(0, count, 1), dtype)
    before, after = g.value(size, dtype), g.value(count, dtype)
    step = before / after if scale is None else g.constant(1 / scale, dtype)
    transform = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if transform == "align_corners":
        return _Samples(ordinals * ((before - 1) / g.Max(after - 1, 1)), step)
    centres = ordinals * step if transform == "asymmetric" else (ordinals + 0.5) * step - 0.5
    return _Samples(g.Where(after > 1, centres, 0) if transform == "pytorch_half_pixel" else centres, step)


def _weights(g: Builder, node: ir.Node, size: Size, samples: _Samples) -> Value:
    """The weights, by pixel and by sample."""
    dtype, a = samples.step.dtype, attribute(node, "cubic_coeff_a", -0.75)

    def at(pixels: Value) -> Value:
        d = g.Abs(pixels - samples.centres)
        d = d / g.Max(samples.step, 1) if attribute(node, "antialias") else d
        if attribute(node, "mode") == "linear":
            return g.Relu(1 - d)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return g.Where(d < 1, near, g.Where(d < 2, far, 0))

    pixels = g.unsqueeze(g.cast(g.arange(0, size), dtype), 1)
    weights = at(pixels)
    if attribute(node, "exclude_outside"):
        return weights / g.ReduceSum(weights, [0])
    # The two pixels beyond each end repeat the end.
    for end, beyond in (0, [[-1], [-2]]), (size - 1, [[1], [2]]):
        edge = g.value(end, dtype)
        outside = g.ReduceSum(at(edge + g.constant(beyond, dtype)), [0])
        weights = weights + g.cast(g.Equal(pixels, edge), dtype) * outside
    return weights


def _product(g: Builder, x: Value, axis: int, weights: Value) -> Value:
    if axis % x.rank == x.rank - 2:
        return g.transpose(weights) @ x
    return g.movedim(g.movedim(x, axis, -1) @ weights, -1, axis)
