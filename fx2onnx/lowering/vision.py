"""torchvision's operators. They are registered by name, since torchvision is never imported here."""

import math

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.builder.builder import END
from fx2onnx.core.errors import Refusal
from fx2onnx.core.symbolic import Size
from fx2onnx.lowering.reducing import reduce
from fx2onnx.lowering.registry import lowers

_FOR_BACKWARD = Refusal("Its second result serves only its backward pass. Use the first.")


@lowers("torchvision::nms")
def nms(g: Builder, boxes: Value, scores: Value, threshold: float) -> Value:
    if threshold < 0:
        raise Refusal("NonMaxSuppression takes no negative threshold. Pass one from 0 to 1.")
    # ONNX would turn an inside-out box around. For torchvision it overlaps nothing, like an empty one.
    near = g.narrow(boxes, 1, 0, 2)
    boxes = g.concat([near, g.Max(near, g.narrow(boxes, 1, 2, 2))], 1)
    chosen = g.NonMaxSuppression(
        g.unsqueeze(boxes, 0),
        g.unsqueeze(scores, 0, 1),
        [END],
        [float(min(threshold, 1))],
        outputs=Type(DType.INT64, (g.new_size(), 3)),
    )
    return g.Gather(chosen, 2, axis=1)


def _images_and_corners(g: Builder, regions: Value) -> tuple[Value, Value]:
    return g.cast(g.Gather(regions, 0, axis=1), DType.INT64), g.narrow(regions, 1, 1, 4)


@lowers("torchvision::roi_align")
def roi_align(
    g: Builder, x: Value, regions: Value, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Value:
    images, corners = _images_and_corners(g, regions)
    return g.RoiAlign(
        x,
        corners,
        images,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(samples, 0),
        spatial_scale=float(scale),
        outputs=Type(x.dtype, (regions.dims[0], x.dims[1], height, width)),
    )


@lowers("torchvision::roi_pool")
def roi_pool(
    g: Builder, x: Value, regions: Value, scale: float, height: int, width: int
) -> tuple[Value, Refusal]:
    typed = Type(x.dtype, (regions.dims[0], x.dims[1], height, width))
    pooled = g.MaxRoiPool(x, regions, pooled_shape=[height, width], spatial_scale=float(scale), outputs=typed)
    return pooled, _FOR_BACKWARD


@lowers("torchvision::ps_roi_align")
def position_sensitive_roi_align(
    g: Builder, x: Value, regions: Value, scale: float, height: int, width: int, samples: int
) -> tuple[Value, Refusal]:
    """Each bin has channels of its own. All channels are pooled for all bins, and the matching pairs kept."""
    count, bins = regions.dims[0], height * width
    channels = x.dims[1] // bins
    pooled = roi_align(g, x, regions, scale, height, width, samples, aligned=True)
    pairs = g.reshape(pooled, [count, channels, bins * bins])
    y = g.reshape(
        g.Gather(pairs, g.arange(0, bins * bins, bins + 1), axis=2), [count, channels, height, width]
    )
    if samples <= 0:  # an empty region then has no samples to average
        extent = reduce(g, "ReduceMin", g.Abs(g.narrow(regions, 1, 3, 2) - g.narrow(regions, 1, 1, 2)), 1)
        y = g.Where(g.unsqueeze(extent > 0, 1, 2, 3), y, math.nan)
    return y, _FOR_BACKWARD


def _bin_shares(g: Builder, start: Value, end: Value, bins: int, size: Size) -> Value:
    """For each region, bin and pixel along one axis, the pixel's share in the bin's average."""
    edges = g.cast(g.arange(0, bins + 1), start.dtype) * (g.Max(end - start, 1) / bins)
    first, last = g.Floor(g.narrow(edges, 1, 0, bins)), g.Ceil(g.narrow(edges, 1, 1, bins))
    first, last = (g.unsqueeze(g.Clip(edge + start, 0, size - 1), 2) for edge in (first, last))
    pixels = g.cast(g.arange(0, size), start.dtype)
    return g.cast((first <= pixels) & (pixels < last), start.dtype) / g.Max(last - first, 1)


@lowers("torchvision::ps_roi_pool")
def position_sensitive_roi_pool(
    g: Builder, x: Value, regions: Value, scale: float, height: int, width: int
) -> tuple[Value, Refusal]:
    images, corners = _images_and_corners(g, regions)
    corners = corners * scale
    corners = g.Sign(corners) * g.Floor(g.Abs(corners) + 0.5)  # halves round away from zero
    left, top, right, bottom = (g.narrow(corners, 1, index, 1) for index in range(4))
    rows, columns = (
        _bin_shares(g, top, bottom, height, x.dims[2]),
        _bin_shares(g, left, right, width, x.dims[3]),
    )
    channels = x.dims[1] // (height * width)
    maps = g.reshape(x, [x.dims[0], channels, height, width, *x.dims[2:]])

    def pool(index: Value) -> list[Value]:
        image = g.Gather(maps, g.Gather(images, index))
        shares = g.unsqueeze(g.Gather(rows, index), 1, 3) * g.unsqueeze(g.Gather(columns, index), 1)
        return [reduce(g, "ReduceSum", g.Where(shares > 0, image, 0) * shares, [3, 4])]

    return g.loop(regions.dims[0], [], pool)[0], _FOR_BACKWARD


@lowers("torchvision::deform_conv2d")
def deform_conv(
    g: Builder,
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value,
    bias: Value,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Value:
    return g.DeformConv(
        x,
        weight,
        offset,
        bias,
        mask if use_mask else None,
        strides=[stride_h, stride_w],
        pads=[pad_h, pad_w] * 2,
        dilations=[dilation_h, dilation_w],
        group=groups,
        offset_group=offset_groups,
        outputs=Type(x.dtype, (x.dims[0], weight.dims[0], *offset.dims[2:])),
    )
