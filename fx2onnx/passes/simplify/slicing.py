"""Clean-up of Slice, Gather, Concat and Split."""

from collections import defaultdict
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, Value, inputs_of
from fx2onnx.builder.builder import END
from fx2onnx.core.onnx_graph import attribute, nodes_of
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.rewriter.driver import Rules, emit_like, emitting_before, replace_node
from fx2onnx.passes.rewriter.matching import (
    first_input,
    integers,
    is_filled_with,
    is_rewritable,
    is_used_once,
    operand,
    produced_by,
    result_of,
)

rules = Rules()

_MOST_ELEMENTS_JOINED = 64


class _Cut(NamedTuple):
    start: int
    end: int
    step: int


def _cuts_of(node: ir.Node) -> dict[int, _Cut] | None:
    """What a Slice does to each axis, if its bounds are literals."""
    if any(value is not None and value.literal is None for value in inputs_of(node)[1:]):
        return None
    starts, ends, axes, steps = (integers(operand(node, index)) or [] for index in range(1, 5))
    rank, count = first_input(node).rank, len(starts)
    cuts = map(_Cut, starts, ends, steps or [1] * count)
    return {axis % rank: cut for axis, cut in zip(axes or range(count), cuts)}


def _span_of(node: ir.Node) -> tuple[int, range] | None:
    """The one axis that a Slice cuts and what it keeps, if that is a known, unbroken run."""
    cuts = _cuts_of(node)
    if cuts is None or len(cuts) != 1:
        return None
    ((axis, cut),) = cuts.items()
    size = first_input(node).dims[axis]
    return (axis, range(size)[cut.start : cut.end]) if cut.step == 1 and is_static(size) else None


def _axis_of(node: ir.Node) -> int:
    return attribute(node, "axis", 0) % first_input(node).rank


@rules.rewrites("Slice")
def drop_whole_slice(g: Builder, node: ir.Node) -> Value | None:
    """Drops a Slice that keeps everything."""
    x, starts, ends = inputs_of(node)[:3]
    axes, steps = operand(node, 3), operand(node, 4)
    cut = range(x.rank) if axes is None else axes.content
    if not (starts.content and ends.content and cut) or not (steps is None or is_filled_with(steps, 1)):
        return None
    for axis, start, end in zip(cut, starts.content, ends.content):
        size = x.dims[axis]
        if start != 0 or not (end in (END, size) or (is_static(end, size) and end > size)):
            return None
    return x


@rules.rewrites("Slice")
def merge_slices(g: Builder, node: ir.Node) -> Value | None:
    """Merges two Slices of different axes."""
    inner = produced_by(first_input(node), "Slice")
    if inner is None or not is_used_once(first_input(node)):
        return None
    first, second = _cuts_of(inner), _cuts_of(node)
    if first is None or second is None or first.keys() & second.keys():
        return None
    axes, cuts = zip(*sorted((first | second).items()))
    starts, ends, steps = zip(*cuts)
    return g.Slice(
        first_input(inner),
        starts,
        ends,
        axes,
        None if set(steps) == {1} else steps,
        outputs=result_of(node).typed,
    )


@rules.rewrites("Slice")
def slice_of_concat(g: Builder, node: ir.Node) -> Value | None:
    """Replaces a Slice of a Concat by the part that it selects."""
    concat = produced_by(first_input(node), "Concat")
    span = None if concat is None else _span_of(node)
    if concat is None or span is None or span[0] != _axis_of(concat):
        return None
    return _parts_of(concat).get(span[1]) if span[1] else None


@rules.rewrites("Gather")
def gather_of_concat(g: Builder, node: ir.Node) -> Value | None:
    """Replaces a Gather of one item of a stack by that item."""
    x, index = inputs_of(node)
    concat, axis = produced_by(x, "Concat"), _axis_of(node)
    if (
        concat is None
        or index.rank
        or index.literal is None
        or axis != _axis_of(concat)
        or not is_static(x.dims[axis])
    ):
        return None
    position = int(index.literal) + (int(x.dims[axis]) if index.literal < 0 else 0)
    part = _parts_of(concat).get(range(position, position + 1))
    return part and g.squeeze(part, axis)


