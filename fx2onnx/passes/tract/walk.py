"""Walks the graph in order, and follows which sizes tract has in their forms."""

import functools
from collections.abc import Iterable, Sequence
from contextlib import suppress

import onnx
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, outputs_of
from fx2onnx.builder.checks import after_checks, cost_of_checking
from fx2onnx.builder.metadata import CHECK
from fx2onnx.builder.shape_inference import Dims, infer, sizes_by_axis
from fx2onnx.core.onnx_graph import attribute, attributes_of, nodes_of, subgraphs_of
from fx2onnx.core.onnx_schemas import schema_of
from fx2onnx.core.symbolic import Size, Symbolic, is_static
from fx2onnx.passes.expansions import apply_expansions, unsupported_nodes
from fx2onnx.passes.rewriter.driver import emitting_before
from fx2onnx.passes.rewriter.matching import ELEMENTWISE, result_of
from fx2onnx.passes.simplify.dead_code import remove_dead_code
from fx2onnx.passes.tract import subgraphs
from fx2onnx.passes.tract.forms import Forms
from fx2onnx.passes.tract.scope import Scope, as_data
from fx2onnx.passes.tract.shapes import RULES

_BROADCASTING = frozenset((*ELEMENTWISE, "BitShift", "Mean", "PRelu", "Sum"))
_WINDOWED = frozenset(("AveragePool", "Conv", "ConvInteger", "ConvTranspose", "MaxPool", "QLinearConv"))
# Operators that never compare two sizes that may vary, so that a loose one does no harm.
_TOLERANT = _WINDOWED | {
    *(
        "BatchNormalization",
        "Clip",
        "DequantizeLinear",
        "Elu",
        "GlobalAveragePool",
        "HardSigmoid",
        "HardSwish",
    ),
    *("Identity", "InstanceNormalization", "LayerNormalization", "LeakyRelu", "Mish", "QuantizeLinear"),
    *("ReduceMax", "ReduceMean", "ReduceSum", "Shape", "Size", "Softmax", "Transpose"),
}
_SIZED_BY_DATA = frozenset(("NonMaxSuppression", "NonZero"))
_FIRST_STATE, _PAST_STATES = 5, 7  # among the inputs of a recurrent layer
_WITH_SUBGRAPHS = {"If": subgraphs.branch, "Scan": subgraphs.scan}


def respell_sizes_for_tract(g: Builder) -> None:
    """Spells each size so that tract can work it out, and prove it equal to itself."""
    if not g.target.proves_sizes:
        return
    apply_expansions(g)
    remove_dead_code(g.model)
    if any(unsupported_nodes(g)) or any(
        not n.domain and g.target.lacks(n.op_type) for n in nodes_of(g.model.graph)
    ):
        return  # opset legalization refuses them
    inputs = reversed(inputs_of(g.model.graph))
    axes = {
        size.expr: (x, axis) for x in inputs for axis, size in enumerate(x.dims) if isinstance(size, Symbolic)
    }
    scope = Scope(g, Forms(axes, g.sizes.definitions), axes)
    with subgraphs.at_end_of(scope, g.model.graph):
        _walk(scope, g.model.graph)
        _tie_anchors(scope, g.model.graph)
    scope.forget_loose_sizes()
    remove_dead_code(g.model)


def _walk(scope: Scope, graph: ir.Graph) -> None:
    g, nodes = scope.g, list(graph)
    # Nodes are removed only at the end, since the scope remembers values that may have no reader yet.
    for node, following in zip(nodes, [*nodes[1:], None]):
        with emitting_before(g, node):
            results = _visit(scope, node)
            in_tract = _sizes_in_tract(scope, node) if results is None else [x.dims for x in results]
            g.insert_before = following
            for old, new, found in zip(outputs_of(node), results or outputs_of(node), in_tract):
                uses, is_size = old.uses(), node.op_type in ("Shape", "Size")
                _switch(
                    scope, old, uses, as_data(g, old) if is_size else _settled(scope, old.dims, new, found)
                )
    g.insert_before = None


def _visit(scope: Scope, node: ir.Node) -> Sequence[Value] | None:
    """Prepares a node's inputs. Returns what replaces its outputs, if anything."""
    if CHECK.get(node):
        return [_check(scope, node)]
    if node.domain or not _tolerates_loose_sizes(scope, node):
        for index, x in enumerate(inputs_of(node)):
            if x is not None:
                node.replace_input_with(index, scope.exact(x))
    if not node.domain and node.op_type in _WITH_SUBGRAPHS:
        graphs = [
            attribute(node, name)
            for name in ("then_branch", "else_branch", "body")
            if name in node.attributes
        ]
        results, scopes = _WITH_SUBGRAPHS[node.op_type](scope, node, _walk)
        for inner, graph in zip(scopes, graphs):
            with subgraphs.at_end_of(scope, graph):
                _tie_anchors(inner, graph)
        return results
    if (
        not node.domain
        and node.op_type in RULES
        and (rebuilt := RULES[node.op_type](scope, node)) is not None
    ):
        return [rebuilt] if isinstance(rebuilt, Value) else rebuilt  # type: ignore[return-value]
    _conform_inputs(scope, node)
    return None


