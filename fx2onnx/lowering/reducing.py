"""ONNX's reductions, for the lowerings that build on them."""

from collections.abc import Sequence
from typing import TypeAlias

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.core.symbolic import Size, product

Axes: TypeAlias = int | Sequence[int] | None


def axes_of(x: Value, dim: Axes) -> list[int]:
    """The axes that a reduction's `dim` names, in order. As in PyTorch, None and [] name them all."""
    dims = [dim] if isinstance(dim, int) else dim
    return sorted(axis % x.rank for axis in dims) if dims and x.rank else list(range(x.rank))


def reduced_dims(x: Value, axes: Sequence[int], keepdims: bool) -> tuple[Size, ...]:
    """The sizes of the result of a reduction."""
    if keepdims:
        return tuple(1 if axis in axes else size for axis, size in enumerate(x.dims))
    return tuple(size for axis, size in enumerate(x.dims) if axis not in axes)


def reduce(g: Builder, op_type: str, x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """One Reduce operator, with the runtime's own treatment of NaN. None and [] stand for all axes."""
    if x.rank == 0:
        return reduce(g, op_type, g.unsqueeze(x, 0))
    axes = axes_of(x, axes)
    typed = Type(x.dtype, reduced_dims(x, axes, keepdims))
    return g.op(op_type, x, axes, keepdims=keepdims, outputs=typed)


def count_of(x: Value, axes: Axes) -> Size:
    """How many elements go into each result."""
    return product(x.dims[axis] for axis in axes_of(x, axes))


def any_of(g: Builder, mask: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Whether any element of the mask is true along these axes."""
    # Booleans reduce only from opset 20, and then not over an empty axis.
    return reduce(g, "ReduceMax", g.cast(mask, DType.INT32), axes, keepdims) > 0


def merged_last(g: Builder, x: Value, axes: Axes) -> Value:
    """The other axes in their order, then these as one."""
    axes = axes_of(x, axes)
    others = [axis for axis in range(x.rank) if axis not in axes]
    return g.reshape(g.permute(x, others + axes), [*reduced_dims(x, axes, False), count_of(x, axes)])
