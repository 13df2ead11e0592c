"""Splits a graph into what ONNX Runtime computes and the views that PyTorch then takes of it.

An output that is a view must share memory with its base, as in eager, which no ONNX output does.
"""

import operator
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

aten = torch.ops.aten

_ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default)


class Partition(NamedTuple):
    """The nodes of a graph that ONNX Runtime computes, and a module that does the rest in PyTorch."""

    inputs: list[fx.Node]  # the placeholders that `computed` depends on
    computed: list[fx.Node]
    nodes: list[fx.Node]  # all that `computed` depends on, in order
    finish: fx.GraphModule  # from the graph's inputs, then `computed`, to the graph's outputs


def partition(module: fx.GraphModule) -> Partition:
    """Splits off the outputs' views, the assertions and the arithmetic on sizes, for PyTorch to run."""
    graph = module.graph
    outside = {graph.output_node(), *(node for node in graph.nodes if node.target in _ASSERTIONS)}
    inside: set[fx.Node] = set()
    computed = []
    for node in reversed(graph.nodes):
        if node.op != "placeholder" and _is_read_by(node, outside):
            if _is_cheap(node):
                outside.add(node)
            else:
                computed.append(node)
                inside.add(node)
        if _is_read_by(node, inside):
            inside.add(node)
    computed.reverse()

    finish = fx.Graph()
    given = [*graph.find_nodes(op="placeholder"), *computed]
    copies = {node: finish.placeholder(f"given_{index}") for index, node in enumerate(given)}
    for node in graph.nodes:
        if node in outside:
            copies[node] = finish.node_copy(node, copies.__getitem__)
    nodes = [node for node in graph.nodes if node in inside]
    return Partition(
        [node for node in nodes if node.op == "placeholder"],
        computed,
        [node for node in nodes if node.op != "placeholder"],
        fx.GraphModule(module, finish),
    )


def _is_read_by(node: fx.Node, readers: Collection[fx.Node]) -> bool:
    return any(user in readers for user in node.users)


def _is_cheap(node: fx.Node) -> bool:
    """Whether the node is a view, a constant, or arithmetic on sizes."""
    if node.op == "get_attr":
        return True
    if node.target is operator.getitem:
        return _is_cheap(node.all_input_nodes[0])
    if isinstance(node.target, OpOverload) and node.target.is_view:
        return True
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if node.target is aten.sym_size.int:
        return node.all_input_nodes[0].op == "placeholder"
    return not any(isinstance(value, (torch.Tensor, tuple, list)) for value in values)
