"""Derivatives of convolutions, which are convolutions themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.core.conv_geometry import convolution_windows, per_axis

aten = torch.ops.aten


def resized(x: Tensor, sizes: Sequence[Any], before: Sequence[Any] | None = None) -> Tensor:
    """x with its last axes cropped or padded with zeros to these sizes, after dropping `before` elements."""
    axes = zip(x.shape[-len(sizes) :], sizes, before or [0] * len(sizes))
    amounts = [n for has, wanted, dropped in reversed(list(axes)) for n in (-dropped, wanted - has + dropped)]
    return x if all(isinstance(n, int) and n == 0 for n in amounts) else aten.constant_pad_nd(x, amounts)


@register_decomposition(aten.convolution_backward.default)
def convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    rank, sizes = x.ndim - 2, x.shape[2:]
    stride, padding, dilation = (per_axis(numbers, rank) for numbers in (stride, padding, dilation))
    of_input = of_weight = of_bias = None
    if wanted[0]:
        windows = convolution_windows(weight.shape[2:], stride, padding, dilation)
        # The last elements, which no window reached, are the transposed convolution's output padding.
        rest = [0 if transposed else n - w.covered(m) for n, w, m in zip(sizes, windows, gradient.shape[2:])]
        settings = stride, padding, dilation, not transposed, rest, groups
        of_input = resized(aten.convolution(gradient, weight, None, *settings), sizes)
    if wanted[1]:
        images, kernels = (gradient, x) if transposed else (x, gradient)
        # With batch and channels exchanged, the sum over a kernel's channels is one over the batch.
        images = images.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
        settings = dilation, padding, stride, False, [0] * rank, groups
        of_weight = aten.convolution(images, kernels.transpose(0, 1), None, *settings)
        of_weight = resized(of_weight, weight.shape[2:]).transpose(0, 1).contiguous()
    if wanted[2]:
        of_bias = gradient.sum([0, *range(2, x.ndim)])
    return of_input, of_weight, of_bias
