"""Finds the regions of a convolutional net that can stay in integers from one convolution to the next."""

from collections.abc import Collection

import onnx_ir as ir

from fx2onnx.builder import DType, Value, inputs_of
from fx2onnx.core.onnx_graph import attribute, nodes_of
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.rewriter.matching import is_rewritable, is_used_once, operand, result_of

# Their results are elements of their input, so they keep its grid.
SELECTING = ("MaxPool", "Resize")


def linking_nodes(graph: ir.Graph, convolutions: Collection[ir.Node]) -> list[ir.Node]:
    """The nodes, in order, that lead from some of these convolutions to others and have integer kernels.

    The rest is left in floats, where it adds no error.
    """
    integers: set[Value] = set()
    reached = []
    for node in nodes_of(graph):
        if node in convolutions or not integers.isdisjoint(linked_inputs(node)):
            integers.add(activated(node))
            reached.append(node)
    needed: set[Value] = set()
    links = []
    for node in reversed(reached):
        if node in convolutions:
            needed.add(inputs_of(node)[0])
        elif activated(node) in needed:
            needed.update(linked_inputs(node))
            links.append(node)
    return links[::-1]


def linked_inputs(node: ir.Node) -> list[Value]:
    """The inputs whose channels pass into the node's result, if scaling a channel commutes with the node."""
    if node.op_type not in ("Add", "Concat", *SELECTING) or not is_rewritable(node) or len(node.outputs) > 1:
        return []
    result, inputs = result_of(node), list(inputs_of(node))
    if result.dtype != DType.FLOAT or result.rank < 3 or not is_static(result.dims[1]):
        return []
    if node.op_type == "Add":
        is_fit = all(x.rank == result.rank and x.dims[1] == result.dims[1] for x in inputs)
    elif node.op_type == "Concat":
        is_fit = attribute(node, "axis") % result.rank == 1
    else:
        inputs = inputs[:1]
        is_fit = inputs[0].dims[1] == result.dims[1] and attribute(node, "mode", "nearest") == "nearest"
        is_fit &= attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
    return inputs if is_fit and all(x.const_value is None for x in inputs) else []


def activation_after(node: ir.Node) -> ir.Node | None:
    """The Relu or Clip from 0 that alone reads the node's result. Quantizing that result does its work."""
    result = result_of(node)
    if node.op_type in SELECTING or not is_used_once(result):
        return None
    reader = result.consumers()[0]
    return reader if reader.graph is node.graph and ceiling_of(reader) is not None else None


def activated(node: ir.Node) -> Value:
    """The node's result after its activation, if it has one."""
    return result_of(activation_after(node) or node)


def ceiling_of(node: ir.Node) -> float | None:
    """The upper bound of a Relu or a Clip from 0, or None if the node is neither."""
    if node.op_type not in ("Relu", "Clip") or not is_rewritable(node):
        return None
    low, high = operand(node, 1), operand(node, 2)
    if node.op_type == "Clip" and (low is None or low.literal is None or low.literal != 0):
        return None
    if high is None:
        return float("inf")
    return float(high.literal) if high.literal is not None and high.literal > 0 else None
