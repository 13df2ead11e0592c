"""Packed sequences. ONNX's recurrent operators take padded ones, with their lengths.

A packed value remembers what it was packed from. So a model that packs, runs an LSTM and pads again
never computes the packed form, while one that does look at it gets the real thing.
"""

import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.builder.metadata import MetaKey
from fx2onnx.core.symbolic import Number, Size
from fx2onnx.lowering.reducing import reduce
from fx2onnx.lowering.registry import lowers
from fx2onnx.lowering.spatial import along

aten = torch.ops.aten

_LENGTHS = MetaKey[Value]("lengths")  # on batch sizes
_PACKED_FROM = MetaKey[tuple[Value, Value]]("packed_from")  # on packed data: its padded form and batch sizes


def _count_above(g: Builder, counts: Value) -> Value:
    """Turns the sequences' lengths into the steps' batch sizes, and back."""
    thresholds = g.unsqueeze(g.Range(0, reduce(g, "ReduceMax", counts), 1), 1)
    return reduce(g, "ReduceSum", g.cast(counts > thresholds, DType.INT64), 1)


def lengths_of(g: Builder, batch_sizes: Value) -> Value:
    """The length of each sequence."""
    return _LENGTHS.get(batch_sizes) or _count_above(g, batch_sizes)


def _is_present(g: Builder, batch_sizes: Value) -> Value:
    """For each step and sequence, whether the sequence is that long."""
    return lengths_of(g, batch_sizes) > g.unsqueeze(g.arange(0, batch_sizes.dims[0]), 1)


def packed(g: Builder, x: Value, batch_sizes: Value) -> Value:
    """The packed form of sequences that are given as [time, batch, ...]."""
    places = g.transpose(g.NonZero(_is_present(g, batch_sizes)))
    data = g.GatherND(x, places, outputs=Type(x.dtype, (places.dims[0], *x.dims[2:])))
    _PACKED_FROM.set(data, (x, batch_sizes))
    return data


def padded(g: Builder, data: Value, batch_sizes: Value) -> Value:
    """The sequences as [time, batch, ...], with anything at all past their ends."""
    if (source := _PACKED_FROM.get(data)) and source[1] is batch_sizes:
        return source[0]
    starts = g.unsqueeze(g.CumSum(batch_sizes, 0, exclusive=1), 1)
    rows = starts + g.arange(0, lengths_of(g, batch_sizes).dims[0])
    return g.Gather(data, g.Min(rows, data.dims[0] - 1))


@lowers(aten._pack_padded_sequence)
def pack(g: Builder, x: Value, lengths: Value, batch_first: bool) -> tuple[Value, Value]:
    batch_sizes = _count_above(g, lengths)
    _LENGTHS.set(batch_sizes, lengths)
    x = g.transpose(x, 0, 1) if batch_first else x
    return packed(g, g.narrow(x, 0, 0, batch_sizes.dims[0]), batch_sizes), batch_sizes


@lowers(aten._pad_packed_sequence)
def pad(
    g: Builder, data: Value, batch_sizes: Value, batch_first: bool, fill: Number, total: Size
) -> tuple[Value, Value]:
    x, steps = padded(g, data, batch_sizes), batch_sizes.dims[0]
    x = g.Where(along(g, _is_present(g, batch_sizes), 0, x.rank), x, g.value(fill, x.dtype))
    if total != steps and not (isinstance(total, int) and total <= 0):
        g.check(total >= steps, "total_length is less than the longest sequence")
        x = g.Pad(x, [*[0] * x.rank, total - steps, *[0] * (x.rank - 1)], g.value(fill, x.dtype))
    return g.transpose(x, 0, 1) if batch_first else x, lengths_of(g, batch_sizes)
