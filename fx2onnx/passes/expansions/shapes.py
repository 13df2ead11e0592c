"""Expansions of operators that measure, reshape, split and mask."""

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of, outputs_of
from fx2onnx.builder.emptiness import may_be_zero
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import certainly
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import first_input, operand, result_of


@expands("Shape", feature="start", since=15, when=lambda node: node.attributes)
def gather_from_shape(g: Builder, node: ir.Node) -> Value:
    """Picks the axes from the whole shape."""
    x = first_input(node)
    axes = range(x.rank)[attribute(node, "start") : attribute(node, "end")]
    return g.Shape(x) if len(axes) == x.rank else g.Gather(g.Shape(x), list(axes))


@expands("Reshape", feature="allowzero", since=14, when=lambda node: attribute(node, "allowzero"))
def reshape_without_zeros(g: Builder, node: ir.Node) -> Value:
    """A Reshape in which a size of 0 copies the input's size, where it used to mean empty."""
    (x, shape), typed = inputs_of(node), result_of(node).typed
    copies = [axis < x.rank and size == x.dims[axis] for axis, size in enumerate(typed.dims)]
    if all(is_copy or certainly(size > 0) for is_copy, size in zip(copies, typed.dims)):
        return g.Reshape(x, shape, outputs=typed)
    if sum(may_be_zero(g, size) for size in typed.dims) < 2:
        # -1 works out as 0 for one empty axis. For two, which takes an empty input, the run fails.
        return g.Reshape(x, g.Where(g.Equal(shape, 0), -1, shape), outputs=typed)
    # Broadcasting a 1 to 0 empties the axes that are to be empty, so that each 0 has a 0 to copy.
    column = g.Reshape(x, [-1, *[1] * (typed.rank - 1)])
    return g.Reshape(g.Expand(column, g.cast(g.cast(shape, DType.BOOL), DType.INT64)), shape, outputs=typed)


def _has_dynamic_sizes(node: ir.Node) -> bool:
    return (sizes := operand(node, 1)) is not None and sizes.literal is None


@expands("Split", feature="dynamic", since=13, when=_has_dynamic_sizes)
def split_by_slices(g: Builder, node: ir.Node) -> list[Value]:
    """A Slice for each part."""
    (x, sizes), axis = inputs_of(node), attribute(node, "axis", 0)
    ends = g.CumSum(sizes, 0)
    bounds = [[0], *(g.Gather(ends, [index]) for index in range(len(node.outputs)))]
    return [
        g.Slice(x, start, end, [axis], outputs=part.typed)
        for start, end, part in zip(bounds, bounds[1:], outputs_of(node))
    ]


@expands("Trilu", since=14)
def mask_by_positions(g: Builder, node: ir.Node) -> Value:
    """Keeps the elements whose column lies on the right side of their row's diagonal."""
    x, offset = first_input(node), operand(node, 1)
    columns, diagonal = g.arange(0, x.dims[-1]), g.unsqueeze(g.arange(0, x.dims[-2]), 1)
    if offset is not None:
        columns = columns - g.reshape(offset, [])
    is_kept = columns >= diagonal if attribute(node, "upper", 1) else columns <= diagonal
    return is_kept & x if x.dtype == DType.BOOL else g.Where(is_kept, x, 0)
