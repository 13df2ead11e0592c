"""What a graph does with the values of each input, which decides how far they may be varied."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fx2onnx.core.onnx_graph import attribute, nodes_of, subgraphs_of
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest

Owners = dict[ir.Graph | None, ir.Node]  # the node that each body belongs to

_REARRANGING = (
    *("Cast", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
)
_OFFSETTING = ("Abs", "Add", "Clip", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub")
# The results of these are bounded, however large the values that they read.
_BOUNDING = (
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"),
    *("NonMaxSuppression", "NonZero", "Shape", "Sigmoid", "Sign", "Size", "Softmax", "Tanh"),
)
# By operator, the positions of the operands that play each role.
_INDICES = {"Gather": (1,), "GatherElements": (1,), "GatherND": (1,), "OneHot": (0,), "Equal": (0,)}
_ADDRESSES = {"MaxRoiPool": (1,), "RoiAlign": (2,), "ScatterElements": (1,), "ScatterND": (1,)}
_SIZES = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Tile": (1,),
}


@dataclass(frozen=True)
class Role:
    """How the graph uses the values of one input."""

    rows: int | None = None  # of the smallest table that the input indexes
    is_address: bool = False  # says where to write, or names an image: PyTorch may not check it
    sets_sizes: bool = False  # so large values would take much memory


def roles_in(tested: GraphUnderTest) -> dict[str, Role]:
    """The role of each input, by the name that our export gives the input."""
    owners: Owners = {body: node for node in nodes_of(tested.model.graph) for body in subgraphs_of(node)}
    return {name: _role_of(value, owners) for name, value in tested.inputs.items()}


def _role_of(value: ir.Value, owners: Owners) -> Role:
    near, far = (_operands_reached(value, owners, is_near) for is_near in (True, False))
    tables = [_rows_indexed_by(node) for node, index in near if index in _INDICES.get(node.op_type, ())]
    return Role(
        min(filter(None, tables), default=None),
        any(index in _ADDRESSES.get(node.op_type, ()) for node, index in near),
        any(index in _SIZES.get(node.op_type, ()) for node, index in far),
    )


def _operands_reached(start: ir.Value, owners: Owners, is_near: bool) -> list[tuple[ir.Node, int]]:
    """The operands that the values flow into. With `is_near`, only by rearranging and offsets."""
    reached: list[tuple[ir.Node, int]] = []
    seen, waiting = {start}, [start]
    while waiting:
        value = waiting.pop()
        reached += value.uses()
        following = [after for node, index in value.uses() for after in _fed_by(node, index, is_near)]
        if value.is_graph_output() and (owner := owners.get(value.graph)):
            following += _fed_by_result(owner, value)
        for after in following:
            if after not in seen:
                seen.add(after)
                waiting.append(after)
    return reached


def _fed_by(node: ir.Node, index: int, is_near: bool) -> Iterator[ir.Value]:
    if node.op_type == "Loop":
        yield from subgraphs_of(node)[0].inputs[index : index + 1]
    elif node.op_type in _REARRANGING:
        if index == 0 or node.op_type in ("Concat", "Where"):
            yield from node.outputs
    elif node.op_type in _OFFSETTING or not (is_near or node.op_type in (*_BOUNDING, "If")):
        yield from node.outputs


def _fed_by_result(owner: ir.Node, result: ir.Value) -> list[ir.Value]:
    """The values that a body's result feeds: its node's output, and the next iteration's input."""
    assert result.graph is not None
    position = list(result.graph.outputs).index(result)
    if owner.op_type != "Loop":
        return list(owner.outputs[position : position + 1])
    return [*owner.outputs[position - 1 : position], *result.graph.inputs[position + 1 : position + 2]]


def _rows_indexed_by(node: ir.Node) -> int | None:
    if node.op_type == "OneHot":
        depth = node.inputs[1] and node.inputs[1].const_value
        return int(depth.numpy().item()) if depth else None
    if node.op_type == "Equal":  # one-hot, if it compares with 0, 1, 2 and so on
        classes = node.inputs[1] and node.inputs[1].const_value
        is_range = classes and classes.size > 1 and np.array_equal(classes.numpy(), np.arange(classes.size))
        return classes.size if classes and is_range else None
    table = node.inputs[0]
    if table is None or not table.shape:
        return None
    size = table.shape[attribute(node, "batch_dims" if node.op_type == "GatherND" else "axis", 0)]
    return size if isinstance(size, int) else None
