"""The rewrite driver: rules indexed by their root operator, applied from a worklist."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

import onnx_ir as ir

from fx2onnx.builder import Builder, Value, inputs_of, origin_of, outputs_of
from fx2onnx.builder.sizes import CHECK, UnknownSize

# Returns what replaces the node's outputs, or None to decline.
Rule: TypeAlias = Callable[[Builder, ir.Node], Value | Sequence[Value] | None]

_MOST_REWRITES_PER_NODE = 50


class Rules:
    """A set of rules. A pass makes one, and adds to it with `@rules.rewrites("Transpose")`."""

    def __init__(self, *others: "Rules") -> None:
        self.by_root: defaultdict[str, list[Rule]] = defaultdict(list)
        for other in others:
            for op_type, rules in other.by_root.items():
                self.by_root[op_type] += rules

    def rewrites(self, *op_types: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for op_type in op_types:
                self.by_root[op_type].append(rule)
            return rule

        return register

    def __call__(self, g: Builder) -> Counter[str]:
        """Rewrites the builder's model, subgraphs included, until no rule applies. Counts each rule's uses."""
        waiting = deque(g.model.graph.all_nodes())
        budget, applied = _MOST_REWRITES_PER_NODE * len(waiting), Counter[str]()
        while waiting:
            node = waiting.popleft()
            if node.graph is None or node.domain or CHECK in node.meta:
                continue
            for rule in self.by_root.get(node.op_type, ()):
                if (touched := _apply(g, rule, node)) is not None:
                    waiting.extendleft(reversed(touched))
                    applied[rule.__name__] += 1
                    if (budget := budget - 1) < 0:
                        raise RuntimeError(f"rewrite rules undo each other: {applied.most_common(3)}")
                    break
        return applied


def produced_by(value: Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes the value, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    if node is None or node.op_type not in op_types or node.domain or CHECK in node.meta:
        return None
    return node


def is_used_once(value: Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


@contextmanager
def emitting_before(g: Builder, node: ir.Node, reason: str) -> Iterator[None]:
    """Points the builder just before a node. New nodes take its origin, and can read its inputs' sizes."""
    assert isinstance(node.graph, ir.Graph)
    origin = origin_of(node)
    g.graph, g.insert_before = node.graph, node
    g.origin = replace(origin, passes=(*origin.passes, reason))
    g.emitted.clear()
    with g.sizes.scope():
        for value in inputs_of(node):
            if value is not None:
                g.sizes.observe(value)
        yield


def replace_value(g: Builder, old: Value, new: Value) -> None:
    """Makes every reader of `old` read `new`. The builder must be emitting before the producer of `old`."""
    for user, index in old.uses():
        user.replace_input_with(index, new)
    if old.is_graph_output():
        producer = new.producer()
        if producer is None or producer.graph is not g.graph or new.is_graph_output():
            new = g.Identity(new, outputs=old.typed)
        new.retype(old.typed)
        g.graph.outputs[g.graph.outputs.index(old)] = new


def remove_if_unused(nodes: Iterable[ir.Node]) -> None:
    """Removes those of the nodes that nothing reads, and then whatever only they read."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node.graph is None or any(value.uses() or value.is_graph_output() for value in node.outputs):
            continue
        inner = [n for graph in subgraphs_of(node) for n in graph.all_nodes()]
        for dead in (*inner, node):
            waiting += (producer for value in dead.inputs if value and (producer := value.producer()))
            for index in range(len(dead.inputs)):
                dead.replace_input_with(index, None)
        for dead in (*inner, node):
            assert dead.graph is not None
            dead.graph.remove(dead)


def _apply(g: Builder, rule: Rule, node: ir.Node) -> list[ir.Node] | None:
    """Tries one rule. Returns the nodes that are worth another look, or None if it declined."""
    with emitting_before(g, node, rule.__name__):
        try:
            result = rule(g, node)
        except UnknownSize:
            result = None
        if result is None:
            remove_if_unused(g.emitted)
            return None
        created = list(g.emitted)
        readers = [user for value in node.outputs for user in value.consumers()]
        for old, new in zip(outputs_of(node), [result] if isinstance(result, Value) else result, strict=True):
            if (old.dtype, old.rank) != (new.dtype, new.rank):
                raise TypeError(f"{rule.__name__} replaced {old.typed} with {new.typed}")
            if new.producer() in created:
                new.retype(old.typed)
                new.content = new.content or old.content
            replace_value(g, old, new)
    remove_if_unused([*created, node])
    return created + readers
