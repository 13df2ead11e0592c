"""Operators that write elements by their positions."""

from collections.abc import Sequence

import torch

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.builder.builder import END
from fx2onnx.core.symbolic import Number, Size, certainly, is_static, product
from fx2onnx.lowering.indexing import Subscript, as_index, as_vector, block_moved, inverse
from fx2onnx.lowering.registry import lowers
from fx2onnx.lowering.shapes import axis_of, wrapped

aten = torch.ops.aten

_REDUCTIONS = {"add": "add", "sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}
# ONNX Runtime lists these dtypes for ScatterElements, but cannot reduce them.
_REDUCED_AS = {DType.FLOAT16: DType.FLOAT, DType.BFLOAT16: DType.FLOAT, DType.BOOL: DType.INT32}


@lowers(aten.slice_scatter)
def slice_scatter(
    g: Builder, x: Value, src: Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> Value:
    axis, src = axis_of(x, dim), g.cast(src, x.dtype)
    start, end = 0 if start is None else start, END if end is None else end
    size, length = x.dims[axis], src.dims[axis]
    if length == size:
        return src
    if length == 0:
        return x
    if step != 1:
        return _put_along(g, x, axis, g.slice(g.arange(0, size), 0, start, end, step), src)
    parts = [src] if start == 0 else [g.slice(x, axis, 0, start), src]
    if not certainly(end >= END) and not certainly(end >= size):
        # A slice that ends before it starts is empty, and then the rest begins at its start.
        is_ordered = start == 0 or certainly(length > 0) or certainly((start >= 0) & (end >= start))
        parts.append(g.slice(x, axis, end if is_ordered else parts[0].dims[axis] + length))
    return g.concat(parts, axis)


@lowers(aten.select_scatter)
def select_scatter(g: Builder, x: Value, src: Value, dim: int, index: Size) -> Value:
    axis = axis_of(x, dim)
    src = g.unsqueeze(g.cast(src, x.dtype), axis)
    if not is_static(index, x.dims[axis]):  # scattering also checks that the index is in range
        return _put_along(g, x, axis, g.value([index]), src)
    start = wrapped(index, x.dims[axis])
    return slice_scatter(g, x, src, axis, start, start + 1, 1)


def _put_along(g: Builder, x: Value, axis: int, positions: Value, src: Value) -> Value:
    """Replaces the slices at these positions along one axis."""
    if axis == 0:
        return g.ScatterND(x, g.unsqueeze(g.cast(positions, DType.INT64), 1), src, outputs=x.typed)
    return g.ScatterElements(x, _spread(g, positions, axis, src), src, axis=axis, outputs=x.typed)


def _spread(g: Builder, positions: Value, axis: int, src: Value) -> Value:
    """One position for each element, given one for each slice along the axis."""
    return g.expand(g.unsqueeze(positions, *range(1, src.rank - axis)), src.dims)


@lowers(aten.index_put)
def index_put(
    g: Builder, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    subscript, values = Subscript.of(indices), g.cast(values, x.dtype)
    count, rank, place = len(subscript.axes), subscript.rank, subscript.place
    order = subscript.order(x.rank)
    rest = [x.dims[axis] for axis in order[count:]]
    values = g.squeeze(values, *range(values.rank - rank - len(rest)))

    if count == rank == 1:
        positions = as_index(g, subscript.indices[0])
        values = g.expand(values, [*rest[:place], *positions.dims, *rest[place:]])
        if accumulate:
            return _reduce_into(g, x, place, _spread(g, positions, place, values), values, "add")
        return _put_along(g, x, place, positions, values)

    coordinates, x = subscript.coordinates(g), g.permute(x, order)
    points = coordinates.dims[:-1]
    values = g.expand(values, [*rest[:place], *points, *rest[place:]])
    values = g.permute(values, inverse(block_moved(values.rank, rank, place)))
    if not accumulate:
        return g.permute(g.ScatterND(x, coordinates, values, outputs=x.typed), inverse(order))

    # ONNX Runtime's ScatterND adds on several threads, and loses updates to a repeated position.
    cells = product(x.dims[:count])
    numbering = g.reshape(g.arange(0, cells), x.dims[:count])
    positions = g.reshape(g.GatherND(numbering, coordinates), [product(points)])
    rows = g.reshape(values, [product(points), *rest])
    sums = _reduce_into(g, g.reshape(x, [cells, *rest]), 0, _spread(g, positions, 0, rows), rows, "add")
    return g.permute(g.reshape(sums, x.dims), inverse(order))


@lowers(aten.scatter)
def scatter(
    g: Builder, x: Value, dim: int, index: Value, src: Value | Number, *, reduce: str | None = None
) -> Value:
    return scatter_reduce(g, x, dim, index, src, reduce)


@lowers(aten.scatter_add)
def scatter_add(g: Builder, x: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter_reduce(g, x, dim, index, src, "sum")


@lowers(aten.scatter_reduce)
def scatter_reduce(
    g: Builder,
    x: Value,
    dim: int,
    index: Value,
    src: Value | Number,
    reduce: str | None,
    *,
    include_self: bool = True,
) -> Value:
    if 0 in index.dims:  # then the ranks need not match
        return x
    axis, target, index = axis_of(x, dim), as_vector(g, x), as_vector(g, index)
    if isinstance(src, Value):
        src = as_vector(g, src)
        for each, size in enumerate(index.dims):
            src = g.narrow(src, each, 0, size)
    else:
        src = g.full(index.dims, src, x.dtype)
    if reduce is None:
        return g.reshape(g.ScatterElements(target, index, src, axis=axis), x.dims)
    reduction = _REDUCTIONS[reduce]
    if not include_self:
        neutral = {"add": 0, "mul": 1}.get(reduction)
        first = src if neutral is None else g.full(index.dims, neutral, x.dtype)
        target = g.ScatterElements(target, index, first, axis=axis)
    return g.reshape(_reduce_into(g, target, axis, index, src, reduction), x.dims)


def _reduce_into(g: Builder, x: Value, axis: int, index: Value, src: Value, reduction: str) -> Value:
    x, src = (g.cast(value, _REDUCED_AS.get(value.dtype, value.dtype)) for value in (x, src))
    result = g.ScatterElements(x, index, src, axis=axis, reduction=reduction, outputs=x.typed)
    if reduction not in ("max", "min") or not x.dtype.is_floating_point():
        return result
    # The runtime's comparisons drop NaN. Sums keep it.
    own, incoming = (g.Where(g.IsNaN(value), value, 0) for value in (x, src))
    nans = g.ScatterElements(own, index, incoming, axis=axis, reduction="add", outputs=x.typed)
    return g.Where(g.IsNaN(nans), nans, result)
