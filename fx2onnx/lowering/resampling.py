"""Interpolation: as Resize where that samples the same points as PyTorch, and otherwise by gathering."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.core.errors import Refusal
from fx2onnx.core.symbolic import Size, equal, expr_of, is_static
from fx2onnx.lowering import gathered_samples as gathered
from fx2onnx.lowering.gathered_samples import Filter, Stretch
from fx2onnx.lowering.registry import lowers

aten = torch.ops.aten

# Up to this sum of height and width, eager's nearest neighbours come from a kernel with shortcuts.
_SMALL_IMAGE = 128


def _stretches(g: Builder, x: Value, scales: Sequence[Any]) -> list[Stretch]:
    """The `vec` overloads take one list of scale factors, and the others one factor for each axis."""
    if len(scales) == 1 and not isinstance(scales[0], float):
        scales = scales[0] or [None] * (x.rank - 2)
    rows = zip(range(2, x.rank), x.dims[2:], g.result.dims[2:], scales, strict=True)
    return [
        Stretch(axis, size, count, _unless_implied(scale, size, count)) for axis, size, count, scale in rows
    ]


def _unless_implied(scale: Any, size: Size, count: Size) -> Any:
    """A scale factor moves the samples only where the output's size was rounded."""
    if not isinstance(scale, (int, float)):
        return scale
    numerator, denominator = scale.as_integer_ratio()
    return None if scale <= 0 or size * numerator == count * denominator else scale


def _resize(
    g: Builder, x: Value, counts: Sequence[Size], scales: Sequence[float] | None, **options: Any
) -> Value:
    if x.rank == 3:  # ONNX Runtime would interpolate three axes, and so spread NaN between channels
        row = _resize(g, g.unsqueeze(x, 2), [1, *counts], scales and [1, *scales], **options)
        return g.squeeze(row, 2)
    typed = Type(x.dtype, (*x.dims[:2], *counts))
    if scales:
        return g.Resize(x, None, g.constant([1, 1, *scales], DType.FLOAT), outputs=typed, **options)
    if g.supports("Resize", version=18) and not is_static(*x.dims[:2]):
        return g.Resize(x, None, None, list(counts), axes=range(2, x.rank), outputs=typed, **options)
    return g.Resize(x, None, None, list(typed.dims), outputs=typed, **options)


def _whole_factors(stretches: Sequence[Stretch]) -> list[int] | None:
    """The whole number by which each axis grows, if all do."""
    factors = [
        _leading(s.count) // _leading(s.size) if s.scale is None and s.size != 0 else 0 for s in stretches
    ]
    exact = all(n * s.size == s.count for n, s in zip(factors, stretches))
    return factors if exact else None


def _leading(size: Size) -> int:
    """The number that all of a size's terms are multiples of. Dividing symbolic sizes would be slow."""
    return int(expr_of(size).primitive()[0])


def _nearest(g: Builder, x: Value, stretches: Sequence[Stretch], offset: float) -> Value:
    """Resize divides by its scale where eager multiplies by the reciprocal, which may pick another pixel."""
    factors = _whole_factors(stretches)
    if (
        factors
        and all(float(np.float32(1 / n)) >= 1 / n or offset for n in factors)
        and _has_resize_kernel(x)
    ):
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return _resize(g, x, [s.count for s in stretches], factors, **options)
    for stretch in reversed(stretches):
        step = stretch.step(g, DType.FLOAT)
        if x.rank == 4 and not offset and stretch.scale is not None:
            is_small = sum(s.count for s in stretches) <= _SMALL_IMAGE
            for factor in (1, 2):
                step = _where(g, is_small & equal(stretch.count, factor * stretch.size), 1 / factor, step)
        x = gathered.nearest(g, x, stretch, step, offset)
    return x


def _where(g: Builder, condition: Any, chosen: float, other: Value) -> Value:
    if isinstance(condition, bool):
        return g.constant(chosen, other.dtype) if condition else other
    return g.Where(condition, chosen, other)


def _has_resize_kernel(x: Value) -> bool:
    return x.dtype not in (DType.DOUBLE, DType.INT64)


def _resizes_to(g: Builder, x: Value, counts: Sequence[Size]) -> bool:
    """Whether the target's Resize takes these sizes."""
    return is_static(*counts, *x.dims) or not g.target.lacks("Resize.dynamic")


