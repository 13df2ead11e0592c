"""The table of expansions, and the driver that applies those which an export needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from fx2onnx.builder import Builder, Value, origin_of, outputs_of
from fx2onnx.builder.metadata import CHECK
from fx2onnx.builder.sizes import UnknownSize
from fx2onnx.core.onnx_graph import nodes_of
from fx2onnx.passes.rewriter.driver import Rule, emitting_before, replace_node
from fx2onnx.passes.rewriter.matching import is_rewritable, is_used
from fx2onnx.targets.target import EVERY_OPERATOR


@dataclass(frozen=True)
class Expansion:
    """Something that an opset or a target may lack, and the rule that does without it."""

    op_type: str  # or `EVERY_OPERATOR`
    feature: str  # empty for the operator as a whole
    since: int  # the first opset that has it
    is_used_by: Callable[[ir.Node], object]
    rule: Rule
    is_workaround: bool = False
    is_limit: bool = False  # the rule always declines

    @property
    def name(self) -> str:
        """The name by which a target lists it as unsupported, such as `Trilu` or `Reshape.allowzero`."""
        return f"{self.op_type}.{self.feature}" if self.feature else self.op_type


EXPANSIONS: list[Expansion] = []


def expands(
    *op_types: str, since: int = 1, feature: str = "", when: Callable[[ir.Node], object] = lambda node: True
) -> Callable[[Rule], Rule]:
    """A decorator that adds an expansion: of the operators, or of a feature that a node uses `when` true.

    The rule may emit what needs expanding in turn. If it declines, the export is refused.
    """

    def register(rule: Rule) -> Rule:
        EXPANSIONS.extend(Expansion(op_type, feature, since, when, rule) for op_type in op_types)
        return rule

    return register


def limit(*op_types: str, feature: str, when: Callable[[ir.Node], object]) -> None:
    """Names a feature that has no expansion, so that an export for a target which lacks it is refused."""
    EXPANSIONS.extend(Expansion(op, feature, 1, when, lambda g, node: None, is_limit=True) for op in op_types)


def works_around(
    *op_types: str, feature: str, when: Callable[[ir.Node], object] = lambda node: True
) -> Callable[[Rule], Rule]:
    """A decorator that adds an expansion which may emit the operator again, with what sets it right.

    It is not applied to its own nodes, and waits for legalization, after which no pass can undo it.
    """

    def register(rule: Rule) -> Rule:
        def applies(node: ir.Node) -> object:
            return is_rewritable(node) and rule.__name__ not in origin_of(node).passes and when(node)

        EXPANSIONS.extend(Expansion(op_type, feature, 1, applies, rule, True) for op_type in op_types)
        return rule

    return register


def unsupported_nodes(g: Builder, with_workarounds: bool = True) -> Iterator[tuple[ir.Node, Expansion]]:
    """Each node that the opset or the target lacks or avoids, and why. What replaces one is visited too."""
    needed: dict[str, list[Expansion]] = {}
    for expansion in EXPANSIONS:
        is_lacking = g.opset < expansion.since or g.target.avoids(expansion.name)
        if is_lacking and (with_workarounds or not expansion.is_workaround):
            needed.setdefault(expansion.op_type, []).append(expansion)
    waiting = nodes_of(g.model.graph)[::-1] if needed else []
    while waiting:
        node = waiting.pop()
        candidates = [*needed.get(EVERY_OPERATOR, ()), *needed.get(node.op_type, ())]
        if not candidates or node.domain or not is_live(node):
            continue
        if found := next((e for e in candidates if e.is_used_by(node)), None):
            yield node, found
            if node.graph is None:
                waiting += reversed(g.emitted)


def apply_expansions(g: Builder, with_workarounds: bool = True) -> bool:
    """Expands each unsupported node whose rule accepts it. Returns whether there was any."""
    has_expanded = False
    for node, expansion in unsupported_nodes(g, with_workarounds):
        with emitting_before(g, node):
            try:
                result = expansion.rule(g, node)
            except UnknownSize:
                result = None
            if result is None:
                continue
            if (message := CHECK.get(node)) is not None:
                assert isinstance(result, Value)
                CHECK.set(result.producer(), message)  # type: ignore[arg-type]
            replace_node(g, node, result, expansion.rule.__name__)
            has_expanded = True
    return has_expanded


def is_live(node: ir.Node) -> bool:
    """Whether the node is in the graph and is read. Verification follows values with nodes that are not."""
    return node.graph is not None and any(map(is_used, outputs_of(node)))
