"""The two ways to pair up features: the halves of the last axis, or its even and odd places."""

from typing import NamedTuple

import numpy as np

from fx2onnx.builder import Value, inputs_of, outputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import Size, is_static
from fx2onnx.passes.rewriter.matching import ELEMENTWISE, first_input, integers, operand, produced_by

_DEEPEST = 12


class Pairs(NamedTuple):
    """A tensor whose last axis is read as pairs: of neighbours if `interleaved`, else across its halves."""

    whole: Value
    interleaved: bool


def member_of(value: Value) -> tuple[Pairs, int] | None:
    """Whose pairs the value is the first (0) or the second (1) members of."""
    if (squeeze := produced_by(value, "Squeeze", "Reshape")) and first_input(squeeze).dims == (
        *value.dims,
        1,
    ):
        value = first_input(squeeze)
    node = produced_by(value, "Split", "Gather", "Slice")
    if node is None:
        return None
    x = first_input(node)
    if not is_static(x.dims[-1]) or x.dims[-1] % 2:
        return None
    if node.op_type == "Slice":
        starts, ends, axes, steps = (integers(operand(node, index)) or [] for index in range(1, 5))
        takes_every_other = steps == [2] and starts in ([0], [1]) and axes in ([-1], [x.rank - 1])
        reaches_the_end = len(ends) == 1 and ends[0] >= int(x.dims[-1])
        return (Pairs(x, True), starts[0]) if takes_every_other and reaches_the_end else None
    if attribute(node, "axis", 0) % x.rank != x.rank - 1:
        return None
    reshape = produced_by(x, "Reshape")
    flat = first_input(reshape) if reshape and _is_paired(first_input(reshape).dims, x.dims) else None
    if node.op_type == "Gather":
        index = inputs_of(node)[1]
        return (
            (Pairs(flat, True), int(index.literal) % 2)
            if flat and index.literal is not None and not index.rank
            else None
        )
    if len(node.outputs) != 2 or value.dims[-1] != x.dims[-1] // 2:
        return None
    return Pairs(flat or x, flat is not None), outputs_of(node).index(value)


def members_joined_in(value: Value) -> tuple[Value, Value, bool] | None:
    """The first members, the second members, and whether the value interleaves them."""
    reshape = produced_by(value, "Reshape")
    if reshape and not _is_paired(value.dims, first_input(reshape).dims):
        return None
    concat = produced_by(first_input(reshape) if reshape else value, "Concat")
    if concat is None or len(concat.inputs) != 2:
        return None
    first, second = inputs_of(concat)
    if attribute(concat, "axis") % first.rank != first.rank - 1 or first.dims != second.dims:
        return None
    return (_unstacked(first), _unstacked(second), True) if reshape else (first, second, False)


def has_equal_members(table: Value, interleaved: bool, depth: int = _DEEPEST) -> bool:
    """Whether the two members of each pair are certainly the same."""
    if not table.rank or table.dims[-1] == 1:
        return True
    if (data := table.literal) is not None:
        first, second = (data[..., 0::2], data[..., 1::2]) if interleaved else np.array_split(data, 2, -1)
        return np.array_equal(first, second)
    if (joined := members_joined_in(table)) and joined[0] is joined[1]:
        return joined[2] == interleaved
    node = produced_by(
        table, *ELEMENTWISE, "Expand", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"
    )
    if node is None or not depth:
        return False
    if node.op_type in ELEMENTWISE:
        return all(has_equal_members(x, interleaved, depth - 1) for x in inputs_of(node))
    x = first_input(node)
    if node.op_type == "Reshape" and interleaved and _is_paired(table.dims, x.dims):
        expand = produced_by(x, "Expand")
        return expand is not None and first_input(expand).dims[-1:] == (1,)
    return _keeps_last_axis(table) and has_equal_members(x, interleaved, depth - 1)


def _keeps_last_axis(value: Value) -> bool:
    """Whether each row of a moved tensor is a whole row of its source."""
    node = value.producer()
    assert node is not None
    last = first_input(node).rank - 1
    if first_input(node).dims[-1:] != value.dims[-1:]:
        return False
    if node.op_type == "Gather":
        return attribute(node, "axis", 0) not in (-1, last)
    if node.op_type == "Slice":
        return not {-1, last} & set(integers(operand(node, 3)) or [last])
    return node.op_type != "Transpose" or attribute(node, "perm", [0])[-1] == last


def _is_paired(flat: tuple[Size, ...], paired: tuple[Size, ...]) -> bool:
    return len(paired) > 1 and paired[-1] == 2 and flat == (*paired[:-2], 2 * paired[-2])


def _unstacked(part: Value) -> Value:
    node = produced_by(part, "Unsqueeze", "Reshape")
    return first_input(node) if node and first_input(node).dims == part.dims[:-1] else part
