"""Normalizations that update running statistics, though their schemas declare no write."""

from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.function_mode import overrides
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import Tracer

aten = torch.ops.aten
Maybe = Tensor | None


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


def _normalise_by_own_statistics(
    x: Tensor,
    axes: list[int],
    weight: Maybe,
    bias: Maybe,
    means: Maybe,
    variances: Maybe,
    momentum: Any,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(precise, axes, correction=0, keepdim=True)
    inverse_deviation = torch.rsqrt(variance + eps)
    y = (precise - mean) * inverse_deviation
    count = x.numel() // mean.numel()
    for running, batch in ((means, mean), (variances, variance * (count / (count - 1)))):
        if running is not None:
            running.copy_(running * (1 - momentum) + batch.flatten(1).mean(0) * momentum)
    y = y if weight is None else y * _per_channel(weight, x)
    y = y if bias is None else y + _per_channel(bias, x)
    kept = next((p for p in (weight, bias, means, variances) if p is not None), x).dtype
    return y.to(x.dtype), mean.flatten().to(kept), inverse_deviation.flatten().to(kept)


@register_decomposition(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def native_batch_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    means: Maybe,
    variances: Maybe,
    training: bool,
    momentum: Any,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if training:
        axes = [0, *range(2, x.ndim)]
        return _normalise_by_own_statistics(x, axes, weight, bias, means, variances, momentum, eps)
    y = aten.batch_norm(x, weight, bias, means, variances, False, momentum, eps, False)
    return y, x.new_empty(0), x.new_empty(0)


@register_decomposition(aten._native_batch_norm_legit.no_stats)
def native_batch_norm_without_statistics(x: Tensor, weight: Maybe, bias: Maybe, *options: Any) -> Any:
    return native_batch_norm(x, weight, bias, None, None, *options)


@register_decomposition(aten._native_batch_norm_legit_no_training.default)
def native_batch_norm_for_inference(
    x: Tensor, weight: Maybe, bias: Maybe, means: Tensor, variances: Tensor, momentum: float, eps: float
) -> Any:
    return native_batch_norm(x, weight, bias, means, variances, False, momentum, eps)


@register_decomposition(aten._native_batch_norm_legit_functional.default)
def functional_batch_norm(
    x: Tensor, weight: Maybe, bias: Maybe, means: Tensor, variances: Tensor, *options: Any
) -> Any:
    means, variances = means.clone(), variances.clone()
    return *native_batch_norm(x, weight, bias, means, variances, *options), means, variances


@register_decomposition(aten.batch_norm.default)
def batch_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    means: Maybe,
    variances: Maybe,
    training: bool,
    momentum: Any,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if any(isinstance(size, int) and size == 0 for size in x.shape):
        return x.clone()
    if not training:
        return NotImplemented
    return native_batch_norm(x, weight, bias, means, variances, training, momentum, eps)[0]


@overrides(torch.nn.functional.batch_norm)
def batch_norm_with_a_symbolic_momentum(
    tracer: Tracer, x: Tensor, means: Maybe, variances: Maybe, **options: Any
) -> Any:
    """A cumulative average has the momentum 1 / num_batches_tracked, and the operator takes a plain float."""
    if not isinstance(options["momentum"], torch.SymFloat):
        return NotImplemented
    settings = (options[name] for name in ("training", "momentum", "eps"))
    return native_batch_norm(x, options["weight"], options["bias"], means, variances, *settings)[0]


@register_decomposition(aten.instance_norm.default)
def instance_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    means: Maybe,
    variances: Maybe,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if not use_input_stats:
        return aten.batch_norm(x, weight, bias, means, variances, False, momentum, eps, False)
    if means is None and variances is None:
        return NotImplemented
    axes = list(range(2, x.ndim))
    return _normalise_by_own_statistics(x, axes, weight, bias, means, variances, momentum, eps)[0]
