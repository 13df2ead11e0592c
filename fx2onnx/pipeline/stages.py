"""From a model to a finished ONNX model: capture, interpretation, passes and names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import onnx_ir as ir

from fx2onnx import decompositions, passes  # noqa: F401
from fx2onnx.builder import Builder, empty_model
from fx2onnx.builder.fragments import unseal_fragments
from fx2onnx.capture.driver import Captured, RetraceHints, capture
from fx2onnx.capture.environment.patches import without_garbage_collection
from fx2onnx.capture.inputs.source import Source
from fx2onnx.capture.provenance.call_log import CallLog
from fx2onnx.capture.provenance.intermediates import add_intermediates, call_log_for, choices_of
from fx2onnx.core.errors import InputError, Problem, WarningKind, brief
from fx2onnx.core.fx_graph import name_nodes_apart
from fx2onnx.core.onnx_graph import subgraphs_of
from fx2onnx.core.signature import Output, Signature, State, name_of
from fx2onnx.core.symbolic import NeedsStaticSize
from fx2onnx.core.warning import distinct
from fx2onnx.interpreter import Interpreter
from fx2onnx.interpreter.failures import Failure, failures_in, report
from fx2onnx.interpreter.weights import Replacements, weights_without_data
from fx2onnx.lowering import LOWERINGS
from fx2onnx.passes.legalize.naming import UniqueNames, name_everything
from fx2onnx.pipeline.options import Options
from fx2onnx.targets.onnxruntime import newest_runnable_opset

T = TypeVar("T")
TARGET_KEY = "fx2onnx.target"
_TRAINING = Problem(
    "The model is in training mode, so dropout and batch statistics are exported.",
    None,
    "Call model.eval().",
    WarningKind.TRAINING,
)


class SizesMustBeStatic(Exception):
    """An operator needs sizes that the user left us free to fix."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


