"""Scaled dot-product attention."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.builder.emptiness import may_be_zero
from fx2onnx.core.dtypes import to_torch_dtype
from fx2onnx.core.errors import Refusal
from fx2onnx.core.symbolic import Number, Size, is_static
from fx2onnx.lowering.reducing import any_of, reduce
from fx2onnx.lowering.registry import lowers

aten = torch.ops.aten


@dataclass(frozen=True)
class _Masking:
    """What a mask comes down to. It is made from the mask alone, so that layers with one mask share it."""

    bias: Value | None = None  # added to the scores; never -inf throughout a row
    rows: Value | None = None  # 0 for a query that may see no key, and otherwise 1

    def zeroed(self, result: Value) -> Value:
        """The result, with zeros for each query that sees no key."""
        return result if self.rows is None else result * self.rows


def _masking(g: Builder, mask: Value | None, is_causal: bool, query: Value, key: Value) -> _Masking:
    dtype = query.dtype
    if mask is not None:
        mask = g.unsqueeze(mask, *range(2 - mask.rank))
    if is_causal:
        earlier = g.arange(0, key.dims[-2]) <= g.unsqueeze(g.arange(0, query.dims[-2]), 1)
        if mask is None:
            return _Masking(g.Where(earlier, g.constant(0, dtype), -math.inf))
        mask = mask & earlier if mask.dtype == DType.BOOL else g.Where(earlier, mask, -math.inf)
    if mask is None:
        return _Masking()
    visible = mask if mask.dtype == DType.BOOL else ~g.Equal(mask, -math.inf)
    sees_any = any_of(g, visible, -1, keepdims=True)
    if mask.dtype == DType.BOOL:
        bias = g.Where(mask, 0, g.Where(sees_any, g.constant(-math.inf, dtype), 0))
    else:
        bias = g.Where(sees_any, g.cast(mask, dtype), 0)
    return _Masking(bias, g.cast(sees_any, dtype))


def _grouped_product(g: Builder, a: Value, b: Value, is_grouped: bool) -> Value:
    """`a @ b`. Heads of `a` that share a head of `b` are stacked as more rows, so `b` is not copied."""
    if not is_grouped or b.dims[-3] in (1, a.dims[-3]):
        return a @ b
    *batch, heads, rows, columns = a.dims
    product = g.reshape(a, [*batch, b.dims[-3], heads // b.dims[-3] * rows, columns]) @ b
    return g.reshape(product, [*product.dims[:-3], heads, rows, b.dims[-1]])


def _scores(
    g: Builder, query: Value, key: Value, masking: _Masking, scale: Number | None, is_grouped: bool
) -> Value:
    factor = g.value(_default_scale(g, query.dims[-1]) if scale is None else scale, query.dtype)
    # Scaling first keeps the product within the range of float16.
    scores = _grouped_product(g, query if scale == 1 else query * factor, g.transpose(key), is_grouped)
    return scores if masking.bias is None else scores + masking.bias


def _default_scale(g: Builder, width: Size) -> float | Value:
    if isinstance(width, int):
        return max(width, 1) ** -0.5
    return g.Reciprocal(g.Sqrt(g.value(width, DType.DOUBLE)))


def dropped(g: Builder, x: Value, rate: Number) -> Value:
    """`x` after dropout at this rate."""
    return x if rate == 0 else g.Where(g.RandomUniformLike(x, dtype=DType.FLOAT) >= rate, x / (1 - rate), 0)


def _weights(g: Builder, scores: Value, dropout: Number) -> Value:
    return dropped(g, g.Softmax(scores, axis=-1), dropout)


def _fits_standard_operator(g: Builder, query: Value, key: Value, value: Value, scale: Number | None) -> bool:
    """Whether Attention applies. It does not broadcast, roots its scale, and takes no float64 or size 0."""
    return (
        query.rank == key.rank == value.rank == 4
        and query.dtype != DType.DOUBLE
        and query.dims[0] == key.dims[0]
        and key.dims[:2] == value.dims[:2]
        and query.dims[1] % key.dims[1] == 0
        and not any(may_be_zero(g, size) for size in (*query.dims, *value.dims))
        and (scale is None or (is_static(scale) and scale > 0))
    )


def _standard_attention(
    g: Builder, query: Value, key: Value, value: Value, mask: Value | None, is_causal: bool, scale: Any
) -> Value:
    lengths = query.dims[2], key.dims[2]
    # Runtimes disagree on where the diagonal lies when the lengths differ.
    is_square_causal = is_causal and mask is None and lengths[0] == lengths[1]
    masking = _masking(g, mask, is_causal and not is_square_causal, query, key)
    bias = masking.bias
    if bias is not None:
        if mask is not None and mask.dtype != DType.BOOL:
            # ONNX Runtime takes the lowest float for -inf. In eager, a row full of it attends evenly.
            limits = torch.finfo(to_torch_dtype(bias.dtype))
            bias = g.Where(g.Equal(bias, limits.min), limits.min * (1 - limits.eps), bias)
        bias = g.expand(bias, [*bias.dims[:-2], *lengths])
        bias = g.unsqueeze(bias, 0) if bias.rank == 3 else bias
    typed = Type(query.dtype, (*query.dims[:3], value.dims[3]))
    scale = None if scale is None else float(scale)
    y = g.Attention(query, key, value, bias, is_causal=is_square_causal, scale=scale, outputs=typed)
    return masking.zeroed(y)


@lowers(aten.scaled_dot_product_attention)
def attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: Number,
    is_causal: bool,
    *,
    scale: Number | None,
    enable_gqa: bool,
) -> Value:
    if g.supports("Attention") and dropout == 0 and _fits_standard_operator(g, query, key, value, scale):
        return _standard_attention(g, query, key, value, mask, is_causal, scale)
    masking = _masking(g, mask, is_causal, query, key)
    weights = _weights(g, _scores(g, query, key, masking, scale, enable_gqa), dropout)
    return masking.zeroed(_grouped_product(g, weights, value, enable_gqa))


@lowers(aten._scaled_dot_product_attention_math)
def attention_and_weights(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: Number,
    is_causal: bool,
    dropout_mask: Value | None,
    *,
    scale: Number | None,
    enable_gqa: bool,
) -> tuple[Value, Value]:
    if dropout_mask is not None:
        raise Refusal("Its dropout_mask is meant for PyTorch's own tests. Leave it out.")
    # Unlike the public operator, this one adds a boolean mask as zeros and ones.
    masking = _masking(g, mask and g.cast(mask, query.dtype), is_causal, query, key)
    weights = masking.zeroed(_weights(g, _scores(g, query, key, masking, scale, enable_gqa), dropout))
    return _grouped_product(g, weights, value, enable_gqa), weights


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def attention_and_log_sum(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    dropout: Number,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: Number | None,
) -> tuple[Value, Value]:
    y = attention(g, query, key, value, attn_mask, dropout, is_causal, scale=scale, enable_gqa=True)
    masking = _masking(g, attn_mask, is_causal, query, key)
    scores = _scores(g, query, key, masking, scale, is_grouped=True)
    return y, g.squeeze(masking.zeroed(reduce(g, "ReduceLogSumExp", scores, -1, keepdims=True)), -1)
