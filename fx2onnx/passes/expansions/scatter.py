"""The expansion of scattering with a reduction."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of
from fx2onnx.builder.scans import scan
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.passes.expansions.table import expands


def _reduces_by(*reductions: str) -> Callable[[ir.Node], bool]:
    return lambda node: attribute(node, "reduction") in reductions


@expands("ScatterElements", feature="reduction", since=16, when=_reduces_by("add", "mul"))
@expands("ScatterElements", feature="extremes", since=18, when=_reduces_by("max", "min"))
def reduce_sorted_runs(g: Builder, node: ir.Node) -> Value:
    """Sorts the updates by position, reduces each run of equal positions, and writes its last element.

    For n updates that takes n log n steps. A product with a one-hot matrix would take n for each position.
    """
    x, index, updates = inputs_of(node)
    axis, combine = attribute(node, "axis", 0) % x.rank, attribute(node, "reduction").title()
    size, count = x.dims[axis], index.dims[axis]
    positions = Type(DType.INT64, index.dims)

    def step(earlier_at: Value, earlier: Value, later_at: Value, later: Value) -> Sequence[Value]:
        return later_at, g.Where(g.Equal(earlier_at, later_at), g.op(combine, earlier, later), later)

    def with_one_more(values: Value, fill: int) -> Value:
        return g.Pad(values, [int(each == x.rank + axis) for each in range(2 * x.rank)], fill)

    index = g.cast(index, DType.INT64)
    index, order = g.TopK(
        g.Where(index < 0, index + size, index), [count], axis=axis, largest=0, outputs=[positions] * 2
    )
    _, running = scan(g, [index, g.GatherElements(updates, order, axis=axis)], axis, step)
    totals = g.op(combine, g.GatherElements(x, index, axis=axis), running)
    # All but the last of a run go to a spare position, which is cut off again.
    is_inside_run = g.Equal(index, g.narrow(with_one_more(index, -1), axis, 1, count))
    scattered = g.ScatterElements(with_one_more(x, 0), g.Where(is_inside_run, size, index), totals, axis=axis)
    return g.Slice(scattered, [0], [-1], [axis], outputs=x.typed)
