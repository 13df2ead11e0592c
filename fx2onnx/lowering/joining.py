"""Operators that join tensors, or split one."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.core.symbolic import Size
from fx2onnx.lowering.registry import Promote, lowers
from fx2onnx.lowering.shapes import axis_of, resized

aten, prims = torch.ops.aten, torch.ops.prims


@lowers(aten.cat, aten.concat, aten.concatenate, prims.cat, promote=Promote.RESULT)
def cat(g: Builder, tensors: Sequence[Value], dim: int) -> Value:
    # Torch lets an empty vector stand among tensors of any rank.
    parts = [part for part in tensors if part.rank == g.result.rank]
    axis = axis_of(parts[0], dim)
    return g.concat([part for part in parts if part.dims[axis] != 0] or parts[:1], axis)


@lowers(aten.stack, promote=Promote.RESULT)
def stack(g: Builder, tensors: Sequence[Value], dim: int) -> Value:
    return g.stack(tensors, dim)


@lowers(
    *(aten.split, aten.split_with_sizes, aten.chunk, aten.tensor_split.sections),
    *(aten.unsafe_split, aten.unsafe_split_with_sizes, aten.unsafe_chunk),
)
def split(g: Builder, x: Value, how: object, dim: int) -> Sequence[Value]:
    axis = axis_of(x, dim)
    return _split(g, x, axis, [piece.dims[axis] for piece in g.results])


@lowers(aten.unbind.int)
def unbind(g: Builder, x: Value, dim: int) -> Sequence[Value]:
    axis = axis_of(x, dim)
    return [g.squeeze(piece, axis) for piece in _split(g, x, axis, [1] * len(g.results))]


def _split(g: Builder, x: Value, axis: int, sizes: Sequence[Size]) -> Sequence[Value]:
    if len(sizes) < 2:
        return [x] * len(sizes)
    types = [replace(x.typed, dims=resized(x, axis, size)) for size in sizes]
    return g.Split(x, sizes, axis=axis, outputs=types)
