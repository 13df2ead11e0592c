"""Watches an export, and finds each operation's ONNX nodes before and after the passes."""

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
from fx2onnx.pipeline.quantization.report import QuantizationReport
from fx2onnx.pipeline.quantizing import quantized_export
from fx2onnx.pipeline.stages import Observer, convert

_TORCH_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}
_LONGEST_LITERAL = 4
_NO_NODE = "needs no node: its result is a constant, or is at hand already"


class ExportRecorder(Observer):
    """Records the graph of an export. If an operator blocks the export, `model` stays as it was lowered."""

    conversion: Conversion
    model: ir.Model
    emitted: list[tuple[str, str]]  # the step and the operator of each node, before any pass
    quantization: QuantizationReport | None = None

    def lowered(self, conversion: Conversion, model: ir.Model, values: Mapping[fx.Node, Any]) -> None:
        """Notes the nodes that the lowerings emitted."""
        self.conversion, self.model = conversion, model
        self.emitted = [(origin_of(n).step, n.op_type) for n in model.graph.all_nodes() if _is_real(n)]

    def run(
        self, source: Source, options: Options, call_log: CallLog, calibration: Any
    ) -> tuple[Problem, ...]:
        """Exports as far as possible. Returns the problems that block the export."""
        try:
            converted = convert(source, options, observer=self, call_log=call_log)
        except UnsupportedError as error:
            name_values(self.conversion, Builder(self.model))
            return error.problems
        if options.quantize:
            converted = quantized_export(converted, calibration, measures=True)
            quantized = converted.conversion.quantized
            self.quantization = quantized.report if quantized else None
        self.model = converted.model
        return ()


def outcomes_of(
    recorder: ExportRecorder, operations: Sequence[TracedOperation]
) -> dict[TracedOperation, Outcome]:
    """What each operation became in ONNX."""
    # A branch's or loop's own operations come after it, and so take their nodes from it.
    owners = {node.name: operation for operation in operations for node in with_inner_nodes(operation.nodes)}
    lowered, nodes, blockers = defaultdict(list), defaultdict(list), {}
    rules = defaultdict[TracedOperation | None, list[str]](list)
    for step, op_type in recorder.emitted:
        lowered[owners.get(step)].append(op_type)
    for position, node in enumerate(recorder.model.graph.all_nodes()):
        origin = origin_of(node)
        owner = owners.get(origin.step)
        if _is_real(node):
            nodes[owner].append(_described(node, position))
            rules[owner] += origin.passes
        else:
            blockers[owner] = node.meta["failure"].problem.remedy

    history = _PassHistory(recorder.model, owners, operations)
    layers = recorder.quantization.layers if recorder.quantization else ()
    quantized = defaultdict[TracedOperation | None, list[str]](list)
    for layer in layers:
        for owner in dict.fromkeys(map(owners.get, layer.steps)):
            quantized[owner].append(layer.outcome)

    def outcome(operation: TracedOperation) -> Outcome:
        phrases = history.of(operation, bool(nodes[operation]), rules[operation])
        phrases += tuple(quantized[operation])
        blocker = blockers.get(operation, "")
        if not (lowered[operation] or phrases or blocker):
            phrases = (_NO_NODE,)
        return Outcome(tuple(lowered[operation]), tuple(nodes[operation]), phrases, blocker)

    return {operation: outcome(operation) for operation in operations}


class _PassHistory:
    """What the passes did to each operation, gathered from the removal records of its traced nodes."""

    def __init__(
        self, model: ir.Model, owners: dict[str, TracedOperation], operations: Sequence[TracedOperation]
    ) -> None:
        self._owners = owners
        self._sizes = Counter(operation.location.module for operation in operations)
        alive = {origin_of(node).step for node in model.graph.all_nodes()}
        history = {step: removal for step, removal in history_of(model).items() if step in owners}
        gone = {step: removal for step, removal in history.items() if step not in alive}
        self._removals: defaultdict[TracedOperation, list[RemovalRecord]] = defaultdict(list)
        self._absorbed: defaultdict[TracedOperation, list[str]] = defaultdict(list)
        for step, removal in history.items():
            owner, replacement = owners[step], owners.get(_final_replacement(removal, gone))
            if replacement is not owner:
                self._removals[owner].append(
                    RemovalRecord(step, removal.rule, removal.outcome, _final_replacement(removal, gone))
                )
                if replacement is not None and removal.outcome == "folded into":
                    self._absorbed[replacement].append(self._label(owner))

    def of(self, operation: TracedOperation, has_nodes: bool, rules: Sequence[str]) -> tuple[str, ...]:
        """The phrases for one operation, such as "folded into conv1 (fuse_batch_norm)"."""
        phrases = []
        removals = self._removals[operation]
        # Most decompositions leave a step unused, which says nothing of the operation.
        for removal in [removal for removal in removals if removal.outcome != "unused"] or (
            [] if has_nodes else removals
        ):
            into = self._label(self._owners[removal.into]) if removal.into in self._owners else removal.into
            outcome = f"partly {removal.outcome}" if has_nodes else removal.outcome
            phrases.append(f"{outcome} {into}".strip() + f" ({removal.rule})")
        if absorbed := self._absorbed[operation]:
            phrases.append(f"absorbs {', '.join(dict.fromkeys(absorbed))}")
        if rules:
            phrases.append(f"rewritten by {', '.join(dict.fromkeys(rules))}")
        return tuple(dict.fromkeys(phrases))

    def _label(self, operation: TracedOperation) -> str:
        module = operation.location.module
        return module if module and self._sizes[module] == 1 else operation.full_name


def _final_replacement(removal: RemovalRecord, gone: dict[str, RemovalRecord]) -> str:
    """The step that finally replaced a removed one, since a replacement may be replaced in turn."""
    seen, into = {removal.step}, removal.into
    while into in gone and into not in seen and gone[into].into:
        seen.add(into)
        into = gone[into].into
    return into


def _is_real(node: ir.Node) -> bool:
    """Whether the node is more than the placeholder of an operator that could not be lowered."""
    return "failure" not in node.meta


def _described(node: ir.Node, position: int) -> OnnxNode:
    outputs = {value.name or "": _type_of(value) for value in node.outputs}
    return OnnxNode(
        position, node.op_type, tuple(map(_operand, node.inputs)), outputs, dict(_attributes(node))
    )


def _operand(value: ir.Value | None) -> str:
    """An operand as text: a small literal by its value, anything else by name. Weights are never read."""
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
