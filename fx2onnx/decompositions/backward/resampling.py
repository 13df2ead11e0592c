"""Derivatives of interpolation and padding. The forward operator itself shows where each output came from."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.backward.pooling import mixed

aten = torch.ops.aten


def _summed_into(size: Any, axis: int, positions: Tensor, gradient: Tensor) -> Tensor:
    shape = list(gradient.shape)
    shape[axis] = size
    return gradient.new_zeros(shape).index_add(axis, positions.long(), gradient)


def _positions(size: Any) -> Tensor:
    return torch.arange(size, dtype=torch.float32).view(1, 1, size)


def nearest_backward(forward: OpOverload, gradient: Tensor, counts: Any, shape: Any, *scales: Any) -> Tensor:
    for axis, scale in itertools.zip_longest(range(2, gradient.ndim), scales):
        sources = forward(_positions(shape[axis]), [counts[axis - 2]], scale)[0, 0]
        gradient = _summed_into(shape[axis], axis, sources, gradient)
    return gradient


def linear_backward(gradient: Tensor, counts: Any, shape: Any, align_corners: bool, *scales: Any) -> Tensor:
    for axis, scale in itertools.zip_longest(range(2, gradient.ndim), scales):
        size = shape[axis]
        sources = aten.upsample_linear1d(_positions(size), [counts[axis - 2]], align_corners, scale)[0, 0]
        lower = sources.floor()
        of_upper = gradient * (sources - lower).to(gradient.dtype).view(-1, *[1] * (gradient.ndim - 1 - axis))
        neighbours = torch.cat([lower.long(), (lower.long() + 1).clamp(max=size - 1)])
        gradient = _summed_into(size, axis, neighbours, torch.cat([gradient - of_upper, of_upper], axis))
    return gradient


def filter_backward(
    forward: OpOverload, gradient: Tensor, counts: Any, shape: Any, align_corners: bool, *scales: Any
) -> Tensor:
    """For filters of many taps, whose matrix for one axis is what they make of the identity."""
    for axis, scale in itertools.zip_longest((2, 3), scales):
        positions = torch.arange(shape[axis])
        identity = (positions[:, None] == positions).to(gradient.dtype)[:, None, None]
        matrix = forward(identity, [1, counts[axis - 2]], align_corners, None, scale)[:, 0, 0]
        gradient = mixed(gradient, axis, matrix.T)
    return gradient


def pad_backward(forward: OpOverload, gradient: Tensor, x: Tensor, amounts: Sequence[Any]) -> Tensor:
    for axis, pair in enumerate(zip(amounts[::2], amounts[1::2]), 1):
        sources = forward(_positions(x.shape[-axis]), list(pair))[0, 0]
        gradient = _summed_into(x.shape[-axis], -axis, sources, gradient)
    return gradient


def _register(names: Sequence[str], function: Any, *forward: OpOverload) -> None:
    operators = (getattr(aten, f"{name}_backward").default for name in names)
    register_decomposition(*operators)(functools.partial(function, *forward))


for _family, _function in {
    "upsample_nearest": nearest_backward,
    "_upsample_nearest_exact": nearest_backward,
    "reflection_pad": pad_backward,
    "replication_pad": pad_backward,
}.items():
    _register([f"{_family}{rank}d" for rank in (1, 2, 3)], _function, getattr(aten, f"{_family}1d").default)
_register(["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], linear_backward)
for _name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"):
    _register([_name], filter_backward, getattr(aten, _name).default)
