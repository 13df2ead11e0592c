"""Derivatives of pooling."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.core.conv_geometry import per_axis
from fx2onnx.decompositions.backward.convolution import resized

aten = torch.ops.aten


def max_pool_backward(rank: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    """Each gradient goes to where its maximum was. The indices are the last argument."""
    zeros = gradient.new_zeros(x.shape).flatten(-rank)
    return zeros.scatter_add(-1, settings[-1].flatten(-rank), gradient.flatten(-rank)).view(x.shape)


def avg_pool_backward(
    rank: int,
    gradient: Tensor,
    x: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    """Each gradient is divided by its window's size, and spread over the window."""
    kernel, stride, padding = (per_axis(numbers, rank) for numbers in (kernel, stride or kernel, padding))
    counts: Any = 1
    for axis, (length, step, margin) in enumerate(zip(kernel, stride, padding), -rank):
        if ceil_mode or (margin and not count_include_pad):
            starts = torch.arange(gradient.shape[axis]).view(-1, *[1] * (-1 - axis)) * step - margin
            counted = margin if count_include_pad else 0
            length = (starts + length).clamp(max=x.shape[axis] + counted) - starts.clamp(min=-counted)
        counts = counts * length
    shares = (gradient / (divisor or counts)).flatten(0, -1 - rank).unsqueeze(1)
    settings = stride, [0] * rank, [1] * rank, True, [0] * rank, 1
    spread = aten.convolution(shares, shares.new_ones([1, 1, *kernel]), None, *settings)
    return resized(spread, x.shape[-rank:], padding).view(x.shape)


def adaptive_avg_pool_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    for axis in range(-rank, 0):
        size, count = x.shape[axis], gradient.shape[axis]
        windows, positions = torch.arange(count)[:, None], torch.arange(size)
        starts, ends = windows * size // count, ((windows + 1) * size + count - 1) // count
        is_inside = (starts <= positions) & (positions < ends)
        gradient = mixed(gradient, axis, is_inside.to(gradient.dtype) / (ends - starts))
    return gradient


def mixed(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """x times a matrix, along one axis."""
    return (x.transpose(axis, -1) @ matrix).transpose(axis, -1).contiguous()


def _register(rank: int, names: Sequence[str], function: Any) -> None:
    operators = (getattr(aten, name.format(rank)).default for name in names)
    register_decomposition(*operators)(functools.partial(function, rank))


_MAXIMA = (
    "max_pool{}d_with_indices_backward",
    "adaptive_max_pool{}d_backward",
    "fractional_max_pool{}d_backward",
)
for _rank in (2, 3):
    _register(_rank, _MAXIMA, max_pool_backward)
    _register(_rank, ["avg_pool{}d_backward"], avg_pool_backward)
    _register(_rank, ["_adaptive_avg_pool{}d_backward"], adaptive_avg_pool_backward)
