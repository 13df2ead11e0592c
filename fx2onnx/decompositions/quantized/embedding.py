"""Embeddings with a scale for each row. Rows are looked up first, so the table stays in integers."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.decompositions.quantized.packed import named, unpacked

aten, quantized = torch.ops.aten, torch.ops.quantized


class _Table(NamedTuple):
    data: Tensor  # bytes, of which each holds two levels in a table of 4 bits
    scale: Tensor
    offset: Tensor


def _table(packed: Any, bits: int) -> _Table:
    weight = quantized.embedding_bag_unpack(packed)
    if (weight.dtype == torch.quint4x2) != (bits == 4):
        active_tracer().abort(
            f"A table of {weight.dtype} is read as one of {bits} bits.",
            "Set the module's `dtype` to the table's.",
        )
    scale, zero = weight.q_per_channel_scales()[:, None], weight.q_per_channel_zero_points()[:, None]
    offset = -zero * scale
    if bits == 4:  # the kernel reads both from float16
        scale, offset = scale.half().float(), offset.half().float()
    data = weight.int_repr().reshape(len(weight), -1)
    return _Table(named(data, "weight"), named(scale, "weight_scale"), named(offset, "weight_offset"))


def embedding(bits: int, packed: Any, indices: Tensor, is_pruned: bool = False) -> Any:
    if is_pruned:
        return NotImplemented
    rows, scale, offset = (aten.embedding(part, indices) for part in unpacked(_table, packed, bits))
    levels = rows.float()
    if bits == 4:
        second = (levels / 16).floor()
        levels = torch.stack([levels - second * 16, second], -1).flatten(-2)
    return levels * scale + offset


def embedding_bag(
    bits: int,
    packed: Any,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_gradient: bool = False,
    mode: int = 0,
    is_pruned: bool = False,
    factors: Tensor | None = None,
    mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Any:
    """Torch's kernel sums, whatever the mode."""
    if is_pruned:
        return NotImplemented
    rows = embedding(bits, packed, indices)
    rows = rows if factors is None else rows * factors.view(*indices.shape, 1)
    if offsets is None:
        return rows.sum(1)
    positions = torch.arange(rows.shape[0])
    return aten.embedding_bag(rows, positions, offsets.long(), False, 0, False, None, include_last_offset)[0]


for _bits, _name in ((8, "byte"), (4, "4bit")):
    for _function in (embedding, embedding_bag):
        _op = getattr(quantized, f"{_function.__name__}_{_name}").default
        register_decomposition(_op)(functools.partial(_function, _bits))
