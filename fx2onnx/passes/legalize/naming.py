"""Gives every value and node its final name, the same on every export."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from fx2onnx.builder import origin_of
from fx2onnx.builder.metadata import CHECK, LAZY_STEPS, WEIGHT_NAME


class UniqueNames:
    """Hands out names, numbering one that is already taken."""

    def __init__(self, taken: Sequence[str] = ()) -> None:
        self._taken = set(taken)
        self._repeats = Counter[str]()

    def claim(self, wanted: str) -> str:
        """The wanted name, or that name with a number if it is taken."""
        name = wanted
        while name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._taken.add(name)
        return name


def name_everything(model: ir.Model, output_names: Sequence[str]) -> None:
    """Names all values and nodes. Inputs and weights keep their names; the rest take their traced step's."""
    graph = model.graph
    names = UniqueNames([*(value.name or "" for value in graph.inputs), *output_names])
    nodes = list(graph.all_nodes())

    # Stored in order of use, which also drops the ones that nothing uses.
    used = {value: None for node in nodes for value in node.inputs if value and value.is_initializer()}
    graph.initializers.clear()
    # A model's own weight claims its name before any weight that was computed from it.
    for value in sorted(used, key=lambda value: (WEIGHT_NAME not in value.meta, LAZY_STEPS in value.meta)):
        value.name = names.claim(WEIGHT_NAME.get(value) or "const")
    for value in used:
        graph.register_initializer(value)

    for value, name in zip(graph.outputs, output_names, strict=True):
        value.name = name
    for subgraph in graph.subgraphs():
        for value in subgraph.inputs:
            value.name = names.claim("carried")

    node_names = UniqueNames()
    for node in nodes:
        step = origin_of(node).step or node.op_type.lower()
        # A runtime names the node that failed, so a check's name is its message.
        node.name = node_names.claim(CHECK.get(node) or f"{step}.{node.op_type}")
    for node in reversed(nodes):  # so that a step's result, not its first helper, has the step's name
        for value in node.outputs:
            if value.graph is not graph or not value.is_graph_output():
                value.name = names.claim(origin_of(node).step or node.op_type.lower())
