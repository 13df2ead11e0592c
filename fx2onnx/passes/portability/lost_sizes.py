"""Restates, by a Reshape that copies nothing, a size that the inference loses and later needs.

It cannot add the `min(512, n)` rows of `table[:n]` to `n` others, and it knows nothing of a size on which
the branches of an If differ.
"""

from collections import defaultdict
from dataclasses import replace
from typing import TypeAlias

import onnx_ir as ir

from fx2onnx.builder import Builder, Value, inputs_of, outputs_of
from fx2onnx.builder.sizes import UnknownSize
from fx2onnx.core.onnx_graph import attribute, nodes_of
from fx2onnx.core.symbolic import Size, Symbolic, certainly, from_expr, minimum
from fx2onnx.passes.rewriter.driver import emitting_before, remove_if_unused, tag_with_rule
from fx2onnx.passes.rewriter.matching import (
    ELEMENTWISE,
    first_input,
    is_rewritable,
    known_from_inputs,
    operand,
    result_of,
)

# For each lost size of a value, the value at which it was lost.
_Losses: TypeAlias = dict[Size, Value]


def restate_lost_sizes(g: Builder) -> bool:
    """Adds a Reshape where a size is lost that later meets one which is not. Returns whether it added any."""
    lost: dict[Value, _Losses] = {}
    wanted: defaultdict[Value, dict[Size, Size]] = defaultdict(dict)
    for node in nodes_of(g.model.graph):
        if not is_rewritable(node):
            continue
        inherited = {size: at for x in inputs_of(node) if x in lost for size, at in lost[x].items()}
        for size, known in _meetings(node, lost) if inherited else ():
            # Another size holds only where the node that demands it certainly runs.
            if size == known or inherited[size].graph is node.graph:
                wanted[inherited[size]][size] = known
        sizes = operand(node, 1) if node.op_type in ("Expand", "Reshape") else None
        stated = (sizes and sizes.content) or ()
        for value in outputs_of(node) if inherited or node.op_type in ("If", "Slice") else ():
            kept = {n: at for n, at in inherited.items() if n in value.dims and n not in stated}
            losses = {n: at for n, at in kept.items() if n not in wanted.get(at, ())}
            if losses := losses | dict.fromkeys(_lost_at(g, node, value), value):
                lost[value] = losses
    return sum(_restate(g, value, sizes) for value, sizes in wanted.items()) > 0


def _lost_at(g: Builder, node: ir.Node, value: Value) -> list[Size]:
    if value.typed.container:
        return []
    if node.op_type == "If":
        return [size for size in value.dims if not known_from_inputs(g, [size])]
    if node.op_type != "Slice" or inputs_of(node)[2].literal is not None:
        return []
    pairs = zip(first_input(node).dims, value.dims)
    return [
        part
        for whole, part in pairs
        if _unclamped(part) != part or (_is_polynomial(part) and not certainly(whole - part >= 0))
    ]


def _is_polynomial(size: Size) -> bool:
    return isinstance(size, Symbolic) and bool(size.expr.is_polynomial())


def _unclamped(size: Size) -> Size:
    """The `n` of `min(512, n)`, or else the size itself. If the two broadcast together, they are equal."""
    args = [from_expr(arg) for arg in size.expr.args] if isinstance(size, Symbolic) else []
    is_clamped = len(args) == 2 and isinstance(args[0], int) and args[0] > 1 and minimum(*args) == size
    return args[1] if is_clamped else size


def _meetings(node: ir.Node, lost: dict[Value, _Losses]) -> list[tuple[Size, Size]]:
    """Each lost size of the node's operands that must equal one which is known, with that one."""
    if node.op_type == "Expand":
        x, shape = inputs_of(node)
        pairs = zip(reversed(x.dims), reversed(shape.content or ()))
        return [
            (size, other) for size, other in pairs if size in lost.get(x, ()) and _unclamped(size) == other
        ]
    if node.op_type not in (*ELEMENTWISE, "Concat"):
        return []
    found, rank = [], result_of(node).rank
    for axis in range(-rank, 0):
        if node.op_type == "Concat" and (attribute(node, "axis") - axis) % rank == 0:
            continue
        sizes = [(x.dims[axis], x.dims[axis] in lost.get(x, ())) for x in inputs_of(node) if x.rank >= -axis]
        known = [size for size, is_lost in sizes if not is_lost]
        for size in (size for size, is_lost in sizes if is_lost):
            # Under broadcasting, a size of another name might be 1.
            equal = [other for other in known if node.op_type == "Concat" or other == _unclamped(size)]
            found += [(size, other) for other in equal[:1] if other != 0]
    return found


def _restate(g: Builder, value: Value, sizes: dict[Size, Size]) -> bool:
    node, uses = value.producer(), value.uses()
    assert node is not None
    dims = tuple(sizes.get(size, size) for size in value.dims)
    if node.op_type == "If":  # which may have lost more sizes than those that differ
        sizes = {n: n for n in value.dims if isinstance(n, Symbolic) and known_from_inputs(g, [n])} | sizes
    # 0 keeps a size as it is. Beside one, the runtime would write -1, which fails on an empty batch.
    is_stated = known_from_inputs(g, dims)
    shape = list(dims) if is_stated else [sizes.get(size, 0) for size in value.dims]
    with emitting_before(g, node):
        try:
            restated = g.Reshape(
                value, shape, allowzero=int(is_stated), outputs=replace(value.typed, dims=dims)
            )
        except UnknownSize:
            remove_if_unused(g.emitted)
            return False
    g.graph.insert_after(node, g.emitted[-1])
    for user, index in uses:
        user.replace_input_with(index, restated)
    for emitted in g.emitted:
        tag_with_rule(emitted, "restate_lost_sizes")
    return True
