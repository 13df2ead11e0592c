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
