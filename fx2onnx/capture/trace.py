"""One trace of a model, repeated only when it shows that something must be traced otherwise."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import sympy
from sympy.logic.boolalg import Boolean
from torch import fx

from fx2onnx.capture.arguments import call_traced
from fx2onnx.capture.custom_operators import CustomOperators
from fx2onnx.capture.decomposition import Decomposer
from fx2onnx.capture.environment import exporting
from fx2onnx.capture.higher_order import generic_scans_as_loops
from fx2onnx.capture.inference import Inference
from fx2onnx.capture.input_sizes import InputSizes
from fx2onnx.capture.intermediates import Intermediate
from fx2onnx.capture.joining import form_of, send
from fx2onnx.capture.journal import Journal
from fx2onnx.capture.locations import Locator
from fx2onnx.capture.overrides import Overrides
from fx2onnx.capture.python_flow import PythonFlow
from fx2onnx.capture.questions import Questions
from fx2onnx.capture.signals import Abort, NeedsAutograd, Retrace
from fx2onnx.capture.snapshot import Snapshot
from fx2onnx.capture.source import Source
from fx2onnx.capture.state import (
    PYTHON_RANDOMNESS,
    Update,
    find_updates,
    python_random_state,
    python_state_warnings,
)
from fx2onnx.capture.symbols import Symbols
from fx2onnx.capture.tracer import Tracer
from fx2onnx.capture.types import TensorType
from fx2onnx.capture.weights import Members
from fx2onnx.errors import CaptureError, ExportError, InputError, Problem, brief
from fx2onnx.signature import Dimension, Signature
from fx2onnx.structure import Path

_MOST_SPLITS = 2  # each doubles the graph


@dataclass
class Captured:
    """A traced model. Its graph takes the signature's inputs, and gives results, updates, intermediates."""

    graph: fx.Graph
    result_paths: list[Path]
    updates: list[Update]
    sizes: InputSizes
    definitions: dict[sympy.Symbol, sympy.Expr]
    decompose: Decomposer
    warnings: list[Problem]
    has_converted_python: bool  # source was rewritten, or paths through the model's Python were merged
    intermediates: list[Intermediate] = field(default_factory=list)


@dataclass
class Lessons:
    """What earlier attempts taught."""

    static_dimensions: set[str] = field(default_factory=set)
    state: dict[str, set[int]] = field(default_factory=dict)  # updated tensors, and their axes that grow
    has_autograd: bool = False
    flow: PythonFlow = field(default_factory=PythonFlow)
    # Size conditions whose arms cannot be merged where they part, so the whole model is traced for each side.
    splits: list[Boolean] = field(default_factory=list)
    may_split: bool = True


def capture(
    source: Source,
    signature: Signature,
    lessons: Lessons,
    state_as_inputs: bool,
    custom: CustomOperators,
    journal: Journal | None = None,
) -> Captured:
    members = Members(source.model)
    while True:
        attempt = _Attempt(source, signature, members, lessons, state_as_inputs, custom, journal)
        try:
            with journal.following(attempt.tracer, attempt.sizes, members) if journal else nullcontext():
                captured = attempt.run()
        except Retrace as retrace:
            lessons.has_autograd |= isinstance(retrace, NeedsAutograd)
            continue
        except Abort as abort:
            problem, cause = abort.problem, None
        except ExportError:
            raise
        except Exception as error:
            problem, cause = attempt.problem_of(error), error
        else:
            if not _changes_splits(lessons, attempt.unexplored):
                return captured
            continue
        if lessons.splits:
            lessons.splits, lessons.may_split = [], False
            continue
        if (rejection := source.rejection_of_example()) is not None:
            what = f"The model rejects the example: {type(rejection).__name__}: {brief(rejection)}"
            where = attempt.tracer.locator.of_exception(rejection)
            raise InputError.of(Problem(what, where, "Pass arguments that it runs on.")) from None
        error_to_raise = CaptureError.of(problem)
        error_to_raise.__context__, error_to_raise.__suppress_context__ = cause, True
        raise error_to_raise


def _changes_splits(lessons: Lessons, unexplored: list[Boolean]) -> bool:
    if not unexplored or not lessons.may_split:
        return False
    had_splits, lessons.splits = bool(lessons.splits), [*lessons.splits, *unexplored]
    if len(lessons.splits) <= _MOST_SPLITS:
        return True
    lessons.splits, lessons.may_split = [], False
    return had_splits


