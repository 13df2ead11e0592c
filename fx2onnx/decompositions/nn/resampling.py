"""Interpolation and grids: meta functions, and scale factors that are themselves dynamic."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.function_mode import overrides, with_overrides_inside
from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.capture.tracer.tracer import Tracer, active_tracer
from fx2onnx.core.conv_geometry import per_axis
from fx2onnx.core.op_schemas import bind, overloads_of
from fx2onnx.core.pytree import flattened
from fx2onnx.core.symbolic import Size, is_static
from fx2onnx.decompositions.meta.nn import new_images, plain, require_some

aten = torch.ops.aten

# For each mode, with antialiasing or without: the operator for each number of spatial axes.
_NAMES = {
    ("nearest", False): {rank: f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    ("nearest-exact", False): {rank: f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", False): {1: "upsample_linear1d"},
    ("bilinear", False): {2: "upsample_bilinear2d"},
    ("trilinear", False): {3: "upsample_trilinear3d"},
    ("bicubic", False): {2: "upsample_bicubic2d"},
    ("bilinear", True): {2: "_upsample_bilinear2d_aa"},
    ("bicubic", True): {2: "_upsample_bicubic2d_aa"},
    ("lanczos", True): {2: "_upsample_lanczos2d_aa"},
}
_OPERATORS = {
    (*mode, rank): getattr(aten, name)
    for mode, names in _NAMES.items()
    for rank, name in names.items()
    if hasattr(aten, name)
}
_LARGEST_EXACT_DENOMINATOR = 2**10


def _scaled(size: Size, scale: Any) -> Size:
    """`floor(size * scale)`, in integers where that is the same: sizes then stay comparable."""
    if is_static(scale):
        numerator, denominator = scale.as_integer_ratio()
        if denominator <= _LARGEST_EXACT_DENOMINATOR:
            return size * numerator // denominator
    return math.floor(size * scale)


def _register_interpolation_meta(op: OpOverload) -> None:
    @register_meta(op)
    def meta_function(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        given, shape = bind(op, (x, *args), kwargs), plain(x.shape)
        scales = plain(given.get("scale_factors"))
        sizes = plain(given["output_size"]) or [
            _scaled(*pair) for pair in zip(shape[2:], scales, strict=True)
        ]
        require_some(x, sizes)
        return new_images(x, [*shape[:2], *per_axis(sizes, x.ndim - 2)])


for _op in overloads_of(*_OPERATORS.values()):
    _register_interpolation_meta(_op)


@overrides(F.interpolate)
def _interpolate(
    tracer: Tracer,
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Records the operator directly where torch would specialize its `float[]` scale factors."""
    if mode == "area":  # which is pooling
        settings = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        return with_overrides_inside(F.interpolate, tracer, x, *settings)
    operator = _OPERATORS.get((mode, bool(antialias), x.ndim - 2))
    if operator is not None and tracer.has_autograd and (size is None) != (scale_factor is None):
        return _above_autograd(operator, x, size, scale_factor, align_corners, recompute_scale_factor)
    if operator is None or size is not None or scale_factor is None or recompute_scale_factor:
        return NotImplemented
    scales = per_axis(scale_factor, x.ndim - 2)
    if is_static(*plain(scales)):
        return NotImplemented
    corners = () if mode.startswith("nearest") else (bool(align_corners),)
    tracer.cut_gradients(x)
    return tracer.record(operator.vec, (x, None, *corners, scales), {})


def _above_autograd(
    operator: Any, x: Tensor, size: Any, scale_factor: Any, align_corners: bool | None, recompute: bool | None
) -> Any:
    """Calls the overload that takes sizes. Autograd would reach it through code that specializes them."""
    rank = x.ndim - 2
    scales = [] if scale_factor is None else per_axis(scale_factor, rank)
    if any(torch.is_tensor(n) for n in flattened([size, scales])) or not is_static(*plain(scales)):
        return NotImplemented
    wrap = active_tracer().shape_env.wrap
    sizes = [wrap(_scaled(n, float(s))) for n, s in zip(plain(x.shape[2:]), scales)] or per_axis(size, rank)
    corners = () if "nearest" in operator.__name__ else (bool(align_corners),)
    return operator.default(x, sizes, *corners, *(() if recompute else scales))


@register_meta(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def _grid_sample(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    if grid.ndim != x.ndim or grid.dtype != x.dtype:
        raise RuntimeError("the input and the grid must have the same dtype and number of dimensions")
    torch._check(grid.shape[0] == x.shape[0], lambda: "the input and the grid differ in batch size")
    torch._check(grid.shape[-1] == x.ndim - 2, lambda: f"the grid needs {x.ndim - 2} coordinates")
    return x.new_empty([*x.shape[:2], *grid.shape[1:-1]])


@register_meta(aten.affine_grid_generator)
def _affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool) -> Tensor:
    for actual, expected in zip(theta.shape, (size[0], len(size) - 2, len(size) - 1), strict=True):
        torch._check(actual == expected, lambda: f"matrices of shape {list(theta.shape)} do not fit {size}")
    return theta.new_empty([size[0], *size[2:], len(size) - 2])


@overrides(F.affine_grid)
def _affine_grid_function(
    tracer: Tracer, theta: Tensor, size: Sequence[Any], align_corners: Any = None
) -> Any:
    """Skips `F.affine_grid`'s search for the smallest size, which guards only to warn."""
    if is_static(*plain(size)):
        return NotImplemented
    return aten.affine_grid_generator(theta, size, bool(align_corners))
