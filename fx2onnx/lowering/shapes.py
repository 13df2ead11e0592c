"""Operators that rearrange the elements of one tensor."""

from collections.abc import Sequence

import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.builder.builder import END
from fx2onnx.core.symbolic import Size, certainly, maximum
from fx2onnx.lowering.registry import lowers

aten, prims = torch.ops.aten, torch.ops.prims


def axis_of(x: Value, dim: int) -> int:
    """The non-negative axis for `dim`. As in PyTorch, a scalar counts as having one."""
    return dim % max(x.rank, 1)


def wrapped(index: Size, size: Size) -> Size:
    """A position counted from the start, for one that counts from the end if it is negative."""
    if certainly(index >= 0):
        return index
    return index + size if certainly(index < 0) else index % maximum(size, 1)


def resized(x: Value, axis: int, size: Size) -> tuple[Size, ...]:
    """The sizes of `x`, with one of them replaced."""
    return (*x.dims[:axis], size, *x.dims[axis + 1 :])


@lowers(
    *(aten.alias, aten.clone, aten.contiguous, aten.detach, aten.item, aten._lazy_clone),
    *(aten.view_as_real, aten.view_as_complex, prims.view_of, prims.clone),
    complex=True,
)
def same(g: Builder, x: Value) -> Value:
    return x


@lowers(
    *(aten.view.default, aten._unsafe_view, aten.reshape, aten._reshape_alias, aten.ravel),
    *(aten.flatten.using_ints, aten.unflatten.int),
    *(prims.reshape, prims.collapse, prims.collapse_view, prims.split_dim),
    complex=True,
)
def reshape(g: Builder, x: Value, *sizes: object) -> Value:
    return g.reshape(x, g.result.dims)


@lowers(aten.squeeze, prims.squeeze, complex=True)
def squeeze(g: Builder, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    dims = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis_of(x, d) for d in dims} if x.rank else set()
    return g.squeeze(x, *(axis for axis in axes if x.dims[axis] == 1))


@lowers(aten.unsqueeze)
def unsqueeze(g: Builder, x: Value, dim: int) -> Value:
    return g.unsqueeze(x, dim)


@lowers(aten.expand, aten.broadcast_to)
def expand(g: Builder, x: Value, size: Sequence[Size], *, implicit: bool = False) -> Value:
    return g.expand(x, g.result.dims)


@lowers(prims.broadcast_in_dim, complex=True)
def broadcast_in_dim(g: Builder, x: Value, shape: Sequence[Size], kept: Sequence[int]) -> Value:
    return g.expand(g.unsqueeze(x, *(axis for axis in range(len(shape)) if axis not in kept)), g.result.dims)


@lowers(aten.permute, prims.transpose)
def permute(g: Builder, x: Value, dims: Sequence[int]) -> Value:
    return g.permute(x, dims)


@lowers(aten.transpose.int, aten.t, aten.swapaxes, aten.swapdims)
def transpose(g: Builder, x: Value, first: int = 0, second: int = 1) -> Value:
    return g.transpose(x, axis_of(x, first), axis_of(x, second)) if x.rank else x


@lowers(aten.slice.Tensor)
def slice_(g: Builder, x: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    return g.slice(x, dim, 0 if start is None else start, END if end is None else end, step)


@lowers(aten.narrow.default)
def narrow(g: Builder, x: Value, dim: int, start: Size, length: Size) -> Value:
    return g.narrow(x, dim, wrapped(start, x.dims[dim]), length)


@lowers(aten.select.int)
def select(g: Builder, x: Value, dim: int, index: Size) -> Value:
    return g.Gather(x, index, axis=axis_of(x, dim))


@lowers(aten.repeat, aten.tile)
def repeat(g: Builder, x: Value, repeats: Sequence[Size]) -> Value:
    rank = g.result.rank
    counts = [1] * (rank - len(repeats)) + list(repeats)
    x = g.unsqueeze(x, *range(rank - x.rank))
    if all(1 in pair for pair in zip(x.dims, counts)):
        return g.expand(x, g.result.dims)
    return g.Tile(x, counts)


@lowers(aten.flip, prims.rev)
def flip(g: Builder, x: Value, dims: Sequence[int]) -> Value:
    axes = [axis_of(x, dim) for dim in dims] if x.rank else []
    axes = [axis for axis in axes if x.dims[axis] not in (0, 1)]
    count = len(axes)
    return g.Slice(x, [-1] * count, [-END] * count, axes, [-1] * count, outputs=x.typed) if axes else x


@lowers(aten.roll)
def roll(g: Builder, x: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    if not dims or not x.rank:
        return g.reshape(roll(g, g.flatten(x), shifts, [0]), x.dims)
    for shift, dim in zip(shifts, dims):
        axis = axis_of(x, dim)
        if (cut := -shift % maximum(x.dims[axis], 1)) != 0:
            x = g.Concat(g.slice(x, axis, cut), g.slice(x, axis, 0, cut), axis=axis, outputs=x.typed)
    return x


@lowers(aten.unfold)
def unfold(g: Builder, x: Value, dimension: int, size: int, step: int) -> Value:
    if not x.rank:
        return g.expand(x, g.result.dims)
    axis = axis_of(x, dimension)
    count = g.result.dims[axis]
    if size == step:
        tiled = g.narrow(x, axis, 0, count * size)
        windows = g.reshape(tiled, [*x.dims[:axis], count, size, *x.dims[axis + 1 :]])
    else:
        windows = g.Gather(x, _grid(g, [count, size], [step, 1], 0), axis=axis)
    return g.movedim(windows, axis + 1, -1)


@lowers(aten.as_strided.default)
def as_strided(g: Builder, flat: Value, size: Sequence[Size], stride: Sequence[Size], offset: Size) -> Value:
    return g.Gather(flat, _grid(g, size, stride, offset))


def _grid(g: Builder, sizes: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    """The position in storage of each element of a strided view."""
    terms = [] if offset == 0 and sizes else [g.value(offset)]
    for axis, (size, stride) in enumerate(zip(sizes, strides)):
        steps = g.arange(0, size) if stride == 1 else g.arange(0, size) * stride
        terms.append(g.unsqueeze(steps, *range(1, len(sizes) - axis)))
    return sum(terms[1:], terms[0])


@lowers(aten.diagonal.default)
def diagonal(g: Builder, x: Value, offset: int, dim1: int, dim2: int) -> Value:
    """Once the matrix is flat, its diagonal is a slice with a step."""
    pair = [axis_of(x, dim1), axis_of(x, dim2)]
    x = g.permute(x, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    rows, columns = x.dims[-2:]
    flat = g.reshape(x, [*x.dims[:-2], rows * columns])
    start = offset if offset >= 0 else -offset * columns
    return g.slice(flat, -1, start, start + g.result.dims[-1] * (columns + 1), columns + 1)


@lowers(aten.tril)
def tril(g: Builder, x: Value, diagonal: Size) -> Value:
    return g.Trilu(x, None if diagonal == 0 else diagonal, upper=0)


@lowers(aten.triu)
def triu(g: Builder, x: Value, diagonal: Size) -> Value:
    return g.Trilu(x, None if diagonal == 0 else diagonal)


@lowers(aten.pixel_shuffle)
def pixel_shuffle(g: Builder, x: Value, factor: int) -> Value:
    return g.DepthToSpace(x, blocksize=factor, mode="CRD", outputs=g.result)
