"""The rewrite driver: rules indexed by their root operator, applied from a worklist."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir

from fx2onnx.builder import Builder, Type, Value, inputs_of, origin_of, outputs_of
from fx2onnx.builder.emitter import ORIGIN
from fx2onnx.builder.sizes import UnknownSize
from fx2onnx.core.onnx_graph import attributes_of, nodes_inside, nodes_of
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.rewriter.matching import is_rewritable, is_used, known_from_inputs, result_of
from fx2onnx.passes.rewriter.provenance import Outcome, record

# What replaces each of a node's outputs. None stands for one that nothing reads.
Replacement: TypeAlias = Value | Sequence[Value | None]
# Returns None to decline. What it emits has the node's origin, unless it sets `g.origin`.
Rule: TypeAlias = Callable[[Builder, ir.Node], Replacement | None]
_AnyRule = TypeVar("_AnyRule", bound=Rule)

_MOST_REWRITES_PER_NODE = 50


class Rules:
    """A set of rules. A pass makes one, and adds to it with `@rules.rewrites("Transpose")`."""

    def __init__(self, *others: "Rules") -> None:
        self.by_root: defaultdict[str, list[Rule]] = defaultdict(list)
        for other in others:
            for op_type, rules in other.by_root.items():
                self.by_root[op_type] += rules

    def rewrites(self, *op_types: str) -> Callable[[_AnyRule], _AnyRule]:
        """A decorator that adds a rule, to be tried on each node of these operators."""

        def register(rule: _AnyRule) -> _AnyRule:
            for op_type in op_types:
                self.by_root[op_type].append(rule)
            return rule

        return register

    def __call__(self, g: Builder) -> Counter[str]:
        """Rewrites the model, subgraphs included, until no rule applies. Counts each rule's uses."""
        queue = deque(nodes_of(g.model.graph))
        waiting = set(queue)
        budget, applied = _MOST_REWRITES_PER_NODE * len(queue), Counter[str]()
        while queue:
            node = queue.popleft()
            waiting.remove(node)
            if node.op_type not in self.by_root or node.graph is None or not is_rewritable(node):
                continue
            if (change := self._rewrite(g, node)) is not None:
                rule, touched = change
                fresh = [other for other in dict.fromkeys(touched) if other not in waiting]
                queue.extendleft(reversed(fresh))
                waiting.update(fresh)
                applied[rule] += 1
                if (budget := budget - 1) < 0:
                    raise RuntimeError(f"rewrite rules undo each other: {applied.most_common(3)}")
        return applied

    def _rewrite(self, g: Builder, node: ir.Node) -> tuple[str, list[ir.Node]] | None:
        """Applies the first rule that accepts. Returns its name, and the nodes worth another look."""
        with emitting_before(g, node):
            for rule in self.by_root[node.op_type]:
                try:
                    result = rule(g, node)
                except UnknownSize:
                    continue
                if result is not None:
                    consumers = [user for value in node.outputs for user in value.consumers()]
                    inputs = inputs_of(node)
                    replace_node(g, node, result, rule.__name__)
                    sole_consumers = [x.consumers()[0] for x in inputs if x and x.use_count == 1]
                    return rule.__name__, g.emitted + sole_consumers + consumers
        if g.emitted:
            remove_if_unused(g.emitted)
        return None


@contextmanager
def emitting_before(g: Builder, node: ir.Node) -> Iterator[None]:
    """Points the builder just before a node. New nodes take its origin, and can read its inputs' sizes."""
    assert isinstance(node.graph, ir.Graph)
    g.graph, g.insert_before, g.origin = node.graph, node, origin_of(node)
    g.emitted.clear()
    with g.sizes.scope(near=inputs_of(node)):
        yield


def emit_like(g: Builder, node: ir.Node, *inputs: Value | None, **changes: object) -> Any:
    """The same operator on other inputs. `outputs` or attributes may be changed too."""
    return g.op(node.op_type, *inputs, **{"outputs": result_of(node).typed, **attributes_of(node), **changes})


def replace_node(g: Builder, node: ir.Node, replacement: Replacement, rule: str) -> None:
    """Rewires the node's consumers, removes what is left unused, and notes which rule did it.

    The builder must be emitting before the node.
    """
    values = [replacement] if isinstance(replacement, Value) else replacement
    created = set(g.emitted)
    for old, new in zip(outputs_of(node), values, strict=True):
        if new is None:
            continue
        if (old.dtype, old.rank) != (new.dtype, new.rank):
            raise TypeError(f"{rule} replaced {old.typed} with {new.typed}")
        if new.producer() in created:
            new.retype(_most_precise(g, old.typed, new.typed))
            new.content = new.content or old.content
        replace_value(g, old, new)
    record(g.model, remove_if_unused(g.emitted), rule, "unused")
    for emitted in g.emitted:
        tag_with_rule(emitted, rule)
    inside = nodes_inside(node)
    outcome, into = _outcome(next(filter(None, values), None), created)
    record(g.model, remove_if_unused([node]), rule, outcome, into)
    if outcome != "same as":
        record(g.model, inside, rule, "unused")
    g.on_rewrite(rule, origin_of(node))


def _outcome(replacement: Value | None, created: Container[ir.Node]) -> tuple[Outcome, str]:
    if replacement is None:
        return "unused", ""
    if replacement.const_value is not None:
        return "folded into a constant", ""
    if (producer := replacement.producer()) is None:
        return "same as", replacement.name if replacement.name and not replacement.name.startswith(
            "%"
        ) else "a carried value"
    return "folded into" if producer in created else "same as", origin_of(producer).step


def tag_with_rule(node: ir.Node, rule: str) -> None:
    """Notes in the node's origin that the rule made or moved it."""
    origin = origin_of(node)
    if rule not in origin.passes:
        ORIGIN.set(node, replace(origin, passes=(*origin.passes, rule)))


def replace_value(g: Builder, old: Value, new: Value) -> None:
    """Makes every consumer of `old` read `new`. The builder must be emitting in the graph of `old`."""
    for user, index in old.uses():
        user.replace_input_with(index, new)
    if old.is_graph_output():
        typed = _most_precise(g, old.typed, new.typed)
        if not can_be_output(new, g.graph):
            new = g.Identity(new, outputs=typed)
        new.retype(typed)
        g.graph.outputs[g.graph.outputs.index(old)] = new


def can_be_output(value: Value, graph: ir.Graph) -> bool:
    """Whether the value can become an output: it must be made in this graph, and not be an output yet."""
    producer = value.producer()
    return producer is not None and producer.graph is graph and not value.is_graph_output()


def remove_if_unused(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Removes those of the nodes that nothing reads, and then whatever only they read. Returns them all."""
    waiting, removed = list(nodes), []
    while waiting:
        node = waiting.pop()
        # A node without outputs is there for its effect.
        if node.graph is None or not node.outputs or any(map(is_used, outputs_of(node))):
            continue
        for dead in (*nodes_inside(node), node):
            waiting += (producer for value in dead.inputs if value and (producer := value.producer()))
            dead.resize_inputs(0)
            assert dead.graph is not None
            dead.graph.remove(dead)
            removed.append(dead)
    return removed


def _most_precise(g: Builder, old: Type, new: Type) -> Type:
    """Of two true types, each size as a number if possible, or else in terms of the inputs."""
    if old == new:
        return old
    dims = (
        min(pair, key=lambda d: (not is_static(d), not known_from_inputs(g, [d])))
        for pair in zip(old.dims, new.dims)
    )
    return replace(old, dims=tuple(dims))