def _check(scope: Scope, node: ir.Node) -> Value:
    """A run-time check as a Range whose step may be 0, since tract loads no Reshape that could fail."""
    g = scope.g
    holds = g.Equal(g.Gather(inputs_of(node)[1], 0), 1)
    if scope.condition is not None:  # a check that always fails would otherwise do so as the file loads
        holds = g.Where(scope.condition, holds, holds)
    step = g.cast(holds, DType.INT64)
    CHECK.set(g.emitted[-1], "")  # it must stay a Cast: as plain data, a step of 0 aborts the process
    zeros = g.Range(0, 1, step, outputs=Type(DType.INT64, (g.new_size(),)))
    CHECK.set(zeros.producer(), CHECK.of(node))
    scope.anchors.append(zeros)
    return g.unsqueeze(g.ReduceSum(as_data(g, zeros), outputs=Type(DType.INT64, (1,))), 0)


def _tolerates_loose_sizes(scope: Scope, node: ir.Node) -> bool:
    if node.op_type not in _BROADCASTING:
        return node.op_type in _TOLERANT
    loose = set().union(*(scope.loose.get(x, ()) for x in inputs_of(node)))
    is_alike = all(loose & set(x.dims) <= scope.loose.get(x, set()) for x in inputs_of(node))
    return is_alike and loose <= set(result_of(node).dims)


def _conform_inputs(scope: Scope, node: ir.Node) -> None:
    """Gives one form to the sizes that the operator needs to be equal."""
    inputs = list(inputs_of(node))
    if node.op_type in _BROADCASTING:
        dims = _broadcast_sizes(scope, result_of(node).dims, [x.dims for x in inputs])
        inputs = [scope.broadcast(x, dims) for x in inputs]
    elif node.op_type == "Concat":
        axis = attribute(node, "axis") % inputs[0].rank
        common = [
            size if scope.knows(size) else own for size, own in zip(result_of(node).dims, inputs[0].dims)
        ]
        inputs = [scope.conform(x, [*common[:axis], x.dims[axis], *common[axis + 1 :]]) for x in inputs]
    elif node.op_type == "MatMul" and inputs[1].rank > 1:
        a, b = inputs
        inner = min(a.dims[-1], b.dims[-2], key=lambda size: not is_static(size))
        inputs = [
            scope.conform(a, [*a.dims[:-1], inner]),
            scope.conform(b, [*b.dims[:-2], inner, b.dims[-1]]),
        ]
        if a.rank > 2 and b.rank > 2:
            batch = _broadcast_sizes(scope, result_of(node).dims[:-2], [a.dims[:-2], b.dims[:-2]])
            inputs = [scope.broadcast(x, [*batch, *x.dims[-2:]]) for x in inputs]
    elif node.op_type in ("GRU", "LSTM", "RNN"):
        rows, states = inputs[0].dims[1], inputs[_FIRST_STATE:_PAST_STATES]
        # Once for each value: tract would merge two equal Slices, and so take one state twice.
        cut = {
            x: scope.conform(x, [x.dims[0], rows, x.dims[2]]) for x in dict.fromkeys(states) if x is not None
        }
        states = [cut.get(x, x) for x in states]
        inputs[_FIRST_STATE:_PAST_STATES] = subgraphs.distinct(scope.g, states, inputs[:_FIRST_STATE])
    elif node.op_type == "ScatterElements":
        inputs[2] = scope.conform(inputs[2], inputs[1].dims)
    for index, x in enumerate(inputs):
        node.replace_input_with(index, x)


def _broadcast_sizes(scope: Scope, dims: Sequence[Size], shapes: Sequence[Sequence[Size]]) -> Sequence[Size]:
    """The sizes `dims` that the shapes broadcast to, once each has a form."""
    g = scope.g

    def measure(sizes: Iterable[Size]) -> Value:
        return functools.reduce(lambda a, b: g.Where(g.Equal(a, 1), b, a), map(scope.measure, sizes))

    for size, meeting in zip(dims, sizes_by_axis(*shapes)):
        first, *others = sorted(meeting, key=str)
        if not scope.knows(size) and all(scope.form(other) == scope.form(first) for other in others):
            scope.forms.define(size, scope.form(first))
        scope.learn(size, functools.partial(measure, [first, *others]))
    return dims