@dataclass
class Conversion:
    """All that it takes to build the ONNX model, also a second time, with other weights."""

    source: Source
    signature: Signature
    captured: Captured
    options: Options
    weights: Replacements = field(default_factory=dict)  # in place of the model's own
    warnings: list[Problem] = field(default_factory=list)

    def __post_init__(self) -> None:
        # The model's next eager call overwrites these, so they are the only weights that are copied.
        self._initial_state = {u.name: u.initial.detach().clone() for u in self.captured.updates}
        self._is_training = self.source.is_training()
        self._complete_signature()

    @property
    def replacements(self) -> Replacements:
        """By name, every tensor that the graph has in place of the model's own."""
        return {**self._initial_state, **self.weights}

    def has_warning(self, *kinds: WarningKind) -> bool:
        """Whether a warning is of one of these kinds. One that has no kind may be of any."""
        return any(problem.kind in (*kinds, None) for problem in self.warnings)

    def to_onnx(self) -> ir.Model:
        return self.finish(*self.interpret())

    def finish(self, model: ir.Model, interpreter: Interpreter) -> ir.Model:
        passes.remove_dead_code(model)
        self.warnings = []
        self.add_warnings(*([_TRAINING] if self._is_training else []), *self.captured.warnings)
        self.add_warnings(*interpreter.warnings)
        if failures := failures_in(model):
            self._raise(failures)
        if self.weights:
            self._require_data(model)
        self.add_warnings(*self._state_warnings(model, interpreter))
        if self.options.optimize:
            passes.optimize(model, self.options.target)
        self.add_warnings(*passes.legalize_dtypes(model, self.options.native_dtypes))
        unseal_fragments(model)
        self.name(model)
        model = self.options.extensions.run_passes(model)
        passes.check_nesting(model.graph)
        return model

    def add_warnings(self, *problems: Problem) -> None:
        unexpected = (problem for problem in problems if problem.kind not in self.options.expected_warnings)
        self.warnings = distinct([*self.warnings, *unexpected])

    def interpret(self) -> tuple[ir.Model, Interpreter]:
        """The graph as the lowerings emit it."""
        model = empty_model(self.options.opset)
        model.metadata_props[TARGET_KEY] = self.options.target
        interpreter = Interpreter(self.captured, Builder(model, self.options.target), LOWERINGS)
        interpreter.replaced_weights = self.replacements
        interpreter.custom_lowerings = self.options.extensions.lowerings
        interpreter.lower(self.signature.inputs, self.options.state_as_inputs)
        if (
            self.options.opset_version is None
            and (opset := newest_runnable_opset(model)) < self.options.opset
        ):
            self.options = replace(self.options, opset_version=opset)
            return self.interpret()
        return model, interpreter

    def name(self, model: ir.Model) -> None:
        name_everything(model, [output.name for output in self.signature.graph_outputs])
        for value in model.graph.outputs:
            _name_axes(value, self.options.dynamic_axes.get(value.name or ""))

    def _complete_signature(self) -> None:
        signature, captured, given = self.signature, self.captured, self.options.output_names
        for entry in signature.inputs:
            captured.sizes.update(entry)
        wanted = [
            *map(name_of, captured.result_paths),
            *(f"{update.name}.next" for update in captured.updates),
        ]
        if len(given) > len(wanted):
            raise InputError(
                f"There are {len(given)} output_names for {len(wanted)} outputs. Give at most one each."
            )
        input_names = [entry.name for entry in signature.inputs]
        inner = [intermediate.name for intermediate in captured.intermediates]
        chosen = inner if isinstance(self.options.intermediates, Mapping) else []
        if clash := next((name for name in (*given, *chosen) if name in input_names), None):
            raise InputError(f"An input is called {clash!r} already. Give the output another name.")
        unique = UniqueNames([*input_names, *given, *chosen])
        states = [unique.claim(update.name) for update in captured.updates]
        names = [*given, *map(unique.claim, wanted[len(given) :]), *(chosen or map(unique.claim, inner))]
        if unknown := [name for name in self.options.dynamic_axes if name not in (*input_names, *names)]:
            raise InputError(
                f"dynamic_axes names {unknown[0]!r}, which is no input or output. "
                f"Use one of {brief([*input_names, *names])}, or set input_names and output_names."
            )
        results = captured.graph.output_node().args[0]
        outputs = [Output(name, node.meta["type"].dtype.is_complex) for name, node in zip(names, results)]  # type: ignore[arg-type, union-attr]
        count = len(captured.result_paths)
        signature.outputs = outputs[:count]
        signature.state = [
            State(name, self._initial_state[update.name], output, self.options.state_as_inputs)
            for name, update, output in zip(states, captured.updates, outputs[count:])
        ]
        signature.intermediates = outputs[len(wanted) :]

    def _raise(self, failures: list[Failure]) -> None:
        fixable = set()
        for failure in failures:
            cause: BaseException | None = failure.cause
            while cause is not None and not isinstance(cause, NeedsStaticSize):
                cause = cause.__cause__
            fixable |= self.captured.sizes.optional_names(cause.expr) if cause else set()
        if fixable:
            raise SizesMustBeStatic(fixable)
        raise report(failures, self.source.name, self.options.opset)

    def _require_data(self, model: ir.Model) -> None:
        """A graph whose weights are replaced must take all their values from the replacements."""
        if absent := weights_without_data(model):
            names = ", ".join(absent)
            what = f"{len(absent)} tensor(s) on the meta device are not among the weights given: {names}"
            remedy = "Check their names. Create buffers that are not persistent on the CPU."
            raise InputError.of(Problem(what, None, remedy))
        for node in self.captured.graph.find_nodes(op="get_attr", sort=False):
            if (weight := node.meta["weight"]).is_baked_in and weight.name in self.weights:
                what = f"The model's Python reads the value of {weight.name}, so it cannot be replaced"
                raise InputError.of(Problem(what, None, "Load it into the model, and export again."))

    def _state_warnings(self, model: ir.Model, interpreter: Interpreter) -> list[Problem]:
        if self.options.state_as_inputs or not self.captured.updates:
            return []
        read = _sources_of(list(model.graph.outputs[: len(self.signature.outputs)]))
        state = [update for update in self.captured.updates if update.name not in self.captured.caches]
        names = [update.name for update in state if interpreter.env[update.before] in read]
        what = f"The result depends on {', '.join(names)}, which forward updates."
        what += " Every run starts from today's value."
        remedy = "To carry it from call to call, pass state_as_inputs=True."
        return [Problem(what, None, remedy, WarningKind.STATE)] if names else []


def convert(
    source: Source,
    options: Options,
    weights: Replacements,
    build: Callable[[Conversion], T],
    call_log: CallLog | None = None,
) -> T:
    """Traces the model and builds on it, again with fewer dynamic sizes if an operator needs that."""
    hints, choices = RetraceHints(), choices_of(options.intermediates)
    call_log = call_log or call_log_for(choices)
    custom = options.extensions.operators()
    with without_garbage_collection():
        while True:
            signature = source.signature(options.dynamic_shapes, options.dynamic_axes, options.input_names)
            captured = capture(source, signature, hints, options.state_as_inputs, custom, call_log)
            if call_log and choices:
                captured.intermediates = add_intermediates(call_log, choices)
            name_nodes_apart(captured.graph)
            try:
                return build(Conversion(source, signature, captured, options, weights))
            except SizesMustBeStatic as needed:
                hints.static_dimensions |= needed.names


def _sources_of(waiting: list[ir.Value]) -> set[ir.Value]:
    found: set[ir.Value] = set()
    while waiting:
        value = waiting.pop()
        if value not in found and (node := value.producer()) is not None:
            waiting += [source for source in node.inputs if source is not None]
            waiting += [result for graph in subgraphs_of(node) for result in graph.outputs]
        found.add(value)
    return found


def _name_axes(output: ir.Value, axes: object) -> None:
    """Gives an output's dynamic axes the names that `dynamic_axes` asks for. A static size stays as it is."""
    if isinstance(axes, Mapping) and output.shape is not None:
        rank = len(output.shape)
        names = {axis % rank: name for axis, name in axes.items() if axis in range(-rank, rank)}
        output.shape = ir.Shape(
            [d if isinstance(d, int) else names.get(a, d) for a, d in enumerate(output.shape)]
        )
