"""If and Scan as tract takes them: each result has the same sizes on every path.

tract runs a subgraph as a model of its own, which knows only the symbols in the sizes of what it reads.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, outputs_of
from fx2onnx.core.onnx_graph import attribute, attributes_of, nodes_inside
from fx2onnx.core.symbolic import Size, Symbolic, maximum
from fx2onnx.passes.expansions.table import is_live
from fx2onnx.passes.rewriter.driver import can_be_output
from fx2onnx.passes.rewriter.matching import first_input
from fx2onnx.passes.tract.scope import Scope, refusal
from fx2onnx.passes.tract.shapes import padded

Walk: TypeAlias = Callable[[Scope, ir.Graph], None]


def branch(scope: Scope, node: ir.Node, walk: Walk) -> tuple[list[Value], list[Scope]]:
    """The If with exact sizes, and the scopes of its branches.

    Where data decides between two sizes, both branches pad to the larger, and the result is cut again.
    """
    g, graphs = scope.g, [attribute(node, "then_branch"), attribute(node, "else_branch")]
    condition = g.reshape(first_input(node), [])
    scopes = [_inner_scope(scope, node) for _ in graphs]
    for inner, graph in zip(scopes, graphs):
        inner.condition = condition
        with at_end_of(scope, graph):
            walk(inner, graph)
    pairs = list(zip(*map(outputs_of, graphs)))
    wanted = [result.dims for result in outputs_of(node)]
    common = [
        [_common_size(scope, node, *sizes) for sizes in zip(dims, a.dims, b.dims)]
        for dims, (a, b) in zip(wanted, pairs)
    ]
    for inner, graph in zip(scopes, graphs):
        with at_end_of(scope, graph):
            results = [_grown(inner, *each) for each in zip(outputs_of(graph), common, wanted)]
            # tract takes the If for constant if the first branch's result is, or is filled with one number.
            set_outputs(
                scope, graph, [g.Where(condition, x, x) for x in results] if graph is graphs[0] else results
            )
    types = [Type(result.dtype, tuple(dims)) for result, dims in zip(outputs_of(node), common)]
    results = _only_if_in_its_graph(g, node, condition, types)
    node.attributes.clear()
    for index, (a, b) in enumerate(pairs):
        for axis, size in enumerate(wanted[index]):
            if size != common[index][axis]:
                scope.learn(size, lambda: g.Where(condition, *(scope.measure(x.dims[axis]) for x in (a, b))))  # noqa: B023
                results[index] = scope.cut(results[index], axis, 0, scope.form(size).term, size)
    return results, scopes


def _only_if_in_its_graph(g: Builder, node: ir.Node, condition: Value, types: list[Type]) -> list[Value]:
    """The If, in a Scan of one step if it has a sibling: tract gives all one name, which must be unique."""

    def choose(condition: Value) -> list[Value]:
        return list(g.If(condition, outputs=types, **attributes_of(node)))

    if not any(other.op_type == "If" and other is not node and is_live(other) for other in g.graph):
        return choose(condition)
    body = g.subgraph([Type(DType.BOOL, ())], choose)
    stacks = [Type(typed.dtype, (1, *typed.dims)) for typed in types]
    results = g.Scan(g.unsqueeze(condition, 0), body=body, num_scan_inputs=1, outputs=stacks)
    return [g.Squeeze(result, [0], outputs=typed) for result, typed in zip(results, types)]


def _common_size(scope: Scope, node: ir.Node, size: Size, a: Size, b: Size) -> Size:
    if scope.knows(size) and not scope.is_from_data(size):
        return size
    if not scope.knows(a, b) or scope.is_from_data(a) or scope.is_from_data(b):
        remedy = "Select the elements after the branch"
        raise refusal(node, "a branch whose result has a size that depends on data", remedy)
    if scope.form(a) == scope.form(b) and not scope.knows(size):
        scope.forms.define(size, scope.form(a))
        return size
    if not scope.knows(larger := maximum(a, b)):
        raise refusal(node, "a branch whose results differ in size like these", "Give both the same size")
    return larger


def _grown(scope: Scope, x: Value, dims: Sequence[Size], wanted: Sequence[Size]) -> Value:
    x = scope.conform(x, [size if size == goal else own for size, goal, own in zip(dims, wanted, x.dims)])
    for axis, size in enumerate(dims):
        if size not in (wanted[axis], x.dims[axis]):
            x = padded(scope, x, axis, size, scope.arange(size), None)
    return x


def scan(scope: Scope, node: ir.Node, walk: Walk) -> tuple[list[Value], list[Scope]]:
    """The Scan with exact sizes, and the scope of its body."""
    g, body = scope.g, attribute(node, "body")
    count = len(node.inputs) - attribute(node, "num_scan_inputs")
    types = [value.typed for value in (*inputs_of(body)[:count], *outputs_of(body)[count:])]
    if not all(scope.knows(size) and not scope.is_from_data(size) for typed in types for size in typed.dims):
        remedy = "Write the results into a tensor that is allocated before the loop"
        raise refusal(
            node, "a loop in which a tensor changes size, or has a size that depends on data", remedy
        )
    starts = [scope.conform(start, typed.dims) for start, typed in zip(inputs_of(node)[:count], types)]
    starts = distinct(g, starts, [x for inner in nodes_inside(node) for x in inner.inputs])
    inner = _inner_scope(scope, node)
    with at_end_of(scope, body):
        walk(inner, body)
        set_outputs(scope, body, [inner.conform(x, typed.dims) for x, typed in zip(outputs_of(body), types)])
    steps = inputs_of(node)[count].dims[0]
    stacks = [Type(typed.dtype, (steps, *typed.dims)) for typed in types[count:]]
    results = g.Scan(*starts, *inputs_of(node)[count:], outputs=types[:count] + stacks, **attributes_of(node))
    node.attributes.clear()
    return list(results), [inner]


def distinct(g: Builder, states: Sequence[Value], others: Iterable[ir.Value | None] = ()) -> list[Value]:
    """Initial states, with a copy of any that the loop takes twice: tract would transpose only one use."""
    taken, copies = set(others), []
    for x in states:
        while x is not None and x in taken:
            x = g.op("And" if x.dtype == DType.BOOL else "Max", x, x, outputs=x.typed)
        taken.add(x)
        copies.append(x)
    return copies


def _inner_scope(scope: Scope, node: ir.Node) -> Scope:
    """A scope that reads the inputs' symbols from an empty tensor which has those that it needs."""
    g, inside = scope.g, nodes_inside(node)
    values = [x for inner in inside for x in (*inputs_of(inner), *outputs_of(inner)) if x is not None]
    if any(scope.is_from_data(size) for x in values for size in x.dims):
        what = "a branch or loop that reads a tensor whose size depends on data"
        raise refusal(node, what, "Choose with torch.where or a mask")
    needed = scope.forms.symbols_in(size for x in values for size in (*x.dims, *(x.content or ())))
    if not (symbols := [symbol for symbol in scope.axes if symbol in needed]):
        return scope.child({})
    ruler = scope.filled(g.constant(0, DType.INT32), [*map(Symbolic, symbols), 0])
    inner = scope.child({symbol: (ruler, axis) for axis, symbol in enumerate(symbols)})
    inner.anchors.append(ruler)
    return inner


@contextmanager
def at_end_of(scope: Scope, graph: ir.Graph) -> Iterator[None]:
    """Points the builder at the end of a graph, and then back."""
    g = scope.g
    outer = g.graph, g.insert_before, g.origin, g.emitted
    g.graph, g.insert_before, g.emitted = graph, None, []
    try:
        with g.sizes.scope():
            yield
    finally:
        g.graph, g.insert_before, g.origin, g.emitted = outer


def set_outputs(scope: Scope, graph: ir.Graph, values: Sequence[Value]) -> None:
    """Replaces a graph's outputs. The builder must be at its end."""
    for index, value in enumerate(values):
        if value is not graph.outputs[index]:
            is_free = can_be_output(value, graph)
            graph.outputs[index] = value if is_free else scope.g.Identity(value, outputs=value.typed)
