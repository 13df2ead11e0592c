"""Walks over traced graphs, whose branches and loops hold further graphs."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import fx, nn

from fx2onnx.core.primitives import Primitive


class NestedInterpreter(fx.Interpreter):
    """An `fx.Interpreter` for captured graphs, whose nodes may hold graphs that read the values around them.

    All graphs share one `env`, and values stay in it. `node` is the node being run.
    """

    node: fx.Node

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(nn.Module(), garbage_collect_values=False, graph=graph)
        self.args_iter: Iterator[Any] = iter(())

    def run(self, *args: Any, initial_env: dict[fx.Node, Any] | None = None, **options: Any) -> Any:
        """The outputs of the main graph, given its inputs."""
        self.env |= initial_env or {}
        return self.run_graph(self.graph, args)

    def run_graph(self, graph: fx.Graph, inputs: Sequence[Any]) -> Any:
        """The outputs of the main graph or of one within it, given its inputs."""
        outer, self.args_iter = self.args_iter, iter(inputs)
        try:
            for node in graph.nodes:
                self.env[node] = self.run_node(node)
            return self.env[node]
        finally:
            self.args_iter = outer

    def run_node(self, n: fx.Node) -> Any:
        """Dispatches to `placeholder`, `get_attr`, `call_function` or `output`."""
        self.node = n
        return super().run_node(n)

    def map_nodes_to_values(self, args: Any, n: fx.Node) -> Any:
        """Arguments with each node as its value. Sequences within them become lists."""
        if isinstance(args, dict):
            return {name: self._value_of(arg) for name, arg in args.items()}
        return tuple(map(self._value_of, args))

    def convert_argument(self, arg: Any) -> Any:
        """What an argument that is no node stands for: a literal, a symbolic number or a graph."""
        return arg

    def _value_of(self, arg: Any) -> Any:
        if isinstance(arg, fx.Node):
            return self.env[arg]
        if isinstance(arg, (tuple, list)):
            return [self._value_of(item) for item in arg]
        return self.convert_argument(arg)


def last_node(graph: fx.Graph) -> fx.Node | None:
    """The graph's latest node, or None if it is empty."""
    return next(iter(reversed(graph.nodes)), None)


def nodes_after(node: fx.Node | None, graph: fx.Graph) -> list[fx.Node]:
    """The nodes that follow one, latest first. After None, all of them."""
    return list(itertools.takewhile(lambda later: later is not node, reversed(graph.nodes)))


def bodies_of(node: fx.Node) -> list[fx.Graph]:
    """The graphs that an If or a Loop holds."""
    arguments: tuple[object, ...] = node.args
    return [arg for arg in arguments if isinstance(arg, fx.Graph)] if type(node.target) is Primitive else []


def with_inner_nodes(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    """The nodes in order, each followed by those of its bodies."""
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
    """Makes node names unique across bodies too, since an ONNX node knows its traced node by name."""
    taken, serial = {node.name for node in graph.nodes}, itertools.count(1)
    for node in with_inner_nodes(graph.nodes):
        if node.graph is not graph:
            stem = node.name
            while node.name in taken:
                node.name = f"{stem}_{next(serial)}"
            taken.add(node.name)
