"""Linear and convolution layers, with scales fixed by calibration or chosen at run time."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.tracer.quantization_ops import matmul_integer
from fx2onnx.capture.tracer.quantized import Grid, Quantized, quantized_decomposition
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.quantized.conversion import dequantize, dynamic_grid, quantize
from fx2onnx.decompositions.quantized.elementwise import requantize
from fx2onnx.decompositions.quantized.packed import dynamic_layer, static_layer, unpacked

aten, quantized = torch.ops.aten, torch.ops.quantized


def _parameters(x: Quantized, packed: Any, rank: int | None = None) -> tuple[Tensor, Tensor | None]:
    layer = unpacked(static_layer, packed, x.grid.scale if x.grid.is_fixed else None, rank)
    return layer.float_weight(), layer.float_bias()


@quantized_decomposition("quantized::linear", "quantized::linear_relu")
def linear(op: OpOverload, x: Quantized, packed: Any, scale: float, zero: int) -> Tensor:
    # Runtimes have an integer kernel for Gemm with its bias, but none for MatMul and then Add.
    rows = x if x.ndim == 2 else Quantized(x.levels.reshape(-1, x.shape[-1]), x.grid)
    y = requantize(op, F.linear(dequantize(rows), *_parameters(x, packed)), x, scale, zero)
    return y if x.ndim == 2 else Quantized(y.levels.view(*x.shape[:-1], y.shape[-1]), y.grid)


@quantized_decomposition("quantized::linear_leaky_relu", "quantized::linear_tanh")
def linear_with_activation(
    op: OpOverload, x: Quantized, packed: Any, scale: float, zero: int, *slope: float
) -> Any:
    y = F.linear(dequantize(x), *_parameters(x, packed))
    return quantize(F.leaky_relu(y, slope[0]) if slope else y.tanh(), Grid(scale, zero, x.dtype))


def _convolved(x: Quantized, packed: Any) -> Tensor:
    rank = x.ndim - 2
    stride, padding, dilation, output_padding = (
        numbers[-rank:]
        for numbers in (packed.stride(), packed.padding(), packed.dilation(), packed.output_padding())
    )
    settings = stride, padding, dilation, packed.transpose(), output_padding, packed.groups()
    return aten.convolution(dequantize(x), *_parameters(x, packed, rank), *settings)


@quantized_decomposition(
    *(f"quantized::conv{rank}d{fused}" for rank in (1, 2, 3) for fused in ("", "_relu")),
    *(f"quantized::conv_transpose{rank}d" for rank in (1, 2, 3)),
)
def conv(op: OpOverload, x: Quantized, packed: Any, *settings: Any) -> Tensor:
    """Old overloads repeat the packed geometry before the scale and the zero point."""
    return requantize(op, _convolved(x, packed), x, *settings[-2:])


@quantized_decomposition("quantized::conv2d_add", "quantized::conv2d_add_relu")
def conv_add(op: OpOverload, x: Quantized, other: Quantized, packed: Any, scale: float, zero: int) -> Tensor:
    return requantize(op, _convolved(x, packed) + dequantize(other), x, scale, zero)


@register_decomposition(
    *(
        getattr(quantized, f"conv{kind}{rank}d_dynamic").default
        for kind in ("", "_transpose")
        for rank in (1, 2, 3)
    )
)
def conv_dynamic(x: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    """Torch rounds the result to the input's grid."""
    grid = dynamic_grid(x, torch.quint8, reduce_range)
    return dequantize(quantize(_convolved(quantize(x, grid), packed), grid))


@register_decomposition(quantized.linear_dynamic.default, quantized.linear_dynamic_fp16.default)
def linear_dynamic(x: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    layer = unpacked(dynamic_layer, packed, reduce_range)
    if layer.levels.is_floating_point():
        y = x @ layer.levels.float()
    else:
        grid = dynamic_grid(x, torch.quint8, reduce_range)
        sums = matmul_integer(quantize(x, grid).levels, layer.levels, grid.zero, layer.zero)
        y = sums.float() * (grid.scale * layer.scale)
    return y if layer.bias is None else y + layer.bias


@register_decomposition(quantized.linear_relu_dynamic.default, quantized.linear_relu_dynamic_fp16.default)
def linear_relu_dynamic(*args: Any, **kwargs: Any) -> Tensor:
    return linear_dynamic(*args, **kwargs).relu()


# What a module's `weight()` and `bias()` call.
for _name in ("linear", "conv1d", "conv2d", "conv3d", "embedding_bag"):
    _op = getattr(quantized, f"{_name}_unpack").default
    register_decomposition(_op)(functools.partial(unpacked, _op))
