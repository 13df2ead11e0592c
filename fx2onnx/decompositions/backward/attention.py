"""The derivative of the fused attention kernel that autograd picks on the CPU."""

import math

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten


@register_decomposition(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes the attention weights again. The kernel has no dropout."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    repeats = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(repeats, 1) for x in (key, value))
    scores = query @ key.mT * scale
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(
            torch.arange(key.shape[2]) > torch.arange(query.shape[2])[:, None], -math.inf
        )
    weights = aten._safe_softmax(scores, -1)
    of_scores = weights * (gradient @ value.mT - (gradient * result).sum(-1, keepdim=True)) * scale
    of_key, of_value = (
        x.unflatten(1, (-1, repeats)).sum(2) for x in (of_scores.mT @ query, weights.mT @ gradient)
    )
    return of_scores @ key, of_key, of_value
