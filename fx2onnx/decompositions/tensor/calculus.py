"""Derivatives and integrals of sampled functions, at any number of samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    count = torch.sym_max(x.shape[dim] - 1, 0)
    return x.narrow(dim, 0, count), x.narrow(dim, torch.sym_min(x.shape[dim], 1), count)


def _steps(positions: Tensor, like: Tensor, dim: int) -> Tensor:
    """The distances between positions, laid along `dim` if they are a vector."""
    if positions.ndim == 1:
        positions = positions.view(-1, *[1] * (like.ndim - 1 - dim % like.ndim))
    rank = max(positions.ndim, like.ndim)
    before, after = _neighbours(positions[(None,) * (rank - positions.ndim)], dim)
    return after - before


def _trapezoids(y: Tensor, x: Tensor | None, dx: Any, dim: int) -> Tensor:
    before, after = _neighbours(y, dim)
    return (before + after) * (dx if x is None else _steps(x, y, dim)) / 2


@register_decomposition(aten.trapezoid, aten.trapz)
def trapezoid(y: Tensor, x: Tensor | None = None, dx: Any = 1, dim: int = -1) -> Tensor:
    return _trapezoids(y, x, dx, dim).sum(dim)


@register_decomposition(aten.cumulative_trapezoid)
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, dx: Any = 1, dim: int = -1) -> Tensor:
    return _trapezoids(y, x, dx, dim).cumsum(dim)


def _derivative(y: Tensor, spacing: Any, dim: int, edge_order: int) -> Tensor:
    """The slope at each sample of the parabola through it and its two neighbours."""
    before, after = _neighbours(y, dim)
    steps = _steps(spacing, y, dim) if isinstance(spacing, Tensor) and spacing.ndim else None
    slopes = (after - before) / (spacing if steps is None else steps)
    left, right = _neighbours(slopes, dim)
    if steps is None:
        rises = falls = (right - left) / 2
    else:
        behind, ahead = _neighbours(steps, dim)
        bends = (right - left) / (behind + ahead)
        rises, falls = bends * behind, bends * ahead
    first, last = slopes.narrow(dim, 0, 1), slopes.narrow(dim, -1, 1)
    if edge_order == 2:
        first, last = first - rises.narrow(dim, 0, 1), last + falls.narrow(dim, -1, 1)
    return torch.cat([first, left + rises, last], dim)


@register_decomposition(aten.gradient)
def gradient(y: Tensor, spacing: Any = None, dim: Any = None, edge_order: int = 1) -> list[Tensor]:
    dims = range(y.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    spacings = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(dims)
    return [_derivative(y, step, axis, edge_order) for step, axis in zip(spacings, dims, strict=True)]


@register_decomposition(aten.diff.default)
def diff(
    x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    if n < 0 or not x.ndim:
        raise RuntimeError("diff needs an order that is not negative, and at least one dimension")
    if not n:
        return x.clone()
    parts = [part for part in (prepend, x, append) if part is not None]
    x = torch.cat(parts, dim) if len(parts) > 1 else x
    for _ in range(n):
        before, after = _neighbours(x, dim)
        x = after ^ before if x.dtype == torch.bool else after - before
    return x
