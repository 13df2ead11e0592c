"""Convolutions, plain and transposed."""

from collections.abc import Sequence
from typing import Any

import torch

from fx2onnx.builder import Builder, Type, Value
from fx2onnx.core.conv_geometry import PerAxis, Window, convolution_windows, onnx_pads, per_axis
from fx2onnx.core.symbolic import Size, is_static
from fx2onnx.lowering.registry import lowers
from fx2onnx.lowering.spatial import along, batched, pad_spatially, unbatched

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
    groups: Size,
) -> Value:
    windows = convolution_windows(weight.dims[2:], stride, padding, dilation)
    images, pads = batched(g, x, len(windows)), onnx_pads(windows)
    if not is_static(*pads):
        images, pads = pad_spatially(g, images, pads), [0] * len(pads)
    dims = g.result.dims[-1 - len(windows) :]
    return unbatched(g, _emit(g, "Conv", images, weight, bias, groups, dims, windows, pads=pads), x)


@lowers(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    groups: Size,
    dilation: PerAxis,
) -> Value:
    windows = convolution_windows(weight.dims[2:], stride, padding, dilation)
    images, pads = batched(g, x, len(windows)), onnx_pads(windows)
    extra, dims = per_axis(output_padding, len(windows)), g.result.dims[-1 - len(windows) :]
    # PyTorch also allows an output padding up to the dilation; ONNX Runtime does not.
    if is_static(*pads, *extra) and all(amount < w.stride for amount, w in zip(extra, windows)):
        y = _emit(
            g, "ConvTranspose", images, weight, bias, groups, dims, windows, pads=pads, output_padding=extra
        )
        return unbatched(g, y, x)
    whole = [w.covered(size) + w.before + w.after for w, size in zip(windows, images.dims[2:])]
    y = _emit(g, "ConvTranspose", images, weight, None, groups, [dims[0], *whole], windows)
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
    groups: Size,
    *cudnn_settings: bool,
) -> Value:
    if transposed:
        return conv_transpose(g, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(g, x, weight, bias, stride, padding, dilation, groups)


@lowers(aten.conv_tbc)
def conv_time_first(g: Builder, x: Value, weight: Value, bias: Value, padding: int) -> Value:
    windows = convolution_windows(weight.dims[:1], 1, padding, 1)
    dims = weight.dims[2], g.result.dims[0]
    x, weight = g.movedim(x, 0, -1), g.transpose(weight, 0, 2)
    return g.movedim(_emit(g, "Conv", x, weight, bias, 1, dims, windows, pads=onnx_pads(windows)), -1, 0)


def _emit(
    g: Builder,
    op_type: str,
    x: Value,
    weight: Value,
    bias: Value | None,
    groups: Size,
    dims: Sequence[Size],
    windows: Sequence[Window],
    **attributes: Any,
) -> Value:
    """`dims` are those of one result in the batch."""
    if is_static(groups):
        return g.op(
            op_type,
            *(x, weight, bias),
            kernel_shape=weight.dims[2:] if is_static(*weight.dims[2:]) else None,
            strides=[w.stride for w in windows],
            dilations=[w.dilation for w in windows],
            group=groups,
            outputs=Type(x.dtype, (x.dims[0], *dims)),
            **attributes,
        )

    # A dynamic number of groups, as when each sample has its own kernel, takes a Loop.
    def one_group(index: Value) -> list[Value]:
        def share(whole: Value, axis: int) -> Value:
            length = whole.dims[axis] // groups
            by_group = g.reshape(whole, [*whole.dims[:axis], groups, length, *whole.dims[axis + 1 :]])
            return g.Gather(by_group, index, axis=axis)

        own, offsets = [dims[0] // groups, *dims[1:]], bias and share(bias, 0)
        return [_emit(g, op_type, share(x, 1), share(weight, 0), offsets, 1, own, windows, **attributes)]

    return g.reshape(g.transpose(g.loop(groups, [], one_group)[0], 0, 1), [x.dims[0], *dims])