@lowers(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
def nearest(g: Builder, x: Value, sizes: Any, *scales: Any) -> Value:
    return _nearest(g, x, _stretches(g, x, scales), offset=0)


@lowers(aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d)
def nearest_exact(g: Builder, x: Value, sizes: Any, *scales: Any) -> Value:
    return _nearest(g, x, _stretches(g, x, scales), offset=0.5)


def _fits_scales(stretch: Stretch) -> bool:
    """Whether Resize, given the scale factor in float32, gives the same size and takes no other shortcut."""
    size, count, scale = stretch.size, stretch.count, stretch.scale
    if isinstance(size, int) and isinstance(count, int) and is_static(scale):
        rounded = np.float32(count / size if scale is None else scale)
        is_same_size = int(rounded * np.float32(size)) == int(float(rounded) * size) == count
        return is_same_size and (count != size or scale is None)
    if not isinstance(scale, float):
        return False
    numerator, denominator = scale.as_integer_ratio()
    return denominator <= 64 and not 1 < scale < 1.5 and size * numerator // denominator == count


def _as_resize(g: Builder, x: Value, stretches: Sequence[Stretch], **options: Any) -> Value | None:
    counts = [s.count for s in stretches]
    if not _has_resize_kernel(x) or not (_whole_factors(stretches) or _resizes_to(g, x, counts)):
        return None
    if all(s.scale is None for s in stretches):
        return _resize(g, x, counts, _whole_factors(stretches), **options)
    if all(map(_fits_scales, stretches)):
        return _resize(g, x, counts, [s.scale or s.count / s.size for s in stretches], **options)  # type: ignore[misc]
    return None


def _interpolate(
    g: Builder, x: Value, aligned: bool, scales: Sequence[Any], kind: Filter, **options: Any
) -> Value:
    if not x.dtype.is_floating_point():
        raise Refusal(
            "PyTorch interpolates integers in a fixed-point format of its own. Convert to float first."
        )
    stretches = _stretches(g, x, [None] if aligned else scales)
    mode = "align_corners" if aligned else "half_pixel"
    if resized := _as_resize(g, x, stretches, coordinate_transformation_mode=mode, **options):
        return resized
    x = x if x.dtype == DType.DOUBLE else g.cast(x, DType.FLOAT)
    for stretch in reversed(stretches):
        step = stretch.step(g, x.dtype, aligned)
        if kind is gathered.TRIANGLE and stretch.scale is not None:
            step = _where(g, equal(stretch.size, stretch.count), 1, step)
        x = gathered.interpolated(g, x, stretch, step, kind, aligned)
    return x


@lowers(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
def linear(g: Builder, x: Value, sizes: Any, aligned: bool, *scales: Any) -> Value:
    return _interpolate(g, x, aligned, scales, gathered.TRIANGLE, mode="linear")


@lowers(aten.upsample_bicubic2d)
def cubic(g: Builder, x: Value, sizes: Any, aligned: bool, *scales: Any) -> Value:
    return _interpolate(g, x, aligned, scales, gathered.cubic(-0.75), mode="cubic")


def _antialias(
    g: Builder, x: Value, aligned: bool, scales: Sequence[Any], kind: Filter, **options: Any
) -> Value:
    stretches = _stretches(g, x, [None] if aligned else scales)
    is_plain = x.dtype.is_floating_point() and not aligned and all(s.scale is None for s in stretches)
    counts = [s.count for s in stretches]
    has_operator = g.supports("Resize", version=18) and _has_resize_kernel(x) and _resizes_to(g, x, counts)
    if options and is_plain and has_operator:
        return _resize(g, x, counts, None, antialias=1, exclude_outside=1, **options)
    in_bytes = x.dtype == DType.UINT8
    x = g.cast(x, DType.DOUBLE if in_bytes or x.dtype == DType.DOUBLE else DType.FLOAT)
    for stretch in reversed(stretches):
        if stretch.size == stretch.count:
            continue
        step = stretch.step(g, x.dtype, aligned)
        if stretch.scale is not None:
            step = _where(g, equal(stretch.size, stretch.count), 1, step)
        x = gathered.antialiased(g, x, stretch, step, kind, in_bytes)
    return x


@lowers(aten._upsample_bilinear2d_aa)
def antialiased_linear(g: Builder, x: Value, sizes: Any, aligned: bool, *scales: Any) -> Value:
    return _antialias(g, x, aligned, scales, gathered.TRIANGLE, mode="linear")


@lowers(aten._upsample_bicubic2d_aa)
def antialiased_cubic(g: Builder, x: Value, sizes: Any, aligned: bool, *scales: Any) -> Value:
    return _antialias(g, x, aligned, scales, gathered.cubic(-0.5), mode="cubic", cubic_coeff_a=-0.5)


if hasattr(aten, "_upsample_lanczos2d_aa"):

    @lowers(aten._upsample_lanczos2d_aa)
    def lanczos(g: Builder, x: Value, sizes: Any, aligned: bool, *scales: Any) -> Value:
        return _antialias(g, x, aligned, scales, gathered.LANCZOS)
