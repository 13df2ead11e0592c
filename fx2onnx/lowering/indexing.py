"""Operators that read elements by their positions. Masks have become positions before they get here."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.builder.shape_inference import broadcast_dims
from fx2onnx.core.symbolic import Size
from fx2onnx.lowering.registry import lowers
from fx2onnx.lowering.shapes import axis_of

aten = torch.ops.aten


def as_vector(g: Builder, x: Value) -> Value:
    """The tensor with at least one axis. PyTorch indexes a 0-d tensor as if it had one."""
    return x if x.rank else g.unsqueeze(x, 0)


def as_index(g: Builder, index: Value) -> Value:
    """The index in a dtype that ONNX indexes with."""
    return index if index.dtype == DType.INT32 else g.cast(index, DType.INT64)


@dataclass(frozen=True)
class Subscript:
    """The integer tensors in `x[..., i, ..., j]`, and the axes that they index."""

    axes: tuple[int, ...]
    indices: tuple[Value, ...]

    @classmethod
    def of(cls, indices: Sequence[Value | None]) -> "Subscript":
        """The subscript for a list of indices, in which None takes a whole axis."""
        return cls(*zip(*((axis, index) for axis, index in enumerate(indices) if index is not None)))

    @property
    def rank(self) -> int:
        """The rank of the indices, once broadcast."""
        return max(index.rank for index in self.indices)

    @property
    def place(self) -> int:
        """Where the indices' axes stand in the result: in place if they are adjacent, else in front."""
        return self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    def order(self, rank: int) -> list[int]:
        """The permutation that brings the indexed axes to the front."""
        return [*self.axes, *(axis for axis in range(rank) if axis not in self.axes)]

    def coordinates(self, g: Builder) -> Value:
        """The indices, broadcast and stacked along a last axis."""
        indices = [g.cast(index, DType.INT64) for index in self.indices]
        dims = _broadcast(g, indices)
        # The axis is added first, where it merges with any that the model has just added.
        return g.concat([g.expand(g.unsqueeze(index, -1), [*dims, 1]) for index in indices], -1)


def _broadcast(g: Builder, values: Sequence[Value]) -> Sequence[Size]:
    dims = broadcast_dims(*(value.dims for value in values))
    # Where the sizes' names do not tell which is 1, only broadcasting at run time does.
    return sum(values[1:], values[0]).dims if None in dims else g.known_dims(dims)


def inverse(order: Sequence[int]) -> list[int]:
    """The inverse of a permutation."""
    return [order.index(axis) for axis in range(len(order))]


def block_moved(rank: int, length: int, place: int) -> list[int]:
    """The permutation that moves the first `length` axes to `place`."""
    return [*range(length, length + place), *range(length), *range(length + place, rank)]


@lowers(aten.index.Tensor)
def index(g: Builder, x: Value, indices: Sequence[Value | None]) -> Value:
    subscript = Subscript.of(indices)
    if len(subscript.axes) == 1:
        return g.Gather(x, as_index(g, subscript.indices[0]), axis=subscript.axes[0])
    x, coordinates = g.permute(x, subscript.order(x.rank)), subscript.coordinates(g)
    dims = (*coordinates.dims[:-1], *x.dims[len(subscript.axes) :])
    taken = g.GatherND(x, coordinates, outputs=Type(x.dtype, dims))
    return g.permute(taken, block_moved(taken.rank, subscript.rank, subscript.place))


@lowers(aten.index_select.default)
def index_select(g: Builder, x: Value, dim: int, index: Value) -> Value:
    if not x.rank:
        return x
    return g.Gather(x, as_vector(g, index), axis=axis_of(x, dim))


@lowers(aten.embedding)
def embedding(g: Builder, weight: Value, indices: Value, *for_gradients: object) -> Value:
    return g.Gather(weight, as_index(g, indices))


@lowers(aten.gather.default)
def gather(g: Builder, x: Value, dim: int, index: Value, *, sparse_grad: bool) -> Value:
    if 0 in index.dims:  # then the ranks need not match
        return g.full(index.dims, 0, x.dtype)
    taken = g.GatherElements(as_vector(g, x), as_vector(g, index), axis=axis_of(x, dim))
    return g.reshape(taken, index.dims)


@lowers(aten.nonzero, aten.argwhere)
def nonzero(g: Builder, x: Value) -> Value:
    mask, count = as_vector(g, g.cast(x, DType.BOOL)), g.result.dims[0]
    positions = g.transpose(g.NonZero(mask, outputs=Type(DType.INT64, (mask.rank, count))))
    return positions if x.rank else g.slice(positions, 1, 0, 0)
