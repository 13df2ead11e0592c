"""Diagnoses the causes that show in the trace's nodes, or steps: the capture, a lowering, and rounding."""

import functools
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import torch
from torch import fx

from fx2onnx.builder import origin_of
from fx2onnx.core.dtypes import onnx_dtype
from fx2onnx.core.errors import brief
from fx2onnx.core.fx_graph import ancestors_of, bodies_of, with_inner_nodes
from fx2onnx.core.onnx_graph import nodes_inside
from fx2onnx.core.types import TensorType
from fx2onnx.extensions.registry import name_of_function
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.runtime.probe import RunFailure, evaluate, nodes_between, visible_values
from fx2onnx.verification.compare.replay import Replay
from fx2onnx.verification.compare.tolerances import tolerance_of
from fx2onnx.verification.diagnosis.records import (
    Cause,
    Diagnosis,
    Evidence,
    Finding,
    Mismatch,
    called_operator,
)
from fx2onnx.verification.diagnosis.stepwise import StepwiseCheck, WrongStep
from fx2onnx.verification.diagnosis.value_matching import Recording, ValueIndex, first_unmatched
from fx2onnx.verification.diagnosis.versions import Version


class TraceDiagnoser:
    """Looks for the cause of a mismatch by replaying the trace in PyTorch."""

    def __init__(self, mismatch: Mismatch, conversion: Conversion) -> None:
        self._mismatch, self._test_call, self._conversion = mismatch, mismatch.test_call, conversion
        self._outputs = cast(list[fx.Node], conversion.captured.graph.output_node().args[0])
        self._wrong = [self._outputs[index] for index in mismatch.outputs]

    @functools.cached_property
    def values(self) -> dict[fx.Node, Any]:
        """What each step gives in PyTorch."""
        replay = Replay(self._conversion)
        replay.run_feeds(self._test_call.feeds)
        return replay.env

    def first_to_diverge(self, rtol: float | None = None) -> fx.Node | None:
        """The first step whose value the graph under test lacks. Raises `RunFailure`."""
        tested = self._mismatch.tested
        seen = evaluate(tested.model, tested.given(self._test_call.feeds), visible_values(tested.model.graph))
        own = {value: tested.error_budgets[value].coarsest_tolerance for value in seen}
        value_index = ValueIndex(
            (tensor, own[value] if rtol is None else rtol) for value, tensor in seen.items()
        )
        return first_unmatched(self._wrong, self.values, value_index)

    def diagnose_capture(self) -> Finding | None:
        """The finding if the trace itself differs from eager, otherwise None."""
        test_call, step = self._test_call, None
        try:
            wrong = test_call.where_the_trace_differs(
                self._mismatch.tested, [self.values[s] for s in self._outputs]
            )
        except (RuntimeError, IndexError):  # the trace does not even run at these sizes
            wrong = None
        if wrong == [] and not test_call.reference.further_outputs:
            return None
        if wrong:
            test_call.reference_model.run_eagerly(test_call.call, recording := Recording())
            value_index = ValueIndex((tensor, _tolerance_of(tensor)) for tensor in recording.tensors)
            step = first_unmatched([self._outputs[index] for index in wrong], self.values, value_index)
        remedy = "Look for Python that has changed since the export, reads outside state, or acts otherwise "
        remedy += "while exporting. If there is none, please report this."
        if symbolics := {fragment.name: None for fragment in test_call.reference_model.symbolics.fragments}:
            remedy = f"Check that these compute what the model does: {', '.join(symbolics)}."
        return Finding(
            diagnosis_at(step, "capture"),
            "The cause is the capture: already the traced graph, run in PyTorch, differs from the model",
            remedy,
        )

    def diagnose_lowerings(self, lowered: Version[fx.Node]) -> Finding | None:
        """The finding for the first step whose lowering is wrong, or None if all are right."""
        tested, failure = lowered.tested, None
        given = tested.given(self._test_call.feeds)
        wanted = [value for value in lowered.values.values() if value.graph is tested.model.graph]
        try:
            seen = evaluate(
                tested.model, given, [*wanted, *tested.outputs.values(), *tested.around_discontinuities]
            )
        except RunFailure as error:
            # The node that fails may only be the first to meet a wrong shape.
            failure, before = error, _values_before(error, lowered)
            seen = evaluate(tested.model, given, before) if before else {}
        if failure is None and not self._mismatch.is_like_rounding and self._test_call.accepts(tested, seen):
            return None
        steps = set(lowered.values.values())
        seen = {value: tensor for value, tensor in seen.items() if value in steps} | given
        with closing(StepwiseCheck(self._conversion, lowered, seen, ancestors_of(self._wrong))) as check:
            try:
                check.run_feeds(self._test_call.feeds)
            except WrongStep as wrong:
                return self._lowering(wrong.step, wrong.difference, wrong.evidence)
        if failure is None:
            return None
        name = origin_of(failure.node).step if failure.node else None
        step = next(
            (s for s in with_inner_nodes(self._conversion.captured.graph.nodes) if s.name == name), None
        )
        if step is None:
            raise failure
        value = lowered.values.get(step)
        is_outside = value is not None and value.graph is tested.model.graph
        evidence = (
            Evidence(tested.model, seen, value, self.values[step], 1e-4) if value and is_outside else None
        )
        return self._lowering(step, f"cannot be computed: {brief(failure)}", evidence)

    def diagnose_rounding(self) -> Finding:
        """The finding that remains when no stage is at fault."""
        return Finding(
            diagnosis_at(self.first_to_diverge(self._mismatch.strictness.rtol), "rounding"),
            "The cause is rounding that accumulates: no operator is wrong by itself",
            "If the error is acceptable, verify with a larger rtol or atol. "
            "If not, compute this part in a wider dtype.",
        )

    def _lowering(self, step: fx.Node, difference: str, evidence: Evidence | None) -> Finding:
        name = str(step.target).removesuffix(".default")
        custom = self._conversion.options.extensions.lowerings.get(step.target)  # type: ignore[call-overload]
        explanation = f"The cause is the lowering of {name}"
        remedy = "Please report this. Until it is fixed, replace the lowering with fx2onnx.extend.lowers."
        if custom is not None:
            explanation += f" that was added as {name_of_function(custom.function)}"
            remedy = "Fix that function."
        if evidence is not None:
            nodes = nodes_between(evidence.known, [evidence.value])
            if any(origin_of(node).passes for node in nodes):
                explanation += ", or widen_dtypes, which has it computed in another dtype"
            evidence = replace(evidence, call="" if bodies_of(step) else _call_of(step, self._conversion))
        diagnosis = replace(diagnosis_at(step, "lowering"), culprit=name)
        return Finding(diagnosis, explanation, remedy, difference, lambda: evidence)