@rules.rewrites("Gather")
def drop_needless_gather(g: Builder, node: ir.Node) -> Value | None:
    """Drops a Gather of a whole axis in order, or of the only item of one."""
    (x, index), axis = inputs_of(node), _axis_of(node)
    if index.literal is None or index.rank > 1 or index.literal.size != x.dims[axis]:
        return None
    if integers(index) != list(range(index.literal.size)):
        return None
    return x if index.rank else g.squeeze(x, axis)


@rules.rewrites("Concat")
def flatten_concat(g: Builder, node: ir.Node) -> Value | None:
    """Drops empty parts, takes in the parts of nested Concats, and joins small literals."""
    axis = _axis_of(node)
    if _is_nested(result_of(node), axis):
        return None  # the outermost does it for all, or a long chain would take quadratic time
    parts, waiting = [], list(reversed(inputs_of(node)))
    while waiting:
        part = waiting.pop()
        inner = produced_by(part, "Concat")
        if inner is not None and _axis_of(inner) == axis and is_used_once(part):
            waiting += reversed(inputs_of(inner))
        elif part.dims[axis] != 0:
            parts.append(part)
    joined: list[Value] = []
    for is_small, group in groupby(
        parts, lambda p: p.literal is not None and p.literal.size <= _MOST_ELEMENTS_JOINED
    ):
        run = list(group)
        joined += (
            [g.constant(np.concatenate([p.literal for p in run], axis))] if is_small and len(run) > 1 else run
        )
    if len(joined) <= 1:
        return (joined or inputs_of(node))[0]
    return None if joined == list(node.inputs) else emit_like(g, node, *joined)


@rules.rewrites("Concat")
def concat_of_split(g: Builder, node: ir.Node) -> Value | None:
    """Drops a Concat that undoes a Split."""
    split = produced_by(first_input(node), "Split")
    if split is None or _axis_of(split) != _axis_of(node) or tuple(split.outputs) != tuple(node.inputs):
        return None
    return first_input(split)


@rules.rewrites("Split")
def drop_single_split(g: Builder, node: ir.Node) -> Value | None:
    """Drops a Split into one part."""
    return first_input(node) if len(node.outputs) == 1 else None


def join_slices(g: Builder) -> None:
    """Slices that share out an axis between them become one Split."""
    siblings: defaultdict[tuple[Value, int, object], dict[range, ir.Node]] = defaultdict(dict)
    for node in nodes_of(g.model.graph):
        if node.op_type == "Slice" and is_rewritable(node) and (found := _span_of(node)) and found[1]:
            siblings[first_input(node), found[0], node.graph].setdefault(found[1], node)
    for (_, axis, _), slices in siblings.items():
        spans, first = sorted(slices, key=lambda span: span.start), next(iter(slices.values()))
        x = first_input(first)  # not the key's, which an earlier Split may have replaced
        covers = spans[0].start == 0 and spans[-1].stop == x.dims[axis]
        if len(spans) < 2 or not covers or any(a.stop != b.start for a, b in pairwise(spans)):
            continue
        with emitting_before(g, first):
            types = [result_of(slices[span]).typed for span in spans]
            parts = dict(zip(spans, g.Split(x, [len(span) for span in spans], axis=axis, outputs=types)))
            split = g.emitted[-1]
            replace_node(g, first, parts[next(iter(slices))], "join_slices")
        for span, node in list(slices.items())[1:]:
            with emitting_before(g, node):
                g.emitted.append(split)
                replace_node(g, node, parts[span], "join_slices")


def _parts_of(concat: ir.Node) -> dict[range, Value]:
    """The parts by where they lie, along an axis of static size."""
    axis, parts = _axis_of(concat), inputs_of(concat)
    if not is_static(*(part.dims[axis] for part in parts)):
        return {}
    edges = accumulate((int(part.dims[axis]) for part in parts), initial=0)
    return {range(*bounds): part for bounds, part in zip(pairwise(edges), parts)}


def _is_nested(value: Value, axis: int) -> bool:
    consumer = value.consumers()[0] if is_used_once(value) else None
    return (
        consumer is not None
        and consumer.op_type == "Concat"
        and is_rewritable(consumer)
        and _axis_of(consumer) == axis
    )
