"""Fake quantisation and PT2E's operators, as QuantizeLinear and DequantizeLinear if those have the range."""

from dataclasses import dataclass

import numpy as np
import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.core.symbolic import Number
from fx2onnx.lowering.registry import lowers
from fx2onnx.lowering.spatial import along

aten = torch.ops.aten

Bound = int | Value


@dataclass(frozen=True)
class _Grid:
    """The levels from `low` to `high`, which stand for `(level - zero) * scale`."""

    scale: Value
    zero: Value
    low: Bound
    high: Bound
    axis: int | None

    def spread(self, g: Builder, rank: int) -> tuple[Value, Value]:
        """The scale and the zero point as floats that broadcast against a tensor of this rank."""
        zero = g.cast(self.zero, DType.FLOAT)
        if self.axis is None:
            return self.scale, zero
        return along(g, self.scale, self.axis, rank), along(g, zero, self.axis, rank)


def _grid(
    g: Builder,
    scale: Number | Value,
    zero: Number | Value | None,
    low: Bound,
    high: Bound,
    axis: int | None = None,
) -> _Grid:
    scale = g.value(scale, DType.FLOAT)
    zero = g.full(scale.dims, 0, DType.INT64) if zero is None else g.value(zero)
    if axis is None:
        scale, zero = g.reshape(scale, ()), g.reshape(zero, ())
    low, high = (bound if isinstance(bound, int) else g.reshape(bound, ()) for bound in (low, high))
    return _Grid(scale, zero, low, high, axis)


def _storage_dtypes(g: Builder) -> list[DType]:
    return [
        d for d in (DType.UINT8, DType.INT8, DType.UINT16, DType.INT16) if g.supports("DequantizeLinear", d)
    ]


def _levels(g: Builder, x: Value, grid: _Grid) -> Value:
    """The nearest levels as floats, before they are clipped."""
    scale, zero = grid.spread(g, x.rank)
    steps = g.cast(x, DType.FLOAT) * g.Reciprocal(scale)
    return g.Round(steps + zero) if grid.zero.dtype.is_floating_point() else g.Round(steps) + zero


def _clipped(g: Builder, levels: Value, grid: _Grid) -> Value:
    return g.Clip(levels, g.value(grid.low, levels.dtype), g.value(grid.high, levels.dtype))


def _quantize(g: Builder, x: Value, grid: _Grid, dtype: DType) -> Value:
    if dtype not in _storage_dtypes(g):
        return _clipped(g, _levels(g, x, grid), grid)
    x, zero = g.cast(x, DType.FLOAT), g.cast(grid.zero, dtype)
    levels = g.QuantizeLinear(x, grid.scale, zero, axis=grid.axis, outputs=Type(dtype, x.dims))
    limits = np.iinfo(dtype.numpy())
    return levels if (grid.low, grid.high) == (limits.min, limits.max) else _clipped(g, levels, grid)


def _dequantize(g: Builder, levels: Value, grid: _Grid) -> Value:
    # DequantizeLinear takes int32, as biases are stored, only with a zero point of 0.
    is_bias = levels.dtype == DType.INT32 and grid.zero.literal is not None and not grid.zero.literal.any()
    if is_bias or levels.dtype in _storage_dtypes(g):
        zero, typed = g.cast(grid.zero, levels.dtype), Type(DType.FLOAT, levels.dims)
        return g.DequantizeLinear(levels, grid.scale, zero, axis=grid.axis, outputs=typed)
    scale, zero = grid.spread(g, levels.rank)
    return (g.cast(levels, DType.FLOAT) - zero) * scale


def _fake_quantize(g: Builder, x: Value, grid: _Grid) -> Value | tuple[Value, Value]:
    """The result, and for the operators that also return it, where the input was within range."""
    ranges = {dtype: np.iinfo(dtype.numpy()) for dtype in _storage_dtypes(g)}
    fitting = [
        dtype for dtype, limits in ranges.items() if limits.min <= grid.low and grid.high <= limits.max
    ]
    dtype = fitting[0] if fitting and grid.zero.dtype.is_integer() else DType.FLOAT
    y = _dequantize(g, _quantize(g, x, grid, dtype), grid)
    if len(g.results) == 1:
        return y
    levels = _levels(g, x, grid)
    return y, (levels >= grid.low) & (levels <= grid.high)