def diagnosis_at(step: fx.Node | None, cause: Cause) -> Diagnosis:
    """A diagnosis with the step's operator and location, if those are known."""
    if step is None or "location" not in step.meta:
        return Diagnosis(cause)
    return Diagnosis(cause, "", called_operator(step), step.meta["location"])


def _values_before(failure: RunFailure, lowered: Version[fx.Node]) -> list[Any]:
    graph, steps = lowered.tested.model.graph, set(lowered.values.values())
    values: list[Any] = []
    for node in graph:
        if node is failure.node or failure.node in nodes_inside(node):
            return values
        values += (value for value in node.outputs if value in steps)
    return []


def _call_of(step: fx.Node, conversion: Conversion) -> str:
    def shown(arg: Any) -> str:
        if isinstance(arg, tuple | list):
            return f"[{', '.join(map(shown, arg))}]"
        if not isinstance(arg, fx.Node):
            return repr(conversion.captured.sizes.resolved(arg))
        typed = arg.meta["type"]
        if isinstance(typed, TensorType):
            typed = replace(typed, shape=tuple(map(conversion.captured.sizes.resolved, typed.shape)))
        return str(typed)

    arguments = [*map(shown, step.args), *(f"{name}={shown(arg)}" for name, arg in step.kwargs.items())]
    return f"{step.target}({', '.join(arguments)})"


def _tolerance_of(tensor: torch.Tensor) -> float:
    return tolerance_of(onnx_dtype(tensor.dtype))
