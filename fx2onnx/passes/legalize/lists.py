"""List legalization: holds each list of tensors in two tensors, where there are no sequences to hold it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, outputs_of
from fx2onnx.builder.builder import END
from fx2onnx.core.onnx_graph import attribute, attributes_of, nodes_of, subgraphs_of
from fx2onnx.core.symbolic import Size
from fx2onnx.passes.rewriter.driver import emitting_before, remove_if_unused, replace_value, tag_with_rule
from fx2onnx.passes.rewriter.matching import first_input, known_from_inputs, operand
from fx2onnx.passes.simplify.control_flow import FIRST_CARRY_IN, FIRST_CARRY_OUT

_LISTS_IN_SUBGRAPHS = 13  # the first opset whose If and Loop take sequences


class _Packed(NamedTuple):
    """A list as two tensors."""

    data: Value  # the elements of all items, in one vector
    table: Value  # a row for each item: its number of elements, then its sizes


@dataclass(frozen=True)
class _Layout:
    """How all the states of one list are packed."""

    dtype: DType
    order: tuple[int, ...]  # of an item's axes. That on which the list is concatenated comes first.

    def restored(self, g: Builder, x: Value, skipped: int = 0) -> Value:
        """`x` with an item's axes, which follow `skipped` others, in their own order again."""
        return g.movedim(x, skipped, skipped + self.order[0]) if self.order else x


def pack_lists(g: Builder) -> None:
    """Rewrites the lists that the target or the opset cannot hold. Those that it leaves are refused later.

    An append copies the list. Most loops avoid that, since simplification gives them scan outputs.
    """
    lacks_all = g.target.lacks("SequenceInsert")
    if not lacks_all and g.opset >= _LISTS_IN_SUBGRAPHS:
        return
    layouts: dict[Value, _Layout] = {}
    for states in _lists_of(g.model.graph):
        is_carried = any(node.op_type in ("If", "Loop") for node in _nodes_at(states))
        if (lacks_all or is_carried) and (layout := _layout_of(g, states)):
            layouts |= dict.fromkeys(states, layout)
    if layouts:
        packer = _Packer(g, layouts)
        packer.rewrite(g.model.graph)
        remove_if_unused(packer.replaced)


def _is_list(value: Value | None) -> bool:
    return value is not None and value.typed.container == "sequence"


def _lists_of(graph: ir.Graph) -> list[list[Value]]:
    """The sequence values, grouped by the list that they are states of."""
    group_of: dict[Value, list[Value]] = {}
    for node in nodes_of(graph):
        for linked in _links(node):
            states = list(filter(_is_list, linked))
            for value in states:
                pair = (group_of.setdefault(state, [state]) for state in (states[0], value))
                large, small = sorted(pair, key=len, reverse=True)
                if large is not small:
                    large += small
                    group_of |= dict.fromkeys(small, large)
    return list({id(group): group for group in group_of.values()}.values())


def _links(node: ir.Node) -> Iterator[Sequence[Value]]:
    """The sets of the node's values that stand for the same variable."""
    if node.op_type == "If":
        yield from zip(outputs_of(node), *map(outputs_of, subgraphs_of(node)))
    elif node.op_type == "Loop":
        body = attribute(node, "body")
        carries = inputs_of(node)[FIRST_CARRY_IN:], inputs_of(body)[FIRST_CARRY_IN:]
        yield from zip(*carries, outputs_of(body)[FIRST_CARRY_OUT:], outputs_of(node))
    else:
        yield [*inputs_of(node), *outputs_of(node)]


def _nodes_at(states: Sequence[Value]) -> list[ir.Node]:
    return [node for value in states for node in (value.producer(), *value.consumers()) if node]


def _layout_of(g: Builder, states: Sequence[Value]) -> _Layout | None:
    """None for a list that the model takes or returns, or that is used in a way that has no rule."""
    nodes, interface = _nodes_at(states), {*g.model.graph.inputs, *g.model.graph.outputs}
    joins = [node for node in nodes if node.op_type == "ConcatFromSequence"]
    # A list that is still empty may not know what it will hold.
    made = [value for value in states if (node := value.producer()) and node.op_type != "SequenceEmpty"]
    typed = (made or states)[0].typed
    axes = {attribute(node, "axis") % typed.rank for node in joins if not attribute(node, "new_axis")}
    if len(axes) > 1 or not interface.isdisjoint(states) or not all(map(_has_rule, nodes)):
        return None
    return _Layout(typed.dtype, tuple(sorted(range(typed.rank), key=lambda axis: axis not in axes)))