@lowers(aten.fake_quantize_per_tensor_affine, aten.fake_quantize_per_tensor_affine_cachemask)
def fake_quantize(
    g: Builder, x: Value, scale: Number | Value, zero: Number | Value, low: int, high: int
) -> Value | tuple[Value, Value]:
    zero = g.cast(zero, DType.INT64) if isinstance(zero, Value) and not zero.dtype.is_integer() else zero
    return _fake_quantize(g, x, _grid(g, scale, zero, low, high))


@lowers(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def fake_quantize_if_enabled(
    g: Builder, x: Value, scale: Value, zero: Value, enabled: Value, low: int, high: int
) -> tuple[Value, Value]:
    y, in_range = fake_quantize(g, x, scale, zero, low, high)  # type: ignore[misc]
    is_on = g.cast(g.reshape(enabled, ()), DType.BOOL)
    return g.Where(is_on, g.cast(y, x.dtype), x), in_range | ~is_on


@lowers(
    aten.fake_quantize_per_channel_affine,
    aten.fake_quantize_per_channel_affine_cachemask,
    "quantized_decomposed::fake_quant_per_channel",
)
def fake_quantize_channels(
    g: Builder, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int
) -> Value | tuple[Value, Value]:
    return _fake_quantize(g, x, _grid(g, scale, zero, low, high, axis))


def _learnt_zero(g: Builder, zero: Value, low: int, high: int) -> Value:
    return g.cast(g.Clip(g.Round(zero), low, high), DType.INT64)


@lowers(aten._fake_quantize_learnable_per_tensor_affine)
def fake_quantize_learnt(
    g: Builder, x: Value, scale: Value, zero: Value, low: int, high: int, gradient_factor: float
) -> Value | tuple[Value, Value]:
    return fake_quantize(g, x, scale, _learnt_zero(g, zero, low, high), low, high)


@lowers(aten._fake_quantize_learnable_per_channel_affine)
def fake_quantize_learnt_channels(
    g: Builder, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int, gradient_factor: float
) -> Value | tuple[Value, Value]:
    return fake_quantize_channels(g, x, scale, _learnt_zero(g, zero, low, high), axis, low, high)


@lowers("quantized_decomposed::quantize_per_tensor")
def quantize(
    g: Builder, x: Value, scale: Number | Value, zero: Number | Value, low: Bound, high: Bound, dtype: DType
) -> Value:
    return _quantize(g, x, _grid(g, scale, zero, low, high), dtype)


@lowers("quantized_decomposed::quantize_per_channel")
def quantize_channels(
    g: Builder, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int, dtype: DType
) -> Value:
    return _quantize(g, x, _grid(g, scale, zero, low, high, axis), dtype)


@lowers("quantized_decomposed::dequantize_per_tensor")
def dequantize(
    g: Builder,
    levels: Value,
    scale: Number | Value,
    zero: Number | Value,
    low: Bound,
    high: Bound,
    dtype: DType,
    *,
    out_dtype: DType | None,
) -> Value:
    return _dequantize(g, levels, _grid(g, scale, zero, low, high))


@lowers("quantized_decomposed::dequantize_per_channel")
def dequantize_channels(
    g: Builder,
    levels: Value,
    scale: Value,
    zero: Value | None,
    axis: int,
    low: int,
    high: int,
    dtype: DType,
    *,
    out_dtype: DType | None,
) -> Value:
    return _dequantize(g, levels, _grid(g, scale, zero, low, high, axis))


@lowers("fx2onnx::quantize_linear")
def quantize_linear(g: Builder, x: Value, scale: Value, zero: Value, axis: int | None) -> Value:
    limits = np.iinfo(zero.dtype.numpy())
    # As a float, the highest int32 would round up and overflow.
    high = limits.max if zero.dtype.bitwidth < 32 else limits.max - 127
    return _quantize(g, x, _grid(g, scale, zero, limits.min, high, axis), zero.dtype)


@lowers("fx2onnx::dequantize_linear")
def dequantize_linear(g: Builder, levels: Value, scale: Value, zero: Value, axis: int | None) -> Value:
    return _dequantize(g, levels, _grid(g, scale, zero, 0, 0, axis))


@lowers("fx2onnx::matmul_integer", aten._int_mm)
def matmul_integer(
    g: Builder, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return g.MatMulInteger(a, b, a_zero, b_zero, outputs=g.result)
