"""Conditions on a tensor's strides, as formulas that hold at every size."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import sympy
import torch
from sympy.logic.boolalg import Boolean

from fx2onnx.capture.shapes.integers import is_multiple
from fx2onnx.core.symbolic import Size, equal, expr_of, product
from fx2onnx.core.types import TensorType, contiguous_strides

# A tensor's axes, from the outermost in memory to the innermost.
DimOrder: TypeAlias = tuple[int, ...]

_RANK_OF_FORMAT = {torch.channels_last: 4, torch.channels_last_3d: 5}


def order_of_format(memory_format: torch.memory_format | None, rank: int) -> DimOrder | None:
    """The order of the axes in a memory format, or None if the format is for another rank."""
    if memory_format not in _RANK_OF_FORMAT:
        return tuple(range(rank))
    return (0, *range(2, rank), 1) if rank == _RANK_OF_FORMAT[memory_format] else None


def dense_type(dtype: torch.dtype, shape: Sequence[Size], order: DimOrder) -> TensorType:
    """The type of a tensor that has no gaps, and its axes in this order."""
    strides = dict(zip(order, contiguous_strides([shape[axis] for axis in order])))
    return TensorType(dtype, tuple(shape), tuple(strides[axis] for axis in range(len(shape))))


def permuted(typed: TensorType, order: DimOrder) -> TensorType:
    """The type of `tensor.permute(order)`."""
    return TensorType(typed.dtype, *(tuple(part[a] for a in order) for part in (typed.shape, typed.strides)))


def dense_order(typed: TensorType) -> DimOrder | None:
    """The order of the axes, or None unless the tensor has neither gaps nor overlaps at any size."""
    if typed.is_contiguous:
        return tuple(range(len(typed.shape)))
    waiting = [axis for axis, size in enumerate(typed.shape) if size != 1]
    order: list[int] = []
    while waiting:
        step = product(typed.shape[axis] for axis in order)
        if (axis := next((axis for axis in waiting if typed.strides[axis] == step), None)) is None:
            return None
        waiting.remove(axis)
        order.insert(0, axis)
    return (*(axis for axis, size in enumerate(typed.shape) if size == 1), *order)


def pointwise_order(operands: Sequence[TensorType]) -> DimOrder | None:
    """The order of the axes in a pointwise operator's result, or None where that is not plain.

    In ATen's `TensorIterator`, the first operand that tells two axes apart decides their order.
    """
    rank = max(len(typed.shape) for typed in operands)
    orders = []
    for typed in operands:
        if (own := _strided_order(typed)) is None:
            return None
        if len(own) > 1:
            orders.append([axis + rank - len(typed.shape) for axis in own])
    if all(order == sorted(order) for order in orders):
        return tuple(range(rank))
    units = [axis for axis in range(rank) if axis not in orders[0]]
    is_unit = (x.shape[axis - rank] == 1 for axis in units for x in operands if rank - axis <= len(x.shape))
    return (*units, *orders[0]) if all(is_unit) else None


@functools.lru_cache(maxsize=1024)
def _strided_order(typed: TensorType) -> DimOrder | None:
    """The axes that are neither of size 1 nor expanded, outermost first. None if their order is unclear."""
    axes = [axis for axis, size in enumerate(typed.shape) if size != 1 and typed.strides[axis] != 0]
    if typed.is_contiguous:
        return tuple(axes)
    strides = {axis: expr_of(typed.strides[axis]) for axis in axes}
    order = sorted(
        axes, key=lambda axis: sum(not is_multiple(strides[axis], other) for other in strides.values())
    )
    pairs = itertools.pairwise(map(strides.get, order))
    return tuple(order) if all(a != b and is_multiple(a, b) for a, b in pairs) else None


@functools.lru_cache(maxsize=1024)
def contiguous_when(typed: TensorType) -> Boolean:
    """The condition under which `is_contiguous()` is true of a tensor that is not empty."""
    axes = zip(typed.shape, typed.strides, contiguous_strides(typed.shape))
    return sympy.And(*(_equal(size, 1) | _equal(stride, dense) for size, stride, dense in axes))


@functools.lru_cache(maxsize=1024)
def is_always_viewable(typed: TensorType, shape: tuple[Size, ...], is_layout_known: bool) -> bool:
    """Whether reshaping certainly gives a view. Sizes are compared structurally, which is quick."""
    cuts = set(_inner_sizes(shape))
    axes = [axis for axis, size in enumerate(typed.shape) if size != 1]
    return all(
        (is_layout_known and typed.strides[outer] == typed.shape[inner] * typed.strides[inner])
        or product(typed.shape[inner:]) in cuts
        for outer, inner in itertools.pairwise(axes)
    )


@functools.lru_cache(maxsize=1024)
def viewable_when(typed: TensorType, shape: tuple[Size, ...]) -> Boolean:
    """The condition under which reshaping a tensor that is not empty gives a view.

    As in ATen's `computeStride`: axes of size 1 aside, two neighbouring axes must be evenly spaced, or the
    new shape must have a boundary between them.
    """
    sizes, strides, clauses = typed.shape, typed.strides, []
    for outer, inner in itertools.combinations(range(len(sizes)), 2):
        are_neighbours = sympy.And(
            ~_equal(sizes[outer], 1),
            ~_equal(sizes[inner], 1),
            *(_equal(size, 1) for size in sizes[outer + 1 : inner]),
        )
        if are_neighbours is not sympy.false:
            cuts = (_equal(product(sizes[inner:]), cut) for cut in _inner_sizes(shape))
            is_even = _equal(strides[outer], sizes[inner] * strides[inner])
            clauses.append(sympy.Or(~are_neighbours, is_even, *cuts))
    return sympy.And(*clauses)


def same_sizes_when(a: Sequence[Size], b: Sequence[Size]) -> Boolean:
    """The condition under which two shapes are equal."""
    return sympy.And(*map(_equal, a, b)) if len(a) == len(b) else sympy.false


def _inner_sizes(shape: Sequence[Size]) -> Iterator[Size]:
    return (product(shape[axis:]) for axis in range(1, len(shape)))


def _equal(a: Size, b: Size) -> Boolean:
    return sympy.true if a == b else expr_of(equal(a, b))