def _has_rule(node: ir.Node) -> bool:
    if node.op_type == "SplitToSequence":
        return operand(node, 1) is None
    return not node.domain and node.op_type in ("If", "Loop", *_RULES)


class _Packer:
    """Emits the packed form of each node on a list, in graph order."""

    def __init__(self, g: Builder, layouts: dict[Value, _Layout]) -> None:
        self._g, self._layouts = g, layouts
        self._packed: dict[Value, _Packed] = {}
        self.replaced: list[ir.Node] = []

    def rewrite(self, graph: ir.Graph) -> None:
        """Packs the lists of this graph and its subgraphs. It then takes and returns two tensors for each."""
        if any(value in self._layouts for value in graph.inputs):
            graph.inputs[:] = [part for value in inputs_of(graph) for part in self._carried(value)]
        for node in list(graph):
            for subgraph in subgraphs_of(node):
                self.rewrite(subgraph)
            if states := [value for value in (*inputs_of(node), *outputs_of(node)) if value in self._layouts]:
                with emitting_before(self._g, node):
                    self._replace(node, self._layouts[states[0]])
        if any(value in self._layouts for value in graph.outputs):
            outputs = [part for value in outputs_of(graph) for part in self._packed.get(value, [value])]
            graph.outputs.clear()
            self._g.graph, self._g.insert_before = graph, None
            with self._g.sizes.scope():
                self._g.set_outputs(outputs)

    def _carried(self, value: Value) -> Sequence[Value]:
        if value not in self._layouts:
            return [value]
        self._packed[value] = _Packed(*map(self._g.new_value, self._types(value)))
        return self._packed[value]

    def _types(self, value: Value) -> list[Type]:
        if (layout := self._layouts.get(value)) is None:
            return [value.typed]
        total, count = self._g.new_size(), self._g.new_size()
        return [Type(layout.dtype, (total,)), Type(DType.INT64, (count, 1 + len(layout.order)))]

    def _replace(self, node: ir.Node, layout: _Layout) -> None:
        g, results = self._g, []
        if subgraphs_of(node):
            inputs = [part for value in inputs_of(node) for part in self._packed.get(value, [value])]
            types = [typed for value in outputs_of(node) for typed in self._types(value)]
            parts = iter(g.op(node.op_type, *inputs, outputs=types, **attributes_of(node)))
            node.attributes.clear()
            for value in outputs_of(node):
                results.append(_Packed(next(parts), next(parts)) if value in self._layouts else next(parts))
        else:
            operands = (self._packed.get(value, value) for value in inputs_of(node))
            results.append(_RULES[node.op_type](g, node, layout, *operands))
        for old, new in zip(outputs_of(node), results):
            if isinstance(new, _Packed):
                self._packed[old] = new
            else:
                if new.producer() in g.emitted:
                    new.retype(old.typed)
                replace_value(g, old, new)
        for emitted in g.emitted:
            tag_with_rule(emitted, pack_lists.__name__)
        self.replaced += [node, *g.emitted]


def _flat(g: Builder, x: Value) -> Value:
    """`x` as a vector whose length is new, since an item's own sizes mean nothing outside its iteration."""
    return g.Reshape(x, [-1], outputs=Type(x.dtype, (g.new_size(),)))


def _sizes_of(g: Builder, x: Value) -> Value:
    """The row of the table for an item."""
    return g.unsqueeze(g.value([g.Size(x), *([g.Shape(x)] if x.rank else [])]), 0)


def _pack(g: Builder, node: ir.Node, layout: _Layout, *items: Value) -> _Packed:
    if not items:
        return _Packed(g.full([0], 0, layout.dtype), g.full([0, 1 + len(layout.order)], 0, DType.INT64))
    stored = [g.permute(item, layout.order) for item in items]
    return _joined(g, *(_Packed(_flat(g, item), _sizes_of(g, item)) for item in stored))


