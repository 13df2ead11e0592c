"""Between floats and levels, and what a quantized tensor tells of itself."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.capture.tracer.constants import is_constant
from fx2onnx.capture.tracer.quantization_ops import dequantize_linear, matmul_integer, quantize_linear
from fx2onnx.capture.tracer.quantized import LEVEL_DTYPES, Grid, Quantized, quantized_decomposition
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import active_tracer

aten = torch.ops.aten

# Torch's kernels use no smaller scale, so that its reciprocal fits in float16.
_SMALLEST_SCALE = 6.1e-5

register_meta(quantize_linear)(lambda x, scale, zero, axis: torch.empty_like(x, dtype=zero.dtype))
register_meta(dequantize_linear)(lambda x, scale, zero, axis: torch.empty_like(x, dtype=scale.dtype))
register_meta(matmul_integer)(
    lambda a, b, *zeros: a.new_empty([*a.shape[:-1], b.shape[1]], dtype=torch.int32)
)


def operands_of(grid: Grid) -> tuple[Tensor, Tensor]:
    """The scale and the zero point as tensors of the dtypes that ONNX wants."""
    tracer, dtypes = active_tracer(), (torch.float32, LEVEL_DTYPES[grid.dtype])
    if not grid.is_fixed:
        return grid.scale.to(dtypes[0]), grid.zero.to(dtypes[1])
    with _disable_current_modes():
        scale, zero = (torch.tensor(number, dtype=dtype) for number, dtype in zip(grid, dtypes))
    return tracer.literal(scale), tracer.literal(zero)


def quantize(x: Tensor, grid: Grid) -> Quantized:
    """x on this grid."""
    _require_onnx_has(grid)
    return Quantized(quantize_linear(x, *operands_of(grid), grid.axis), grid)


def dequantize(x: Any) -> Any:
    """The values of a quantized tensor, or of each in a list. Anything else stays as it is."""
    if isinstance(x, (list, tuple)):
        return [dequantize(item) for item in x]
    if not isinstance(x, Quantized):
        return x.dequantize() if isinstance(x, Tensor) and x.is_quantized else x
    _require_onnx_has(x.grid)
    return dequantize_linear(x.levels, *operands_of(x.grid), x.grid.axis)


def _require_onnx_has(grid: Grid) -> None:
    if grid.dtype not in LEVEL_DTYPES or (not grid.is_fixed and grid.zero.is_floating_point()):
        active_tracer().abort(
            f"ONNX cannot quantize to {grid.dtype} with this zero point.",
            "Use quint8, qint8 or qint32, with integer zero points.",
        )


def dynamic_grid(x: Tensor, dtype: torch.dtype, reduce_range: bool) -> Grid:
    """The grid that torch chooses for x at run time. QNNPACK always uses the whole range."""
    limits = torch.iinfo(LEVEL_DTYPES[dtype])
    shift = reduce_range and torch.backends.quantized.engine != "qnnpack"
    first, last = limits.min >> shift, limits.max >> shift
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = (high - low) / (last - first)
    scale = torch.where(scale > 0, scale, 0.1)
    zero = (first - low / scale).round().to(LEVEL_DTYPES[dtype])
    return Grid(scale.clamp(min=_SMALLEST_SCALE), zero, dtype)


@register_decomposition(aten.quantize_per_tensor.default, aten.quantize_per_tensor.tensor_qparams)
def quantize_per_tensor(x: Tensor, scale: Any, zero: Any, dtype: torch.dtype) -> Quantized:
    if isinstance(scale, Tensor):
        is_known = all(is_constant(active_tracer().argument(part)) for part in (scale, zero))
        scale, zero = (scale.item(), int(zero.item())) if is_known else (scale.view([]), zero.view([]).long())
    return quantize(x, Grid(scale, zero, dtype))


@register_decomposition(aten.quantize_per_tensor_dynamic.default)
def quantize_dynamically(x: Tensor, dtype: torch.dtype, reduce_range: bool) -> Tensor:
    return x.half() if dtype == torch.float16 else quantize(x, dynamic_grid(x, dtype, reduce_range))


@register_decomposition(aten.quantize_per_channel.default)
def quantize_per_channel(x: Tensor, scales: Tensor, zeros: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return quantize(x, Grid(scales, zeros, dtype, axis % x.ndim))


@register_decomposition(aten._make_per_tensor_quantized_tensor.default)
def from_levels(levels: Tensor, scale: Any, zero: Any, axis: int | None = None) -> Quantized:
    dtype = next(quantized for quantized, plain in LEVEL_DTYPES.items() if plain == levels.dtype)
    return Quantized(levels.clone(), Grid(scale, zero, dtype, axis))


register_decomposition(aten._make_per_channel_quantized_tensor.default)(from_levels)
register_decomposition(aten.dequantize.self)(lambda x: x.float())

quantized_decomposition("aten::dequantize")(lambda op, x: dequantize(x))
quantized_decomposition("aten::int_repr")(lambda op, x: x.levels.clone())
quantized_decomposition("aten::q_per_channel_scales")(lambda op, x: x.grid.scale.double())
quantized_decomposition("aten::q_per_channel_zero_points")(lambda op, x: x.grid.zero.long())
quantized_decomposition("aten::q_per_channel_axis")(lambda op, x: x.grid.axis)
quantized_decomposition("aten::q_scale")(lambda op, x: x.grid.scale if x.grid.is_fixed else NotImplemented)
quantized_decomposition("aten::q_zero_point")(
    lambda op, x: x.grid.zero if x.grid.is_fixed else NotImplemented
)
