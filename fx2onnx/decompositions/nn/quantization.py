"""Fake quantization. Torch's meta functions for it read the data, and its fused form writes to buffers."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.capture.tracer.constants import is_constant, value_of
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import active_tracer

aten = torch.ops.aten


@register_meta(
    *(aten.fake_quantize_per_tensor_affine, aten._fake_quantize_learnable_per_tensor_affine),
    *(aten.fake_quantize_per_channel_affine, aten._fake_quantize_learnable_per_channel_affine),
)
def _fake_quantize(x: Tensor, *settings: Any) -> Tensor:
    return torch.empty_like(x)


@register_meta(
    *(aten.fake_quantize_per_tensor_affine_cachemask, aten.fake_quantize_per_channel_affine_cachemask),
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams,
)
def _fake_quantize_and_mask(x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


@register_decomposition(aten.fused_moving_avg_obs_fake_quant.default)
def observe_and_fake_quantize(
    x: Tensor,
    is_observing: Tensor,
    is_enabled: Tensor,
    lowest: Tensor,
    highest: Tensor,
    scale: Tensor,
    zero: Tensor,
    momentum: float,
    low: int,
    high: int,
    axis: int,
    per_channel: bool = False,
    symmetric: bool = False,
) -> Tensor:
    """Runs the kernel once for its scale, which it recomputes even when it does not observe."""
    tracer = active_tracer()
    nodes = [tracer.argument(buffer) for buffer in (is_observing, is_enabled, lowest, highest, scale, zero)]
    if not all(map(is_constant, nodes)) or is_observing.item():
        tracer.abort(
            "A fused fake quantiser is still observing its input, so its scale would change at every run.",
            "Call model.apply(torch.ao.quantization.disable_observer) before exporting.",
        )
    if not is_enabled.item():
        return x.clone()
    with _disable_current_modes():
        buffers = [value_of(node).clone() for node in nodes]
        aten.fused_moving_avg_obs_fake_quant(
            torch.zeros(buffers[2].numel(), 1), *buffers, momentum, low, high, 0, per_channel, symmetric
        )
    scale, zero = map(tracer.literal, buffers[-2:])
    if per_channel:
        return aten.fake_quantize_per_channel_affine(x, scale, zero, axis, low, high)
    return aten.fake_quantize_per_tensor_affine.tensor_qparams(x, scale, zero, low, high)
