"""Builds the ONNX graph, and finds each operation's share of it before and after the passes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from torch import fx

from fx2onnx.builder import Builder, origin_of
from fx2onnx.capture.inputs.source import Source
from fx2onnx.capture.provenance.call_log import CallLog
from fx2onnx.capture.provenance.operations import TracedOperation
from fx2onnx.core.errors import Problem, UnsupportedError
from fx2onnx.core.fx_graph import with_inner_nodes
from fx2onnx.explanation.records import OnnxNode, Outcome, is_readable
from fx2onnx.passes.rewriter.provenance import RemovalRecord, history_of
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.pipeline.naming import name_values
from fx2onnx.pipeline.options import Options
from fx2onnx.pipeline.stages import Observer, convert

_TORCH_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}
_LONGEST_LITERAL = 4
_NO_NODE = "needs no node: its result is a constant, or is at hand already"


class Build(Observer):
    """Watches an export. If an operator blocks it, `model` stays as the lowerings emitted it."""

    conversion: Conversion
    model: ir.Model
    emitted: list[tuple[str, str]]  # the step and the operator of each node, before any pass

    def lowered(self, conversion: Conversion, model: ir.Model, values: Mapping[fx.Node, Any]) -> None:
        self.conversion, self.model = conversion, model
        self.emitted = [(origin_of(n).step, n.op_type) for n in model.graph.all_nodes() if _is_real(n)]

    def run(self, source: Source, options: Options, call_log: CallLog) -> tuple[Problem, ...]:
        """Exports as far as it can. Returns the operators that block the export."""
        try:
            self.model = convert(source, options, observer=self, call_log=call_log).model
        except UnsupportedError as error:
            name_values(self.conversion, Builder(self.model))
            return error.problems
        return ()


def outcomes_of(build: Build, operations: Sequence[TracedOperation]) -> dict[TracedOperation, Outcome]:
    # A branch's or loop's own operations come after it, and so take their nodes from it.
    owners = {node.name: operation for operation in operations for node in with_inner_nodes(operation.nodes)}
    lowered, nodes, blockers = defaultdict(list), defaultdict(list), {}
    rules = defaultdict[TracedOperation | None, list[str]](list)
    for step, op_type in build.emitted:
        lowered[owners.get(step)].append(op_type)
    for position, node in enumerate(build.model.graph.all_nodes()):
        origin = origin_of(node)
        owner = owners.get(origin.step)
        if _is_real(node):
            nodes[owner].append(_described(node, position))
            rules[owner] += origin.passes
        else:
            blockers[owner] = node.meta["failure"].problem.remedy

    stories = _Stories(build.model, owners, operations)

    def outcome(operation: TracedOperation) -> Outcome:
        story = stories.of(operation, bool(nodes[operation]), rules[operation])
        blocker = blockers.get(operation, "")
        if not (lowered[operation] or story or blocker):
            story = (_NO_NODE,)
        return Outcome(tuple(lowered[operation]), tuple(nodes[operation]), story, blocker)

    return {operation: outcome(operation) for operation in operations}


class _Stories:
    """What the passes did, told of whole operations, where the history knows only traced nodes."""

    def __init__(
        self, model: ir.Model, owners: dict[str, TracedOperation], operations: Sequence[TracedOperation]
    ) -> None:
        self._owners = owners
        self._sizes = Counter(operation.location.module for operation in operations)
        alive = {origin_of(node).step for node in model.graph.all_nodes()}
        history = {step: fate for step, fate in history_of(model).items() if step in owners}
        gone = {step: fate for step, fate in history.items() if step not in alive}
        self._fates: defaultdict[TracedOperation, list[RemovalRecord]] = defaultdict(list)
        self._absorbed: defaultdict[TracedOperation, list[str]] = defaultdict(list)
        for step, fate in history.items():
            owner, heir = owners[step], owners.get(_last_heir(fate, gone))
            if heir is not owner:
                self._fates[owner].append(
                    RemovalRecord(step, fate.rule, fate.outcome, _last_heir(fate, gone))
                )
                if heir is not None and fate.outcome == "folded into":
                    self._absorbed[heir].append(self._label(owner))

    def of(self, operation: TracedOperation, has_nodes: bool, rules: Sequence[str]) -> tuple[str, ...]:
        told = []
        fates = self._fates[operation]
        # Most expansions leave a step unused, which says nothing of the operation.
        for fate in [fate for fate in fates if fate.outcome != "unused"] or ([] if has_nodes else fates):
            into = self._label(self._owners[fate.into]) if fate.into in self._owners else fate.into
            told.append(f"{'partly ' * has_nodes}{fate.outcome} {into}".strip() + f" ({fate.rule})")
        if absorbed := self._absorbed[operation]:
            told.append(f"absorbs {', '.join(dict.fromkeys(absorbed))}")
        if rules:
            told.append(f"rewritten by {', '.join(dict.fromkeys(rules))}")
        return tuple(dict.fromkeys(told))

    def _label(self, operation: TracedOperation) -> str:
        module = operation.location.module
        return module if module and self._sizes[module] == 1 else operation.full_name


def _last_heir(fate: RemovalRecord, gone: dict[str, RemovalRecord]) -> str:
    """What a step went into may have gone into another since."""
    seen, into = {fate.step}, fate.into
    while into in gone and into not in seen and gone[into].into:
        seen.add(into)
        into = gone[into].into
    return into


def _is_real(node: ir.Node) -> bool:
    return "failure" not in node.meta


def _described(node: ir.Node, position: int) -> OnnxNode:
    outputs = {value.name or "": _type_of(value) for value in node.outputs}
    return OnnxNode(
        position, node.op_type, tuple(map(_operand, node.inputs)), outputs, dict(_attributes(node))
    )


def _operand(value: ir.Value | None) -> str:
    """A small literal is shown for what it is. Weights are never read."""
    if value is None:
        return "None"
    literal = value.const_value
    if isinstance(literal, ir.Tensor) and "name" not in value.meta and literal.size <= _LONGEST_LITERAL:
        numbers = ", ".join(map(str, literal.numpy().ravel()))
        return f"[{numbers}]" if literal.shape else numbers
    return value.name or ""


def _attributes(node: ir.Node) -> Iterator[tuple[str, str]]:
    for name, attribute in node.attributes.items():
        value = attribute.value
        if isinstance(value, float):
            yield name, f"{value:.7g}"
        elif isinstance(value, (int, str, tuple, list)):
            yield name, str(list(value) if isinstance(value, tuple) else value)


def _type_of(value: ir.Value) -> str:
    if value.dtype is None:
        return ""
    dtype = _TORCH_NAMES.get(value.dtype.name, value.dtype.name.lower())
    sizes = ", ".join(size if is_readable(size) else "?" for size in map(str, value.shape or ()))
    tensor = dtype if value.shape is None else f"{dtype}[{sizes}]"
    return f"list of {tensor}" if isinstance(value.type, ir.SequenceType) else tensor
