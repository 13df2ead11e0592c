"""Sampling an image at the points of a grid, and making such grids."""

from collections.abc import Sequence

import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.core.symbolic import Size, maximum, product
from fx2onnx.lowering.registry import Promote, lowers
from fx2onnx.lowering.spatial import along

aten = torch.ops.aten

_NEAREST, _BORDER, _REFLECTION = 1, 1, 2


@lowers(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback)
def grid_sample(g: Builder, x: Value, grid: Value, mode: int, padding: int, aligned: bool) -> Value:
    if (mode, padding, aligned) == (_NEAREST, _REFLECTION, False):
        # ONNX Runtime rounds before it reflects, which sends ties the other way.
        grid, padding = 1 - g.Abs(g.Mod(g.Abs(grid + 1), 4, fmod=1) - 2), _BORDER
    return g.GridSample(
        x,
        grid,
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=aligned,
        outputs=Type(x.dtype, (*x.dims[:2], *grid.dims[1:-1])),
    )


def _coordinates(g: Builder, size: Size, aligned: bool, dtype: DType) -> Value:
    """The centres of the pixels, where -1 and 1 are the image's edges or, if `aligned`, the outer centres."""
    return g.cast(g.arange(1 - size, size, 2), dtype) / (maximum(size - 1, 1) if aligned else size)


@lowers(aten.affine_grid_generator, promote=Promote.PRECISE)
def affine_grid(g: Builder, theta: Value, size: Sequence[Size], aligned: bool) -> Value:
    """AffineGrid needs opset 20, and differs from PyTorch on an axis of one pixel."""
    spatial = size[2:]
    axes = [
        along(g, _coordinates(g, n, aligned, theta.dtype), i, len(spatial)) for i, n in enumerate(spatial)
    ]
    columns = [*(g.expand(axis, spatial) for axis in reversed(axes)), g.full(spatial, 1, theta.dtype)]
    points = g.reshape(g.stack(columns, -1), [product(spatial), len(columns)])
    return g.reshape(points @ g.transpose(theta), [theta.dims[0], *spatial, len(spatial)])
