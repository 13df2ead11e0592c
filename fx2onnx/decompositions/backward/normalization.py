"""Derivatives of layer and group normalization. Torch's decompositions guard a great deal on sizes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten
Maybe = Tensor | None


def _through_statistics(
    gradient: Tensor, normal: Tensor, inverse_deviation: Tensor, axes: list[int]
) -> Tensor:
    """The gradient of the input, from that of its normalized form."""
    along_normal = (gradient * normal).mean(axes, keepdim=True)
    return (gradient - gradient.mean(axes, keepdim=True) - normal * along_normal) * inverse_deviation


@register_decomposition(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[Any],
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Maybe,
    bias: Maybe,
    wanted: Sequence[bool],
) -> tuple[Maybe, Maybe, Maybe]:
    normal, leading = (x - mean) * inverse_deviation, list(range(x.ndim - len(shape)))

    def summed(terms: Tensor, like: Maybe, is_wanted: bool) -> Maybe:
        if like is None or not is_wanted:
            return None
        return (terms.sum(leading) if leading else terms).to(like.dtype, copy=True)

    of_normal = gradient if weight is None else gradient * weight
    of_input = _through_statistics(of_normal, normal, inverse_deviation, list(range(-len(shape), 0)))
    return (
        of_input.to(x.dtype) if wanted[0] else None,
        summed(gradient * normal, weight, wanted[1]),
        summed(gradient, bias, wanted[2]),
    )


@register_decomposition(aten.native_group_norm_backward.default)
def group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Maybe,
    batch: Any,
    channels: Any,
    area: Any,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Maybe, Maybe, Maybe]:
    grouped = [batch, groups, channels // groups, math.prod(x.shape[2:])]
    gradient, inverse_deviation = gradient.reshape(grouped), inverse_deviation[..., None, None]
    normal = (x.reshape(grouped) - mean[..., None, None]) * inverse_deviation
    of_normal = gradient if weight is None else gradient * weight.view(groups, -1, 1)
    of_input = _through_statistics(of_normal, normal, inverse_deviation, [2, 3])
    results = (
        of_input.view(x.shape),
        (gradient * normal).sum([0, 3]).flatten(),
        gradient.sum([0, 3]).flatten(),
    )
    of_input, of_weight, of_bias = (y.to(x.dtype) if w else None for y, w in zip(results, wanted))  # type: ignore[assignment]
    return of_input, of_weight, of_bias
