"""Convolutions, plain and transposed."""

from collections.abc import Sequence
from typing import Any

import torch

from fx2onnx.builder import Builder, Type, Value
from fx2onnx.lowering.registry import lowers
from fx2onnx.lowering.spatial import along, batched, pad_spatially, unbatched
from fx2onnx.symbolic import Size, is_static
from fx2onnx.windows import PerAxis, Window, convolution_windows, onnx_pads, per_axis

aten = torch.ops.aten


@lowers(aten.conv1d, aten.conv2d, aten.conv3d, aten._convolution_mode)
def conv(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
) -> Value:
    windows = convolution_windows(weight.dims[2:], stride, padding, dilation)
    images, pads = batched(g, x, len(windows)), onnx_pads(windows)
    typed = Type(x.dtype, (images.dims[0], *g.result.dims[-1 - len(windows) :]))
    if not is_static(*pads):
        images, pads = pad_spatially(g, images, pads), [0] * len(pads)
    y = g.Conv(images, weight, bias, pads=pads, group=groups, outputs=typed, **_attributes(windows))
    return unbatched(g, y, x)


@lowers(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
) -> Value:
    windows = convolution_windows(weight.dims[2:], stride, padding, dilation)
    images, pads = batched(g, x, len(windows)), onnx_pads(windows)
    extra = per_axis(output_padding, len(windows))
    leading = images.dims[0], weight.dims[1] * groups
    attributes = _attributes(windows) | {"group": groups}
    # PyTorch also allows an output padding up to the dilation; ONNX Runtime does not.
    if is_static(*pads, *extra) and all(amount < w.stride for amount, w in zip(extra, windows)):
        typed = Type(x.dtype, (*leading, *g.result.dims[-len(windows) :]))
        y = g.ConvTranspose(
            images, weight, bias, pads=pads, output_padding=extra, outputs=typed, **attributes
        )
        return unbatched(g, y, x)
    whole = [w.covered(size) + w.before + w.after for w, size in zip(windows, images.dims[2:])]
    y = g.ConvTranspose(images, weight, outputs=Type(x.dtype, (*leading, *whole)), **attributes)
    y = pad_spatially(g, y, [*(-w.before for w in windows), *(n - w.after for n, w in zip(extra, windows))])
    return unbatched(g, y if bias is None else y + along(g, bias, 1, y.rank), x)


@lowers(aten.convolution, aten._convolution)
def convolution(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    transposed: bool,
    output_padding: PerAxis,
    groups: int,
    *cudnn_settings: bool,
) -> Value:
    if transposed:
        return conv_transpose(g, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(g, x, weight, bias, stride, padding, dilation, groups)


def _attributes(windows: Sequence[Window]) -> dict[str, Any]:
    kernel: list[Size] = [w.kernel for w in windows]
    return {
        "kernel_shape": kernel if is_static(*kernel) else None,
        "strides": [w.stride for w in windows],
        "dilations": [w.dilation for w in windows],
    }
