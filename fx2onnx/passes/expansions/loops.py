"""A Loop as a Scan, for a runtime that cannot loop without knowing how often."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, outputs_of
from fx2onnx.builder.emptiness import may_be_zero
from fx2onnx.core.onnx_graph import attribute, nodes_inside
from fx2onnx.core.symbolic import Symbolic, is_static, maximum
from fx2onnx.passes.expansions.table import expands, limit
from fx2onnx.passes.rewriter.matching import first_input, integers, known_from_inputs, operand, produced_by
from fx2onnx.passes.simplify.control_flow import FIRST_CARRY_IN

_RECURRENT = frozenset(("GRU", "LSTM", "Loop", "RNN", "Scan"))

limit("Loop", feature="without_a_count", when=lambda node: operand(node, 0) is None)


@expands("Loop")
def scan_over_positions(g: Builder, node: ir.Node) -> list[Value] | None:
    """A Scan over the loop's indices, if it has a count. After it has stopped, an If skips the body."""
    count, starts_running = operand(node, 0), operand(node, 1)
    starts, body = inputs_of(node)[FIRST_CARRY_IN:], attribute(node, "body")
    if count is None or any(start.typed.container for start in starts):
        return None
    trips = next(iter(integers(count) or count.content or ()), None)
    types = [value.typed for value in inputs_of(body)[FIRST_CARRY_IN:]]
    items = [value.typed for value in outputs_of(body)[1 + len(starts) :]]
    stops_early = trips is None or not _runs_to_the_end(node)
    is_guarded = trips is None or stops_early or may_be_zero(g, trips) or _keeps_state(g, node)

    def iterate(index: Value, carried: Sequence[Value]) -> list[Value]:
        running, *results = _inline(g, body, [index, g.constant(True), *carried])
        return [g.reshape(running, []), index + 1, *results] if is_guarded else results

    def step(*inputs: Value) -> Sequence[Value]:
        *carried, index = inputs
        if not is_guarded:
            results = iterate(index, carried)
            return [*map(partial(_reading_both, g, index), carried, results), *results[len(carried) :]]
        return g.cond(
            carried[0] & (index < g.reshape(count, [])),
            lambda: iterate(index, carried[2:]),
            lambda: [*carried, *(g.full(item.dims, 0, item.dtype) for item in items)],
        )

    if is_guarded and not known_from_inputs(g, (size for item in items for size in item.dims)):
        return None
    guards = [g.reshape(starts_running or g.constant(True), []), g.constant(0)] if is_guarded else []
    # Neither runtime scans an empty axis.
    indices = (
        g.arange(0, maximum(trips, 1)) if trips is not None else g.Range(0, g.Max(g.reshape(count, []), 1), 1)
    )
    carries = [*(guard.typed for guard in guards), *types]
    graph = g.subgraph([*carries, Type(DType.INT64, ())], step)
    stacks = [Type(item.dtype, (*indices.dims, *item.dims)) for item in items]
    results = g.Scan(*guards, *starts, indices, body=graph, num_scan_inputs=1, outputs=carries + stacks)
    finals, stacked = results[len(guards) : len(carries)], results[len(carries) :]
    if not is_guarded and not is_static(trips):  # only an empty input makes the count 0
        finals = [g.Where(g.reshape(count, []) > 0, final, start) for final, start in zip(finals, starts)]
    length = results[1] if trips is None or stops_early else maximum(trips, 0)
    return [
        *finals,
        *(g.slice(x, 0, 0, length) if stops_early else g.narrow(x, 0, 0, length) for x in stacked),
    ]


def _reading_both(g: Builder, index: Value, carry: Value, following: Value) -> Value:
    """The next state, computed from the index and the last state. tract breaks a Scan that ignores either."""
    is_read = all(any(user.op_type != "Shape" for user in x.consumers()) for x in (index, carry))
    return following if is_read else g.Where(index < 0, carry, following)


def _runs_to_the_end(loop: ir.Node) -> bool:
    body, start = attribute(loop, "body"), operand(loop, 1)
    copy = produced_by(body.outputs[0], "Identity")
    running = outputs_of(body)[0] if copy is None else first_input(copy)
    return (start is None or integers(start) == [True]) and (
        running is body.inputs[1] or integers(running) == [True]
    )


def _keeps_state(g: Builder, loop: ir.Node) -> bool:
    """Whether tract would carry a hidden state or a size into the next iteration. In an If, it does not."""
    inside = nodes_inside(loop)
    sizes = {
        size for node in inside for x in outputs_of(node) for size in x.dims if isinstance(size, Symbolic)
    }
    return any(node.op_type in _RECURRENT for node in inside) or not known_from_inputs(g, sizes)


def _inline(g: Builder, body: ir.Graph, inputs: Sequence[Value]) -> list[Value]:
    """Moves the body's nodes to the end of the open graph, and returns its results for these inputs."""
    given = dict(zip(inputs_of(body), inputs))
    for old, new in given.items():
        for reader, index in old.uses():
            reader.replace_input_with(index, new)
    results, nodes = [given.get(x, x) for x in outputs_of(body)], list(body)
    body.outputs.clear()
    body.remove(nodes)
    g.graph.extend(nodes)
    g.emitted += [each for node in nodes for each in (node, *nodes_inside(node))]
    return results