class _Attempt:
    def __init__(
        self,
        source: Source,
        signature: Signature,
        members: Members,
        lessons: Lessons,
        state_as_inputs: bool,
        custom: CustomOperators,
        journal: Journal | None,
    ) -> None:
        self._source, self._signature, self._members, self._lessons = source, signature, members, lessons
        self._state_as_inputs, self._custom = state_as_inputs, custom
        symbols = Symbols()
        route = journal.noting(custom.route) if journal else custom.route
        self.tracer = Tracer(symbols, Inference(symbols), Locator(members.modules), route)
        self.tracer.weight_names, self.tracer.has_autograd = members.names, lessons.has_autograd
        self.sizes = InputSizes(symbols, lessons.static_dimensions)
        self._questions = symbols.listener = Questions(self.tracer, self.sizes, lessons.flow)
        self.unexplored = self._questions.unexplored

    def run(self) -> Captured:
        tracer, flow = self.tracer, self._lessons.flow
        snapshot = Snapshot([*self._members.modules, self._source.model, self._signature.arguments])
        chance = python_random_state()
        try:
            with (
                exporting(),
                tracer.locator.following(sys._getframe()),
                tracer.tracing(),
                self._custom.traced_through(tracer),
                generic_scans_as_loops(),
                Overrides(tracer),
            ):
                self._declare_state()
                with flow.following(tracer, self._questions, self._members.owners):
                    results = call_traced(
                        tracer, self.sizes, self._signature, self._lessons.splits, self._runner(snapshot)
                    )
                nodes = [send(tracer, value, form_of(tracer, value)) for value in results.values()]
                updates = list(find_updates(tracer, self._members))
            warnings = [*self._questions.warnings, *python_state_warnings(self._members, snapshot)]
            warnings += [PYTHON_RANDOMNESS] * (python_random_state() != chance)
        finally:
            snapshot.restore()
        self._learn_state(updates)
        if not nodes and not updates:
            raise InputError("The model returns no tensor or number, so there is nothing to export.")
        tracer.graph.output((*nodes, *(update.after for update in updates)))
        decompose = Decomposer(tracer.symbols, tracer.infer, self._custom.route)
        definitions, is_converted = (
            tracer.symbols.definitions,
            flow.has_rewritten or bool(self._lessons.splits),
        )
        return Captured(
            tracer.graph, list(results), updates, self.sizes, definitions, decompose, warnings, is_converted
        )

    def problem_of(self, error: Exception) -> Problem:
        return Problem(
            f"The model cannot be traced: {type(error).__name__}: {brief(error)}",
            self.tracer.locator.of_exception(error),
            "Here tensors have no data and dynamic sizes are symbols. Keep the line to torch operations.",
        )

    def _runner(self, snapshot: Snapshot) -> Callable[[dict[str, Any]], Any]:
        calls = 0

        def run(arguments: dict[str, Any]) -> Any:
            nonlocal calls
            assigned = (
                self._members.tensors.get(n) is not t
                for n, t in self._members.present_tensors()
                if self._members.is_buffer(n)
            )
            if calls and any(assigned):
                self.tracer.abort(
                    "The model assigns to its buffers, and has an optional or boolean input that varies.",
                    "Update the buffers in place, with `copy_`, or export one graph for each case.",
                )
            if calls:
                snapshot.restore()
            calls += 1
            return self._source.run_traced(arguments)

        return run

    def _declare_state(self) -> None:
        for name, axes in self._lessons.state.items():
            tensor = self._members.tensors[name]
            dimensions = {axis: Dimension(f"{name}_dim{axis}", declared=False) for axis in axes}
            shape = self.sizes.shape_of(name, tensor, dimensions)
            self.tracer.variable_weights[name] = TensorType.contiguous(tensor.dtype, shape)

    def _learn_state(self, updates: list[Update]) -> None:
        """State that was taken for constant, or for fixed in size, is traced again as variable."""
        known = {name: set(axes) for name, axes in self._lessons.state.items()}
        for update in updates:
            axes = update.changing_axes if self._state_as_inputs else []
            if axes or update.before.meta["weight"].is_baked_in:
                self._lessons.state.setdefault(update.name, set()).update(axes)
        if known != self._lessons.state:
            raise Retrace
