"""The weights inside torch's packed parameters, which are opaque objects laid out for its own kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fx2onnx.capture.tracer.quantization_ops import dequantize_linear
from fx2onnx.capture.tracer.quantized import Grid
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.tensors import identity_of

T = TypeVar("T")

_LARGEST_BIAS = 2**30  # in levels. The other half of int32's range is left for the products.


class Layer(NamedTuple):
    """The real tensors of a linear or convolution layer."""

    levels: Tensor
    scale: Tensor
    zero: Tensor
    axis: int | None
    bias: Tensor | None
    bias_scale: Tensor | None = None  # set if the bias is int32 levels

    def float_weight(self) -> Tensor:
        """The traced values of the weight."""
        return dequantize_linear(*self[:4])

    def float_bias(self) -> Tensor | None:
        """The traced values of the bias."""
        if self.bias is None or self.bias_scale is None:
            return self.bias
        with _disable_current_modes():
            zero = torch.zeros_like(self.bias_scale, dtype=torch.int32)
        return dequantize_linear(self.bias, self.bias_scale, zero, 0 if zero.ndim else None)


def unpacked(read: Callable[..., T], packed: Any, *settings: Any) -> T:
    """`read(packed, *settings)` on real tensors. A layer that is called twice is read, and stored, once."""
    known, key = active_tracer().unpacked, (read, hash(packed), *settings)
    if key not in known:
        with _disable_current_modes(), torch.no_grad():
            known[key] = packed, read(packed, *settings)
    return known[key][1]


def named(tensor: Any, name: str) -> Any:
    """The tensor, which the file is to call by this name within the module that is running."""
    if tensor is not None:
        tracer = active_tracer()
        module = tracer.locator.here().module
        tracer.weight_names.setdefault(identity_of(tensor), f"{module}.{name}".removeprefix("."))
    return tensor


def static_layer(packed: Any, input_scale: float | None, rank: int | None = None) -> Layer:
    """A layer with an int32 bias if its input's scale is known. `rank` counts a convolution's axes."""
    weight, bias = packed.unpack()
    layer = _layer(weight, bias, has_full_range=False)
    if rank == 1:  # it is packed as for images of one row
        layer = layer._replace(levels=layer.levels.squeeze(2))
    if bias is not None and input_scale is not None and (layer.axis is None or len(bias) == len(layer.scale)):
        layer = _with_integer_bias(layer, bias, input_scale)
    return _named(layer)


def dynamic_layer(packed: Any, reduce_range: bool) -> Layer:
    """A linear layer whose weight has the inputs' axis first. A float16 weight stays that."""
    weight, bias = packed.unpack()
    if not weight.is_quantized:
        return _named(Layer(weight.half().T, torch.ones(()), torch.zeros(()), None, bias))
    layer = _layer(weight, bias, has_full_range=not reduce_range)
    return _named(layer._replace(levels=layer.levels.T, axis=None if layer.axis is None else 1))


def _layer(weight: Tensor, bias: Tensor | None, has_full_range: bool) -> Layer:
    grid, levels = Grid.of(weight), weight.int_repr().contiguous()
    scale, zero = (
        torch.as_tensor(grid.scale, dtype=torch.float32),
        torch.as_tensor(grid.zero).to(levels.dtype),
    )
    if has_full_range or torch.backends.quantized.engine == "qnnpack":
        # Activations that use all 8 bits, as QNNPACK's do, overflow x86's kernels for signed weights.
        levels, zero = ((x.short() + 128).byte() for x in (levels, zero))
    return Layer(levels, scale, zero, grid.axis, None if bias is None else bias.detach())


def _with_integer_bias(layer: Layer, bias: Tensor, input_scale: float) -> Layer:
    """The layer as integer kernels take it, with the bias in the units of their sums."""
    least = bias.abs() / (_LARGEST_BIAS * input_scale)
    scale = layer.scale.maximum(least.max() if layer.axis is None else least).float()
    if not scale.equal(layer.scale):  # the weights of a dead channel are so small that its bias overflows
        shape = [-1 if axis == layer.axis else 1 for axis in range(layer.levels.ndim)]
        zero, ratio = layer.zero.view(shape), (layer.scale / scale).view(shape)
        levels = ((layer.levels.float() - zero) * ratio).round() + zero
        layer = layer._replace(levels=levels.to(zero.dtype), scale=scale)
    bias_scale = scale * input_scale
    return layer._replace(bias=(bias.double() / bias_scale).round().int(), bias_scale=bias_scale)


def _named(layer: Layer) -> Layer:
    named(layer.levels, "weight")
    named(layer.bias, "bias")
    return layer
