"""Pooling: ONNX's operators where they fit, and gathered windows where they do not."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.core.conv_geometry import PerAxis, Window, onnx_pads, pooling_windows
from fx2onnx.core.symbolic import Size, is_static, product
from fx2onnx.lowering.gathered_windows import (
    Runs,
    adaptive_runs,
    average_of_runs,
    maximum_of_runs,
    sliding_runs,
)
from fx2onnx.lowering.reducing import reduce
from fx2onnx.lowering.registry import lowers
from fx2onnx.lowering.spatial import batched, pad_spatially, unbatched

aten = torch.ops.aten


def _fit_attributes(windows: Sequence[Window]) -> bool:
    """ONNX Runtime also wants less padding than the kernel has elements, however it is dilated."""
    return all(is_static(*vars(w).values()) and max(w.before, w.after) < w.kernel for w in windows)


def _covers_all(x: Value, windows: Sequence[Window]) -> bool:
    sizes = x.dims[-len(windows) :]
    return all((w.kernel, w.before, w.after, w.dilation) == (n, 0, 0, 1) for w, n in zip(windows, sizes))


def _pool(
    g: Builder, op_type: str, x: Value, windows: Sequence[Window], *dtypes: DType, **attributes: Any
) -> list[Value]:
    images = batched(g, x, len(windows))
    dims = (*images.dims[:2], *g.result.dims[-len(windows) :])
    results = g.op(
        op_type,
        images,
        kernel_shape=[w.kernel for w in windows],
        strides=[w.stride for w in windows],
        pads=onnx_pads(windows),
        outputs=[Type(dtype, dims) for dtype in (x.dtype, *dtypes)],
        **attributes,
    )
    return [unbatched(g, result, x) for result in results]


def _pool_globally(g: Builder, op_type: str, x: Value, rank: int) -> Value:
    images = batched(g, x, rank)
    typed = Type(x.dtype, (*images.dims[:2], *[1] * rank))
    return unbatched(g, g.op(op_type, images, outputs=typed), x)


def _sliding(g: Builder, x: Value, windows: Sequence[Window]) -> list[Runs]:
    return [sliding_runs(g, window, size) for window, size in zip(windows, x.dims[-len(windows) :])]


def _adaptive(g: Builder, x: Value, counts: Sequence[Size]) -> list[Runs]:
    return [adaptive_runs(g, size, count) for size, count in zip(x.dims[-len(counts) :], counts)]


def _as_sliding(x: Value, counts: Sequence[Size]) -> list[Window] | None:
    """Adaptive windows as sliding ones, if they are alike and evenly spaced."""
    windows = []
    for size, count in zip(x.dims[-len(counts) :], counts):
        if size == count:
            windows.append(Window(1, 1, 0, 0, 1))
            continue
        if not (isinstance(size, int) and isinstance(count, int) and 0 < count < size):
            return None
        stride, kernel = size // count, math.ceil(size / count)
        bounds = [(i * size // count, math.ceil((i + 1) * size / count)) for i in range(count)]
        if bounds != [(i * stride, i * stride + kernel) for i in range(count)]:
            return None
        windows.append(Window(kernel, stride, 0, 0, 1))
    return windows


# Maxima


def _maximum(g: Builder, x: Value, windows: Sequence[Window]) -> Value | tuple[Value, Value]:
    """The maxima, and their indices if the operator returns those too."""
    with_indices = len(g.results) > 1
    is_dilated = any(w.dilation != 1 for w in windows)
    lacks_kernel = x.dtype == DType.INT64 or (is_dilated and g.target.lacks("MaxPool.dilations"))
    if lacks_kernel or not _fit_attributes(windows):
        if _covers_all(x, windows) and not with_indices:
            return reduce(g, "ReduceMax", x, range(-len(windows), 0), keepdims=True)
        return maximum_of_runs(g, x, _sliding(g, x, windows), with_indices)
    dilations = [w.dilation for w in windows]
    if not with_indices:
        return _pool(g, "MaxPool", x, windows, dilations=dilations)[0]
    if g.target.lacks("MaxPool.indices"):
        _, indices = maximum_of_runs(g, x, _sliding(g, x, windows), with_indices)
        return _pool(g, "MaxPool", x, windows, dilations=dilations)[0], indices
    values, indices = _pool(g, "MaxPool", x, windows, DType.INT64, dilations=dilations)
    # ONNX counts from the start of the batch, and PyTorch from the start of the channel.
    return values, g.Mod(indices, product(x.dims[-len(windows) :]))


def _lower_max_pool(rank: int, *operators: Any) -> None:
    @lowers(*operators)
    def max_pool(
        g: Builder,
        x: Value,
        kernel: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        ceil: bool,
    ) -> Value | tuple[Value, Value]:
        return _maximum(g, x, pooling_windows(rank, kernel, stride, padding, dilation, ceil))


_lower_max_pool(1, aten.max_pool1d, aten.max_pool1d_with_indices)
_lower_max_pool(2, aten.max_pool2d, aten.max_pool2d_with_indices)
_lower_max_pool(3, aten.max_pool3d, aten.max_pool3d_with_indices)


@lowers(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(g: Builder, x: Value, counts: Sequence[Size]) -> tuple[Value, Value]:
    """The indices are seldom used, so the values are computed without them."""
    runs = _adaptive(g, x, counts)
    values, indices = maximum_of_runs(g, x, runs, with_indices=True)
    if all(count == 1 for count in counts):
        values = reduce(g, "ReduceMax", x, range(-len(counts), 0), keepdims=True)
    elif windows := _as_sliding(x, counts):
        values = _pool(g, "MaxPool", x, windows)[0]
    return values, indices


@lowers(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(g: Builder, x: Value, indices: Value, sizes: Sequence[Size], *window: PerAxis) -> Value:
    """PyTorch only validates the window. MaxUnpool would count indices from the start of the batch."""
    leading, area = x.dims[: -len(sizes)], product(x.dims[-len(sizes) :])
    zeros = g.full([*leading, product(sizes)], 0, x.dtype)
    flat = [g.reshape(value, [*leading, area]) for value in (indices, x)]
    return g.reshape(g.ScatterElements(zeros, *flat, axis=-1), [*leading, *sizes])


# Averages


def _has_average_kernel(x: Value) -> bool:
    """Whether AveragePool suits the dtype. ONNX Runtime pools in float32, which would round others."""
    return x.dtype.is_floating_point() and x.dtype != DType.DOUBLE


def _lower_avg_pool(rank: int, operator: Any) -> None:
    @lowers(operator)
    def avg_pool(
        g: Builder,
        x: Value,
        kernel: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor: Size | None = None,
    ) -> Value:
        windows = pooling_windows(rank, kernel, stride, padding, 1, ceil_mode)
        return _average(g, x, windows, count_include_pad, divisor)


_lower_avg_pool(1, aten.avg_pool1d)
_lower_avg_pool(2, aten.avg_pool2d)
_lower_avg_pool(3, aten.avg_pool3d)


def _average(
    g: Builder, x: Value, windows: Sequence[Window], with_padding: bool, divisor: Size | None
) -> Value:
    if _has_average_kernel(x) and divisor is None and _covers_all(x, windows):
        return _pool_globally(g, "GlobalAveragePool", x, len(windows))
    is_native = _has_average_kernel(x) and _fit_attributes(windows)
    if is_native and divisor is not None:
        means = _pool(g, "AveragePool", x, windows, count_include_pad=1)[0]
        return means * (product(w.kernel for w in windows) / divisor)
    counts_padding = with_padding and any(w.before != 0 for w in windows)
    if counts_padding and not (is_native and all(w.before == w.after for w in windows)):
        # The padding that was asked for counts, but not what `ceil_mode` adds to it.
        x = pad_spatially(g, x, [w.before for w in windows] * 2)
        windows, counts_padding = [replace(w, before=0, after=w.after - w.before) for w in windows], False
    if is_native:
        return _pool(g, "AveragePool", x, windows, count_include_pad=counts_padding)[0]
    return average_of_runs(g, x, _sliding(g, x, windows), divisor)


@lowers(
    *(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d),
    *(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d),
)
def adaptive_avg_pool(g: Builder, x: Value, counts: Sequence[Size]) -> Value:
    if tuple(counts) == x.dims[-len(counts) :]:
        return x
    if _has_average_kernel(x) and x.rank <= len(counts) + 2:
        if all(count == 1 for count in counts):
            return _pool_globally(g, "GlobalAveragePool", x, len(counts))
        if windows := _as_sliding(x, counts):
            return _pool(g, "AveragePool", x, windows)[0]
    return average_of_runs(g, x, _adaptive(g, x, counts))