def _unbind(g: Builder, node: ir.Node, layout: _Layout, x: Value) -> _Packed:
    axis = attribute(node, "axis", 0) % x.rank
    x = g.movedim(g.unsqueeze(x, axis + 1) if attribute(node, "keepdims", 1) else x, axis, 0)
    x = g.permute(x, [0, *(axis + 1 for axis in layout.order)])
    count, *dims = x.dims
    row = g.value([g.Size(x) / g.Max(g.value(count), 1), *dims])
    return _Packed(_flat(g, x), g.expand(row, [count, x.rank]))


def _joined(g: Builder, *lists: _Packed) -> _Packed:
    return _Packed(*(g.concat(parts, 0) for parts in zip(*lists)))


def _cut(g: Builder, items: _Packed, index: Value | int) -> tuple[_Packed, _Packed]:
    """The items before this index, and the rest."""
    rows = g.Slice(items.table, [0], [index], [0])
    offset = g.ReduceSum(g.Gather(rows, 0, axis=1), [0], outputs=Type(DType.INT64, (1,)))
    before = _Packed(g.Slice(items.data, [0], offset, [0]), rows)
    return before, _Packed(g.Slice(items.data, offset, [END], [0]), g.Slice(items.table, [index], [END], [0]))


def _insert(
    g: Builder, node: ir.Node, layout: _Layout, items: _Packed, item: Value, index: Value | None = None
) -> _Packed:
    if index is None:
        return _joined(g, items, _pack(g, node, layout, item))
    before, after = _cut(g, items, index)
    return _joined(g, before, _pack(g, node, layout, item), after)


def _erase(g: Builder, node: ir.Node, layout: _Layout, items: _Packed, index: Value | int = -1) -> _Packed:
    before, rest = _cut(g, items, index)
    return _joined(g, before, _cut(g, rest, 1)[1])


def _item_sizes(
    g: Builder, node: ir.Node, layout: _Layout, items: _Packed, index: Value | int
) -> list[Size | Value]:
    """An item's sizes as stored. Those that all items share are spelt out, for runtimes that infer shapes."""
    dims = [first_input(node).dims[axis] for axis in layout.order]
    row = g.Gather(items.table, index)
    return [size if known_from_inputs(g, [size]) else g.Gather(row, [k]) for k, size in enumerate(dims, 1)]


def _at(g: Builder, node: ir.Node, layout: _Layout, items: _Packed, index: Value) -> Value:
    data = _cut(g, _cut(g, items, index)[1], 1)[0].data
    return layout.restored(g, _shaped(g, data, _item_sizes(g, node, layout, items, index)))


def _join(g: Builder, node: ir.Node, layout: _Layout, items: _Packed) -> Value:
    sizes = _item_sizes(g, node, layout, items, 0)
    if attribute(node, "new_axis"):
        stack = _shaped(g, items.data, [_length(g, node, layout, items), *sizes])
        return g.movedim(layout.restored(g, stack, 1), 0, attribute(node, "axis"))
    total = g.ReduceSum(g.Gather(items.table, 1, axis=1), [0], outputs=Type(DType.INT64, (1,)))
    return layout.restored(g, _shaped(g, items.data, [total, *sizes[1:]]))


def _shaped(g: Builder, data: Value, sizes: Sequence[Size | Value]) -> Value:
    dims = g.known_dims([None if isinstance(size, Value) else size for size in sizes])
    return g.Reshape(data, sizes, allowzero=1, outputs=Type(data.dtype, dims))


def _length(g: Builder, node: ir.Node, layout: _Layout, items: _Packed) -> Value:
    return g.Gather(g.Shape(items.table), 0)


# Each takes the builder, the node, the list's layout, and the node's operands with the list packed.
_RULES: dict[str, Callable[..., _Packed | Value]] = {
    "ConcatFromSequence": _join,
    "Identity": lambda g, node, layout, items: items,
    "SequenceAt": _at,
    "SequenceConstruct": _pack,
    "SequenceEmpty": _pack,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
    "SplitToSequence": _unbind,
}
PACKED_OPERATORS = frozenset(_RULES) - {"Identity"}
