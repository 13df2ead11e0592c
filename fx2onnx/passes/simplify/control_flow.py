"""Simplifies If and Loop: known conditions, unused and unchanging values, lists that can be scan outputs."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from fx2onnx.builder import Builder, Type, Value, inputs_of, outputs_of
from fx2onnx.builder.metadata import CHECK
from fx2onnx.core.onnx_graph import attribute, attributes_of, nodes_inside, subgraphs_of
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.rewriter.driver import Rules
from fx2onnx.passes.rewriter.matching import (
    first_input,
    is_rewritable,
    is_used,
    is_used_once,
    known_from_inputs,
    produced_by,
    result_of,
)

rules = Rules()

# A Loop and its body take a count and a condition before the carries. The body returns a condition first.
FIRST_CARRY_IN, FIRST_CARRY_OUT = 2, 1
_MOST_KNOWN_ITEMS = 64


@rules.rewrites("If")
def inline_known_branch(g: Builder, node: ir.Node) -> Sequence[Value] | None:
    """Replaces an If on a literal by the branch that it takes."""
    condition = first_input(node).literal
    if condition is None:
        return None
    branch = attribute(node, "then_branch" if condition.item() else "else_branch")
    results, nodes = list(outputs_of(branch)), list(branch)
    if len(results) > 1 and any(map(_is_checked, results)):
        return None  # the check hangs on one output and guards them all
    branch.outputs.clear()
    branch.remove(nodes)
    g.graph.insert_before(node, nodes)
    g.emitted += nodes
    return results


@rules.rewrites("If")
def prune_if(g: Builder, node: ir.Node) -> Sequence[Value | None] | None:
    """Drops the outputs that nothing reads, and those that are the same outer value either way."""
    branches = subgraphs_of(node)
    kept, forwarded = [], {}
    for index, (a, b) in enumerate(zip(*map(outputs_of, branches))):
        if _behind_identity(a) is _behind_identity(b):
            forwarded[index] = _behind_identity(a)
        elif is_used(outputs_of(node)[index]) or _is_checked(a) or _is_checked(b):
            kept.append(index)
    if len(kept) == len(node.outputs):
        return None
    for branch in branches:
        _keep_outputs(g, branch, kept)
    return _rebuilt(g, node, inputs_of(node), kept, forwarded)


@rules.rewrites("If")
def swap_negated_branches(g: Builder, node: ir.Node) -> Sequence[Value | None] | None:
    """Drops a Not before an If by swapping the branches."""
    negation = produced_by(first_input(node), "Not")
    if negation is None:
        return None
    swapped = {"then_branch": attribute(node, "else_branch"), "else_branch": attribute(node, "then_branch")}
    return _rebuilt(g, node, inputs_of(negation), range(len(node.outputs)), {}, **swapped)


@rules.rewrites("Loop")
def prune_loop(g: Builder, node: ir.Node) -> Sequence[Value | None] | None:
    """Drops the carries that never change, and the carries and scan outputs that no result needs."""
    body = attribute(node, "body")
    starts, carries = inputs_of(node)[FIRST_CARRY_IN:], list(inputs_of(body)[FIRST_CARRY_IN:])
    nexts = outputs_of(body)[FIRST_CARRY_OUT:]
    forwarded = {
        i: start for i, start in enumerate(starts) if _behind_identity(nexts[i]) in (carries[i], start)
    }
    for index, start in forwarded.items():
        for user, position in carries[index].uses():
            user.replace_input_with(position, start)
    read = [
        index for index, result in enumerate(outputs_of(node)) if is_used(result) and index not in forwarded
    ]
    kept = sorted(_needed_by(body, read))
    if len(kept) == len(node.outputs):
        return None
    _keep_outputs(g, body, [0, *(FIRST_CARRY_OUT + index for index in kept)])
    carried = [index for index in kept if index < len(carries)]
    body.inputs[FIRST_CARRY_IN:] = [carries[index] for index in carried]
    inputs = [*inputs_of(node)[:FIRST_CARRY_IN], *(starts[index] for index in carried)]
    return _rebuilt(g, node, inputs, kept, forwarded)


@rules.rewrites("Loop")
def stack_appended_list(g: Builder, node: ir.Node) -> Sequence[Value | None] | None:
    """A list that gains one item per iteration, and is then joined, becomes a scan output."""
    found = next(
        filter(None, (_stacked_list(g, node, i) for i in range(len(node.inputs) - FIRST_CARRY_IN))), None
    )
    if found is None:
        return None
    index, head, item = found
    body = attribute(node, "body")
    item_shape = g.value(list(item.dims))
    outer = g.graph, g.insert_before
    g.graph, g.insert_before = body, None
    body.outputs.append(g.Identity(item, outputs=item.typed))
    g.graph, g.insert_before = outer

    types = [*(value.typed for value in outputs_of(node)), Type(item.dtype, (g.new_size(), *item.dims))]
    *results, stack = g.Loop(*inputs_of(node), body=body, outputs=types)
    node.attributes.clear()
    if not is_static(*item.dims):  # after no iterations, ONNX Runtime reports 0 for these
        stack = g.Reshape(stack, [stack.dims[0], item_shape], allowzero=1, outputs=stack.typed)
    stack = g.concat([*(g.unsqueeze(value, 0) for value in head), stack], 0)
    results[index] = g.SplitToSequence(stack, keepdims=0, outputs=outputs_of(node)[index].typed)
    return results


@rules.rewrites("ConcatFromSequence")
def restack(g: Builder, node: ir.Node) -> Value | None:
    """Replaces the joining of a tensor that was just unbound by a move of its axis."""
    split = produced_by(first_input(node), "SplitToSequence")
    if split is None or len(split.inputs) > 1 or attribute(split, "keepdims", 1):
        return None
    axis = attribute(node, "axis") % result_of(node).rank
    x = g.movedim(first_input(split), attribute(split, "axis", 0), axis)
    if attribute(node, "new_axis"):
        return x
    g.sizes.observe(x)
    return g.reshape(x, [*x.dims[:axis], x.dims[axis] * x.dims[axis + 1], *x.dims[axis + 2 :]])


@rules.rewrites("ConcatFromSequence")
def concat_known_list(g: Builder, node: ir.Node) -> Value | None:
    """Replaces the concatenation of a list of known items by a Concat."""
    known = produced_by(first_input(node), "SequenceConstruct")
    if known is None or attribute(node, "new_axis"):
        return None
    return g.concat(inputs_of(known), attribute(node, "axis"))


@rules.rewrites("SequenceInsert")
def append_to_known_list(g: Builder, node: ir.Node) -> Value | None:
    """Replaces an append to a list of known items by one SequenceConstruct."""
    items, item, *position = inputs_of(node)
    known = produced_by(items, "SequenceEmpty", "SequenceConstruct")
    if known is None or position or len(known.inputs) > _MOST_KNOWN_ITEMS:
        return None
    return g.SequenceConstruct(*inputs_of(known), item, outputs=result_of(node).typed)


def _appended_list(loop: ir.Node, index: int) -> tuple[Sequence[Value], Value] | None:
    """If this carry is a list that gains an item per iteration and is then joined: its start and item."""
    body, final = attribute(loop, "body"), outputs_of(loop)[index]
    start = produced_by(inputs_of(loop)[FIRST_CARRY_IN + index], "SequenceEmpty", "SequenceConstruct")
    carry, grown = inputs_of(body)[FIRST_CARRY_IN + index], outputs_of(body)[FIRST_CARRY_OUT + index]
    append = produced_by(grown, "SequenceInsert")
    if start is None or append is None or len(append.inputs) != 2 or first_input(append) is not carry:
        return None
    if not is_used_once(carry) or grown.use_count or not final.use_count or final.is_graph_output():
        return None
    if not all(join.op_type == "ConcatFromSequence" and is_rewritable(join) for join in final.consumers()):
        return None
    return inputs_of(start), inputs_of(append)[1]


def _stacked_list(g: Builder, loop: ir.Node, index: int) -> tuple[int, Sequence[Value], Value] | None:
    """If this carry can be a scan output: its index, the items that it starts with, and the item appended."""
    if (found := _appended_list(loop, index)) is None:
        return None
    head, item = found
    is_stacked = all(attribute(join, "new_axis") for join in loop.outputs[index].consumers())
    if not is_stacked and any(value.dims != item.dims for value in head):
        return None
    outside = {dim for value in inputs_of(loop) if value and not value.typed.container for dim in value.dims}
    is_invariant = known_from_inputs(g, (dim for dim in item.dims if dim not in outside))
    return (index, head, item) if is_invariant else None


def _needed_by(body: ir.Graph, results: Iterable[int]) -> set[int]:
    """The loop's results that have to be computed in order to get these, and to know when to stop."""
    nexts = body.outputs[FIRST_CARRY_OUT:]
    index_of = {carry: index for index, carry in enumerate(body.inputs[FIRST_CARRY_IN:])}
    needed = {*results, *(index for index, value in enumerate(nexts) if _is_checked(value))}
    waiting: list[ir.Value | None] = [body.outputs[0], *(nexts[index] for index in needed)]
    seen = set()
    while waiting:
        value = waiting.pop()
        if value in index_of and index_of[value] not in needed:
            needed.add(index_of[value])
            waiting.append(nexts[index_of[value]])
        elif value and (producer := value.producer()) and producer.graph is body and producer not in seen:
            seen.add(producer)
            waiting += (read for node in (producer, *nodes_inside(producer)) for read in node.inputs)
    return needed


def _keep_outputs(g: Builder, graph: ir.Graph, indices: Sequence[int]) -> None:
    outputs = list(graph.outputs)
    graph.outputs[:] = [outputs[index] for index in indices]
    # Left for the driver to remove, since a value that only they read may be about to replace a result.
    g.emitted += (node for node in graph if not any(map(is_used, outputs_of(node))))


def _rebuilt(
    g: Builder,
    node: ir.Node,
    inputs: Sequence[Value],
    kept: Sequence[int],
    forwarded: Mapping[int, Value],
    **changes: ir.Graph,
) -> list[Value | None]:
    """Hands the node's subgraphs to a new node that has only the kept outputs. Returns the replacements."""
    results = dict(forwarded)
    if kept:
        types = [outputs_of(node)[index].typed for index in kept]
        results.update(
            zip(kept, g.op(node.op_type, *inputs, outputs=types, **(attributes_of(node) | changes)))
        )
        node.attributes.clear()
    return [results.get(index) for index in range(len(node.outputs))]


def _behind_identity(value: Value) -> Value:
    identity = produced_by(value, "Identity")
    return value if identity is None else first_input(identity)


def _is_checked(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and CHECK in producer.meta