def _sizes_in_tract(scope: Scope, node: ir.Node) -> list[Dims]:
    """For each axis of each result, the size whose form tract gives it. None stands for any other."""
    inputs, results = [x for x in inputs_of(node) if x is not None], outputs_of(node)
    if node.op_type == "Reshape" or all(is_static(*x.dims) for x in (*inputs, *results)):
        return [result.dims for result in results]
    found: list[Dims] = [[None] * result.rank for result in results]
    if node.op_type in _BROADCASTING:
        found = [results[0].dims]
    elif not node.domain:
        with suppress(TypeError, onnx.shape_inference.InferenceError):  # it cannot tell the rank
            schema = schema_of(node.op_type, scope.g.spelling)
            found = [dims for _, dims in infer(schema, inputs_of(node), attributes_of(node), len(results))]
    if node.op_type in _WINDOWED and set(attribute(node, "strides", [1])) == {1}:
        found = [
            [b if a is None and b == own else a for a, b, own in zip(dims, results[0].dims, inputs[0].dims)]
            for dims in found
        ]
    if node.op_type in ("Concat", "Pad"):  # a sum of forms is not the form of the sum
        is_kept = [
            is_static(*sizes) or len(set(sizes)) == 1
            for sizes in zip(found[0], *(x.dims for x in inputs[: 1 if node.op_type == "Pad" else None]))
        ]
        found = [[size if kept else None for size, kept in zip(found[0], is_kept)]]
    loose = set().union(*(scope.loose.get(x, ()) for x in inputs))
    return [[None if size in loose else size for size in dims] for dims in found]


def _settled(scope: Scope, dims: Sequence[Size], x: Value, in_tract: Dims) -> Value:
    """`x` with the sizes `dims`, each with a form. Those that the file declares are exact."""
    g, producer, loose = scope.g, x.producer(), set(scope.loose.get(x, ()))
    for axis, (size, found) in enumerate(zip(dims, in_tract)):
        form = None if found is None else scope.forms.of(found)
        if form is None and producer and producer.op_type in _SIZED_BY_DATA:
            form = scope.adopt(x, axis)
        if form is not None and not scope.knows(size):
            scope.forms.define(size, form)
        scope.learn(size, lambda: g.Gather(as_data(g, g.Shape(x)), axis))  # noqa: B023
        if form != scope.form(size):
            loose.add(x.dims[axis])
    scope.loose[x] = loose
    is_declared = any(not isinstance(size, Symbolic) or size.expr in scope.axes for size in loose)
    return scope.conform(x, dims) if is_declared or x.dims != tuple(dims) else x


def _switch(scope: Scope, old: Value, uses: Iterable[tuple[ir.Node, int]], new: Value) -> None:
    """Makes these uses of a value, and the graph's outputs, read another."""
    g = scope.g
    for reader, index in uses:
        reader.replace_input_with(index, new)
    if new is not old and old.is_graph_output():
        output = g.graph.outputs[g.graph.outputs.index(old)] = g.Identity(new, outputs=old.typed)
        scope.loose[output] = scope.loose.get(new, set())


def _tie_anchors(scope: Scope, graph: ir.Graph) -> None:
    """Makes an output wait for the anchors that no output needs. The builder must be at the end."""
    g, needed = scope.g, _computed_for(outputs_of(graph))
    if not (anchors := [x for x in dict.fromkeys(scope.anchors) if x not in needed]):
        return
    zero = g.constant(0, DType.INT32)
    for anchor in anchors:
        count = g.ReduceSum(g.cast(g.cast(anchor, DType.BOOL), DType.INT32), keepdims=0, outputs=zero.typed)
        zero = g.Min(zero, count)
    carrier = min(outputs_of(graph), key=cost_of_checking)
    tied = [after_checks(g, x, zero) if x is carrier else x for x in outputs_of(graph)]
    subgraphs.set_outputs(scope, graph, tied)


def _computed_for(results: Sequence[Value]) -> set[ir.Value]:
    """The values that tract computes in order to get these. It reads a Shape without computing anything."""
    found: set[ir.Value] = set()
    waiting: list[ir.Value] = list(results)
    while waiting:
        value = waiting.pop()
        if value not in found and (node := value.producer()) and node.op_type not in ("Shape", "Size"):
            waiting += [x for x in node.inputs if x is not None]
            waiting += [x for graph in subgraphs_of(node) for x in graph.outputs]
        found.add(value)
    return found
