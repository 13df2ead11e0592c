"""Counts of values in bins."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten
Range = Sequence[float] | None


def _totals(bins: Tensor, weights: Tensor, count: Any) -> Tensor:
    return weights.new_zeros(count).scatter_add(0, bins, weights)


@register_decomposition(aten.bincount)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    bins = x.long()
    count: Any = torch.cat([bins + 1, bins.new_full([1], minlength)]).amax().item()
    count = torch.sym_max(count, minlength)  # so that the least size is known
    if weights is None:
        return _totals(bins, torch.ones_like(bins), count)
    return _totals(bins, weights if weights.dtype == torch.float32 else weights.double(), count)


def _outer_edges(x: Tensor, given: Range, margin: float) -> tuple[Tensor, Tensor]:
    """The given range, or else the extremes of the vector x. Equal edges move apart by the margin."""
    if given is not None:
        low, high = (x.new_full([], edge) for edge in given)
    else:
        is_empty = torch.scalar_tensor(x.shape[0]) == 0
        low = torch.cat([x, x.new_full([1], torch.inf)]).amin().masked_fill(is_empty, 0)
        high = torch.cat([x, x.new_full([1], -torch.inf)]).amax().masked_fill(is_empty, 1)
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


@register_decomposition(aten.histc)
def histc(x: Tensor, count: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    x = x.flatten()
    low, high = _outer_edges(x, None if low == high else (low, high), margin=1)
    is_inside = (x >= low) & (x <= high)
    bins = torch.where(is_inside, (x - low) * count / (high - low), 0).long().clamp(max=count - 1)
    return _totals(bins, is_inside.long(), count).to(x.dtype)


def _even_edges(low: Tensor, high: Tensor, count: int) -> Tensor:
    """Evenly spaced edges, rounded as linspace does it: from the nearer end, and once."""
    steps, width = torch.arange(count + 1), ((high - low) / count).double()
    edges = torch.where(steps < (count + 1) // 2, low + width * steps, high - width * (count - steps))
    return edges.to(low.dtype)


def _coordinates(points: Tensor, count: int) -> Sequence[Tensor]:
    torch._check(points.shape[-1] == count, lambda: "each coordinate needs its bins")
    return [points.select(-1, axis).flatten() for axis in range(count)]


@register_decomposition(aten._histogramdd_bin_edges)
def bin_edges(points: Tensor, counts: Sequence[int], range: Range = None, **weighting: Any) -> list[Tensor]:
    return [
        _even_edges(*_outer_edges(x, range and range[2 * axis : 2 * axis + 2], margin=0.5), count)
        for axis, (x, count) in enumerate(zip(_coordinates(points, len(counts)), counts))
    ]


@register_decomposition(aten._histogramdd_from_bin_tensors)
def count_between(
    points: Tensor, edges: Sequence[Tensor], weight: Tensor | None = None, density: bool = False
) -> Tensor:
    coordinates, counts = _coordinates(points, len(edges)), [along.shape[0] - 1 for along in edges]
    weights = torch.ones_like(coordinates[0]) if weight is None else weight.flatten()
    bins = torch.zeros_like(weights, dtype=torch.int64)
    for x, along, count in zip(coordinates, edges, counts, strict=True):
        bins = bins * count + (torch.searchsorted(along, x, right=True) - 1).clamp(0, count - 1)
        weights = torch.where((x >= along[0]) & (x <= along[-1]), weights, 0)
    totals = _totals(bins, weights, math.prod(counts)).view(counts)
    if not density:
        return totals
    volumes = functools.reduce(lambda outer, inner: outer[..., None] * inner, (e[1:] - e[:-1] for e in edges))
    return totals / totals.sum() / volumes


@register_decomposition(aten._histogramdd_from_bin_cts)
def count_in_even_bins(
    points: Tensor, counts: Sequence[int], range: Range = None, **weighting: Any
) -> Tensor:
    return count_between(points, bin_edges(points, counts, range), **weighting)


@register_decomposition(aten.histogramdd)
def histogramdd(
    points: Tensor, bins: Any, range: Range = None, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, list[Tensor]]:
    bins = [bins] * points.shape[-1] if isinstance(bins, int) else bins
    edges = list(bins) if isinstance(bins[0], Tensor) else bin_edges(points, bins, range)
    return count_between(points, edges, weight, density), edges


@register_decomposition(aten.histogram)
def histogram(x: Tensor, bins: Any = 100, **options: Any) -> tuple[Tensor, Tensor]:
    totals, (edges,) = histogramdd(x.flatten().unsqueeze(-1), [bins], **options)
    return totals, edges.clone()
