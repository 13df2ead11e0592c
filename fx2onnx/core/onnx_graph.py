"""Walks over ONNX graphs, whose Ifs and Loops hold further graphs."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """The values of the node's attributes, by name."""
    return {name: attribute.value for name, attribute in node.attributes.items()}


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """The value of one attribute, or `default` if the node lacks it."""
    return node.attributes[name].value if name in node.attributes else default


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """The graphs that the node holds as attributes."""
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def nodes_of(graph: ir.Graph) -> list[ir.Node]:
    """Every node in order, each followed by those of its subgraphs."""
    nodes = []
    for node in graph:
        nodes.append(node)
        if node.attributes:
            nodes += nodes_inside(node)
    return nodes


def nodes_inside(node: ir.Node) -> list[ir.Node]:
    """Every node of the node's subgraphs, at any depth."""
    return [inner for graph in subgraphs_of(node) for inner in nodes_of(graph)]


def sources_of(values: Iterable[ir.Value]) -> set[ir.Value]:
    """The values, and all that they are computed from."""
    found: set[ir.Value] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value not in found and (node := value.producer()) is not None:
            waiting += [source for source in node.inputs if source is not None]
            waiting += [result for graph in subgraphs_of(node) for result in graph.outputs]
        found.add(value)
    return found


def structural_key(graph: ir.Graph) -> list[Any]:
    """A key that is equal for graphs with the same nodes, attributes and wiring.

    The names of values and the contents of initializers do not count. Attributes are compared as
    serialized, so that a graph matches its saved file, which holds floats in single precision.
    """
    numbers: dict[ir.Value | None, int] = {}

    def numbered(values: Iterable[ir.Value | None]) -> list[int]:
        return [numbers.setdefault(value, len(numbers)) for value in values]

    def attribute_key(attr: ir.Attr) -> Any:
        if attr.type == ir.AttributeType.GRAPH:
            return graph_key(attr.as_graph())
        return ir.serde.serialize_attribute(attr).SerializeToString()

    def node_key(node: ir.Node) -> tuple[Any, ...]:
        attributes = {name: attribute_key(attr) for name, attr in sorted(node.attributes.items())}
        return node.domain, node.op_type, numbered(node.inputs), numbered(node.outputs), attributes

    def graph_key(graph: ir.Graph) -> list[Any]:
        return [numbered(graph.inputs), *map(node_key, graph), numbered(graph.outputs)]

    return graph_key(graph)
