"""Workarounds for a runtime that mishandles empty ranges, loops and constants, a partial index or memory."""

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, outputs_of
from fx2onnx.core.onnx_graph import attribute, nodes_inside
from fx2onnx.core.symbolic import certainly, is_static
from fx2onnx.passes.expansions.table import works_around
from fx2onnx.passes.rewriter.driver import emit_like
from fx2onnx.passes.rewriter.matching import first_input
from fx2onnx.passes.simplify.control_flow import FIRST_CARRY_IN, FIRST_CARRY_OUT


def _may_run_backwards(node: ir.Node) -> bool:
    start, limit, step = (x.content for x in inputs_of(node))
    return not (start and limit and step and certainly((limit[0] - start[0]) * step[0] >= 0))


@works_around("Range", feature="backwards", when=_may_run_backwards)
def stop_at_the_start(g: Builder, node: ir.Node) -> Value:
    """Moves a limit that lies behind the start to the start, so that the range is empty."""
    start, limit, step = inputs_of(node)
    if step.literal is None:
        return emit_like(g, node, start, g.Where(step > 0, g.Max(limit, start), g.Min(limit, start)), step)
    return emit_like(g, node, start, g.op("Max" if step.literal > 0 else "Min", limit, start), step)


def _may_not_run(node: ir.Node) -> bool:
    count, condition = inputs_of(node)[:FIRST_CARRY_IN]
    has_trips = count is None or (count.content and certainly(count.content[0] > 0))
    return not has_trips or (condition is not None and condition.literal is None and _has_scans(node))


def _has_scans(node: ir.Node) -> bool:
    return len(node.outputs) > len(node.inputs) - FIRST_CARRY_IN


@works_around("Loop", feature="no_iterations", when=_may_not_run)
def count_iterations(g: Builder, node: ir.Node) -> list[Value]:
    """Clamps the count, which is endless if negative, and cuts off rows left over from an earlier run."""
    (count, condition, *starts), body = inputs_of(node), attribute(node, "body")
    types, carried = [value.typed for value in outputs_of(node)], len(starts)
    if has_scans := _has_scans(node):
        outer, counter = (g.graph, g.insert_before), Type(DType.INT64, ())
        g.graph, g.insert_before = body, None
        body.inputs.append(done := g.new_value(counter))
        body.outputs.insert(FIRST_CARRY_OUT + carried, done + 1)
        g.graph, g.insert_before = outer
        starts.append(g.constant(0, DType.INT64))
        types.insert(carried, counter)
    results = list(g.Loop(count and g.Max(count, 0), condition, *starts, body=body, outputs=types))
    node.attributes.clear()
    if has_scans:
        done = results.pop(carried)
        for index, rows in list(enumerate(results))[carried:]:
            results[index] = g.Slice(rows, [0], [done], [0], outputs=rows.typed)
            rows.retype(Type(rows.dtype, (g.new_size(), *rows.dims[1:])))
    return results


def _has_varying_results(node: ir.Node) -> bool:
    return not all(x.typed.container or is_static(*x.dims) for x in outputs_of(node))


@works_around("If", feature="varying_results", when=_has_varying_results)
def copy_the_results(g: Builder, node: ir.Node) -> list[Value]:
    """Expands each result to its own shape. OpenVINO allocates nothing further until it has run that."""
    results = emit_like(g, node, first_input(node), outputs=[value.typed for value in outputs_of(node)])
    g.emitted += nodes_inside(node)
    node.attributes.clear()
    return [x if is_static(*x.dims) else g.Expand(x, g.Shape(x), outputs=x.typed) for x in results]


def _shorter_axes(node: ir.Node) -> list[int]:
    x, index = inputs_of(node)
    others = (axis for axis in range(x.rank) if axis != attribute(node, "axis", 0) % x.rank)
    return [axis for axis in others if x.dims[axis] != index.dims[axis]]


@works_around("GatherElements", feature="partial", when=_shorter_axes)
def cut_to_the_index(g: Builder, node: ir.Node) -> Value:
    """Cuts the input to the index's sizes on the axes that are not indexed."""
    x, index = first_input(node), inputs_of(node)[1]
    for axis in _shorter_axes(node):
        x = g.Gather(x, g.arange(0, index.dims[axis]), axis=axis)  # OpenVINO would drop a Slice
    return emit_like(g, node, x, index)


def _has_varying_index(node: ir.Node) -> bool:
    return not is_static(*inputs_of(node)[1].dims)


@works_around("GatherND", feature="varying_index", when=_has_varying_index)
def restate_index_depth(g: Builder, node: ir.Node) -> Value:
    """Reshapes the index to its own sizes, since the result has no rank unless the last is plain to see."""
    x, index = inputs_of(node)
    same = g.Reshape(index, [*[0] * (index.rank - 1), index.dims[-1]], outputs=index.typed)
    return emit_like(g, node, x, same)


def _is_empty_constant(x: Value | None) -> bool:
    return x is not None and x.const_value is not None and 0 in x.dims


@works_around(
    "Identity", "Loop", feature="empty_constant", when=lambda n: any(map(_is_empty_constant, inputs_of(n)))
)
def expand_to_nothing(g: Builder, node: ir.Node) -> list[Value]:
    """Computes each empty operand, for a runtime that takes an empty constant for a scalar."""
    operands = [
        g.expand(g.constant(0, x.dtype), x.dims) if _is_empty_constant(x) else x for x in inputs_of(node)
    ]
    results = emit_like(g, node, *operands, outputs=[value.typed for value in outputs_of(node)])
    node.attributes.clear()
    return results
