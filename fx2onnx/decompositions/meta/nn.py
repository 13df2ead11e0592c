"""Meta functions for the common layers. Torch's are slow on symbolic sizes."""

import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.shapes.meta_registry import broadcast, register_meta, shape_env_of
from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from fx2onnx.core.conv_geometry import convolution_windows, per_axis
from fx2onnx.core.pytree import map_nested
from fx2onnx.core.symbolic import Size
from fx2onnx.core.types import contiguous_strides

aten = torch.ops.aten


def plain(numbers: Any) -> Any:
    """Torch's symbolic numbers as ours, in a shape or any other nest of them."""
    return map_nested(TracingShapeEnv.unwrap, numbers)


def _is_channels_last(x: Tensor) -> bool:
    shape, strides = plain(x.shape), plain(x.stride())
    return x.ndim in (4, 5) and strides[1] == 1 and shape[1] != 1 and strides[-1] == shape[1]


def new_images(x: Tensor, shape: Sequence[Size], *others: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A result of this shape. As in eager, it has its channels last if `x` or one of the `others` has."""
    strides = contiguous_strides(shape)
    if len(shape) == x.ndim and any(map(_is_channels_last, (x, *others))):
        batch, *spatial, channel = contiguous_strides([shape[0], *shape[2:], shape[1]])
        strides = (batch, channel, *spatial)
    sizes, steps = map_nested(shape_env_of(x).wrap, (shape, strides))
    return torch.empty_strided(sizes, steps, dtype=dtype or x.dtype, device=x.device)


def require_rank(x: Tensor, spatial_rank: int) -> None:
    """Raises unless x has a channel axis, and at most a batch axis, before its spatial axes."""
    if x.ndim - spatial_rank not in (1, 2):
        raise RuntimeError(f"expected {spatial_rank + 1} or {spatial_rank + 2} dimensions, but got {x.ndim}")


def require_some(x: Tensor, sizes: Sequence[Size]) -> None:
    """Raises if a static output size is below 1. Nothing is gained from checking a dynamic one."""
    if any(isinstance(size, int) and size < 1 for size in sizes):
        raise RuntimeError(
            f"an input of shape {list(x.shape)} is too small: the output would be {list(sizes)}"
        )


def _require_parameters(x: Tensor, features: Any, expected: Any, *parameters: Tensor | None) -> None:
    torch._check(features == expected, lambda: f"expected {expected} input features, but got {features}")
    for parameter in parameters:
        if parameter is not None and parameter.dtype != x.dtype:
            raise RuntimeError(f"the input is {x.dtype}, but what it is multiplied by is {parameter.dtype}")


@register_meta(aten.linear)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.ndim != 2 or x.ndim == 0 or (bias is not None and plain(bias.shape) != plain(weight.shape[:1])):
        return aten.linear(x, weight, bias)
    _require_parameters(x, x.shape[-1], weight.shape[1], weight)
    return x.new_empty([*x.shape[:-1], weight.shape[0]])


@register_meta(aten.bilinear)
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    expected = (*a.shape[:-1], weight.shape[2], weight.shape[1])
    for size, wanted in zip((*b.shape, a.shape[-1]), expected, strict=True):
        _require_parameters(a, size, wanted, b, weight, bias)
    return a.new_empty([*a.shape[:-1], weight.shape[0]])


@register_meta(aten.conv1d, aten.conv2d, aten.conv3d)
def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:
    rank = weight.ndim - 2
    require_rank(x, rank)
    _require_parameters(x, x.shape[-rank - 1], weight.shape[1] * groups, weight, bias)
    shape, (channels, _, *kernel) = plain(x.shape), plain(weight.shape)
    windows = convolution_windows(kernel, *plain((stride, padding, dilation)))
    sizes = [window.count(size) for window, size in zip(windows, shape[-rank:])]
    require_some(x, sizes)
    return new_images(x, [*shape[: -rank - 1], channels, *sizes], weight)


@register_meta(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Tensor:
    rank = weight.ndim - 2
    require_rank(x, rank)
    _require_parameters(x, x.shape[-rank - 1], weight.shape[0], weight, bias)
    shape, (_, channels, *kernel) = plain(x.shape), plain(weight.shape)
    windows = convolution_windows(kernel, *plain((stride, padding, dilation)))
    extra = per_axis(plain(output_padding), rank)
    sizes = [window.covered(size) + more for window, size, more in zip(windows, shape[-rank:], extra)]
    require_some(x, sizes)
    return new_images(x, [*shape[: -rank - 1], channels * plain(groups), *sizes], weight)


@register_meta(aten.convolution, aten._convolution)
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
    *cudnn_settings: bool,
) -> Tensor:
    if transposed:
        return _conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _conv(x, weight, bias, stride, padding, dilation, groups)


def _per_channel_norm(x: Tensor, *parameters: Tensor | None) -> Tensor:
    for parameter in parameters:
        if parameter is not None:
            _require_parameters(x, x.shape[1], parameter.numel())
    return new_images(x, plain(x.shape))


@register_meta(aten.batch_norm, aten.instance_norm)
def _batch_norm(x: Tensor, *arguments: Any) -> Tensor:
    return _per_channel_norm(x, *arguments[:4])


@register_meta(aten.group_norm)
def _group_norm(x: Tensor, groups: int, *arguments: Any) -> Tensor:
    torch._check(x.shape[1] % groups == 0, lambda: f"{x.shape[1]} channels do not make {groups} groups")
    return _per_channel_norm(x, *arguments[:2])


@register_meta(aten.layer_norm, aten.rms_norm)
def _layer_norm(x: Tensor, shape: Sequence[Any], *arguments: Any) -> Tensor:
    parameters = [argument.shape for argument in arguments if isinstance(argument, Tensor)]
    for sizes in (x.shape[-len(shape) :], *parameters):
        for size, expected in zip(sizes, shape, strict=True):
            _require_parameters(x, size, expected)
    return x.new_empty(x.shape)


@register_meta(aten.prelu)
def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    channels = x.shape[1] if x.ndim > 1 and weight.numel() != 1 else 1
    _require_parameters(x, channels, weight.numel(), weight)
    return new_images(x, plain(x.shape))


@register_meta(aten.einsum)
def _einsum(equation: str, operands: Sequence[Tensor], **options: Any) -> Tensor:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [*inputs.split(","), output]
    is_explicit = arrow and all(set(term) <= set(string.ascii_letters) for term in terms)
    if not is_explicit or len(operands) < 2 or len({x.dtype for x in operands}) > 1:
        return aten.einsum(equation, operands, **options)
    sizes: dict[str, Any] = {}
    for term, x in zip(terms[:-1], operands, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            (sizes[label],) = broadcast([sizes.get(label, 1)], [size])
    return operands[0].new_empty([sizes.pop(label) for label in output])


@register_meta(aten.matmul)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if min(a.ndim, b.ndim) < 2:
        return aten.matmul(a, b)
    _require_parameters(a, a.shape[-1], b.shape[-2], b)
    return a.new_empty([*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]])
