"""Common subexpression elimination (CSE)."""

from collections.abc import Hashable

import onnx_ir as ir

from fx2onnx.builder import Builder, Value, inputs_of, outputs_of
from fx2onnx.builder.metadata import CHECK
from fx2onnx.core.onnx_graph import subgraphs_of
from fx2onnx.passes.rewriter.driver import emitting_before, replace_node
from fx2onnx.passes.rewriter.matching import is_pure

_COMMUTATIVE = frozenset(("Add", "And", "Equal", "Mul", "Or", "Xor"))


def eliminate_common_subexpressions(g: Builder) -> None:
    """Replaces each pure node by an equal earlier one that is in scope."""
    _Eliminator(g).visit(g.model.graph)


class _Eliminator:
    def __init__(self, g: Builder) -> None:
        self._g = g
        self._in_scope: dict[Hashable, ir.Node] = {}
        self._literal_with: dict[Hashable, Value] = {}
        self._first_equal: dict[Value, Value] = {}

    def visit(self, graph: ir.Graph) -> None:
        """Eliminates within a graph. A subgraph may reuse earlier outer nodes, but its own stay local."""
        added = []
        for node in list(graph):
            self._share_literals(node)
            subgraphs = subgraphs_of(node)
            for subgraph in subgraphs:
                self.visit(subgraph)
            if node.graph is None or not is_pure(node) or (node.op_type == "Identity" and _is_output(node)):
                continue
            key = expression_key(node, {})
            first = self._in_scope.get(key)
            if first is None or first.graph is None:
                self._in_scope[key] = node
                added.append(key)
            else:
                with emitting_before(self._g, node):
                    replace_node(self._g, node, outputs_of(first), "share_subexpressions")
        for key in added:
            self._in_scope.pop(key, None)

    def _share_literals(self, node: ir.Node) -> None:
        for index, value in enumerate(inputs_of(node)):
            if value is None or value.const_value is None or value.is_weight:
                continue
            if value not in self._first_equal:
                key = value.typed, value.const_value.tobytes()
                self._first_equal[value] = self._literal_with.setdefault(key, value)
            if self._first_equal[value] is not value:
                node.replace_input_with(index, self._first_equal[value])


def _is_output(node: ir.Node) -> bool:
    return node.outputs[0].is_graph_output()


def expression_key(node: ir.Node, local: dict[ir.Value | None, int]) -> Hashable:
    """A key that is equal for nodes that compute the same. `local` numbers the values of their subgraphs."""
    inputs = tuple(local.get(value, value) for value in node.inputs) if local else tuple(node.inputs)
    attributes = frozenset((name, _frozen(attribute, local)) for name, attribute in node.attributes.items())
    operands = frozenset(inputs) if node.op_type in _COMMUTATIVE else inputs
    # Only its type tells what an empty list is meant for.
    results = outputs_of(node)[0].typed if node.op_type == "SequenceEmpty" else len(node.outputs)
    return node.op_type, operands, attributes, results, CHECK.get(node)


def _frozen(attribute: ir.Attr, local: dict[ir.Value | None, int]) -> Hashable:
    value = attribute.value
    if attribute.type in (ir.AttributeType.INT, ir.AttributeType.STRING):
        return value
    if attribute.type == ir.AttributeType.TENSOR:
        return value.dtype, tuple(value.shape), value.tobytes()
    if attribute.type != ir.AttributeType.GRAPH:
        return repr(value)  # tells 0.0 from -0.0
    nodes = []
    for carried in value.inputs:
        local[carried] = len(local)
    for node in value:
        nodes.append(expression_key(node, local))
        for result in node.outputs:
            local[result] = len(local)
    return len(value.inputs), tuple(nodes), tuple(local.get(output, output) for output in value.outputs)
