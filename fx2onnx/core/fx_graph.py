"""Walks over traced graphs, whose branches and loops hold further graphs."""

import itertools
from collections.abc import Iterable, Iterator

from torch import fx

from fx2onnx.core.primitives import Primitive


def last_node(graph: fx.Graph) -> fx.Node | None:
    return next(iter(reversed(graph.nodes)), None)


def nodes_after(node: fx.Node | None, graph: fx.Graph) -> list[fx.Node]:
    """Latest first."""
    return list(itertools.takewhile(lambda later: later is not node, reversed(graph.nodes)))


def bodies_of(node: fx.Node) -> list[fx.Graph]:
    arguments: tuple[object, ...] = node.args
    return [arg for arg in arguments if isinstance(arg, fx.Graph)] if type(node.target) is Primitive else []


def with_inner_nodes(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from with_inner_nodes(body.nodes)


def ancestors_of(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes, and all that they are computed from."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
            waiting += (inner for body in bodies_of(node) for inner in body.nodes)
    return found


def name_nodes_apart(graph: fx.Graph) -> None:
    """fx names each body by itself, but an ONNX node knows its traced node only by name."""
    taken, serial = {node.name for node in graph.nodes}, itertools.count(1)
    for node in with_inner_nodes(graph.nodes):
        if node.graph is not graph:
            stem = node.name
            while node.name in taken:
                node.name = f"{stem}_{next(serial)}"
            taken.add(node.name)
