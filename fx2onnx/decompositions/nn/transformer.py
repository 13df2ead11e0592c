"""The fused kernels that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in TorchScript."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from fx2onnx.capture.torchscript.nested import PADDING_MASK
from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten


@register_decomposition(aten._native_multi_head_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        F.linear(x, w, b).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for x, w, b in zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    )
    scores = (q / math.sqrt(width // heads)) @ k.transpose(2, 3)
    if mask is not None:  # the kernel takes any value but 0 for "hidden", also in a mask of floats
        hidden = mask[:, None, None] if mask_type == PADDING_MASK else mask
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), weight, bias)
    return result, (weights.mean(1) if average_weights else weights) if need_weights else None


@register_decomposition(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, weight, bias
        return _attention(y, y, y, width, heads, *projections, mask, need_weights=False, mask_type=mask_type)[
            0
        ]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = F.linear(y, ffn_weight_1, ffn_bias_1)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), ffn_weight_2, ffn_bias_2)

    for block, scale, shift in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), scale, shift, eps)
    return x
