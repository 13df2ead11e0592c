"""One call of the model, by which any number of graphs can be judged."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir
import torch

from fx2onnx.core.signature import Call
from fx2onnx.runtime.probe import Known, RunFailure, evaluate
from fx2onnx.runtime.stopwatch import Stopwatch
from fx2onnx.verification.compare.comparison import (
    Tolerance,
    describe_difference,
    describe_form,
    largest_error,
    tensors_of,
)
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.reference import Reference, ReferenceModel, Rejection
from fx2onnx.verification.compare.replay import Replay
from fx2onnx.verification.compare.signs import has_free_signs
from fx2onnx.verification.compare.ties import FollowingReplay
from fx2onnx.verification.compare.tolerances import ErrorBudget

# Past this many times the tolerance, the user should hear of an error even if it is only rounding.
_ERROR_OF_A_SATURATED_GATE = 1e-6  # the runtime's sigmoid and tanh round their tails to 0 and 1
_MOST_AMPLIFICATION = 100


@dataclass(frozen=True)
class Strictness:
    """The user's own tolerances, if any. Noise excuses nothing beyond those."""

    rtol: float | None = None
    atol: float | None = None
    excuses_any_noise: bool = False
    least_rtol: float = 0.0

    def tolerance_for(self, lineage: ErrorBudget) -> Tolerance:
        rtol = max(lineage.tolerance, self.least_rtol) if self.rtol is None else self.rtol
        if (self.rtol, self.atol) != (None, None):
            return Tolerance(rtol, self.atol, most_noise=0)
        is_unbounded = self.excuses_any_noise or lineage.has_hidden_decisions
        most_noise = math.inf if is_unbounded else _MOST_AMPLIFICATION * rtol
        least_atol = _ERROR_OF_A_SATURATED_GATE if self.excuses_any_noise else 0.0
        return Tolerance(rtol, most_noise=most_noise, scales_by_column=True, least_atol=least_atol)


# A graph that fails even this has a fault.
LENIENT = Strictness(excuses_any_noise=True)


@dataclass
class Verdict:
    """Outputs are known by their position."""

    faults: dict[int, str] = field(default_factory=dict)
    random: list[int] = field(default_factory=list)
    sensitive: list[int] = field(default_factory=list)  # beyond the tolerance, but explained
    largest_error: float = 0.0


class TestCall:
    def __init__(self, original: ReferenceModel, call: Call) -> None:
        """Raises `Rejection` if the model has no answer."""
        self.original, self.call, stopwatch = original, call, Stopwatch()
        self.reference = original.run(call)
        self.seconds = stopwatch.seconds

    @functools.cached_property
    def feeds(self) -> dict[str, Any]:
        return self.original.signature.feeds(self.call)

    def judge(
        self, subject: GraphUnderTest, results: Known, strictness: Strictness, decisions: Callable[[], Known]
    ) -> Verdict:
        """`decisions` gives the values `subject.around_decisions`, and is called only if they matter."""
        verdict = self._compare(subject, results, self.reference.outputs, strictness)
        if verdict.faults and self._adopt_vectors():
            verdict = self._compare(subject, results, self.reference.outputs, strictness)
        if verdict.faults and subject.around_decisions and (followed := self._follow(subject, decisions)):
            second = self._compare(subject, results, followed, strictness)
            if len(second.faults) < len(verdict.faults):
                second.sensitive += verdict.faults.keys() - second.faults.keys()
                return second
        return verdict

    def accepts(self, subject: GraphUnderTest, results: Known | None = None) -> bool:
        """Whether the graph is free of faults, leaving aside rounding and the runtime's optimiser."""
        wanted = [*subject.outputs.values(), *subject.around_decisions]
        try:
            seen = results or evaluate(subject.model, subject.given(self.feeds), wanted)
        except RunFailure:
            return False
        return not self.judge(subject, seen, LENIENT, lambda: seen).faults

    def where_the_trace_differs(self, subject: GraphUnderTest, traced: list[Any]) -> list[int]:
        """The outputs for which the traced graph, run in PyTorch, is not eager. `subject` sets tolerances."""
        results = {value: traced[index] for index, value in subject.outputs.items()}
        return list(self._compare(subject, results, self.reference.outputs, LENIENT).faults)

    def _adopt_vectors(self) -> bool:
        """Takes a new reference, with the graph's signs of any eigenvectors and singular vectors."""
        conversion = self.original.conversion
        if conversion is None or self.original.adopts_vectors or not has_free_signs(conversion):
            return False
        original = replace(self.original, adopts_vectors=True)
        try:
            self.original, self.reference = original, original.run(self.call)
        except (Rejection, RuntimeError, IndexError):  # the trace or the model fails, so the first stands
            return False
        vars(self).pop("_nudged", None)
        return True

    @functools.cached_property
    def _nudged(self) -> list[Reference]:
        return self.original.run_nudged(self.call)

    def _follow(self, subject: GraphUnderTest, decisions: Callable[[], Known]) -> list[Any] | None:
        """What PyTorch gives if it settles near-ties as the graph did. That takes a faithful trace."""
        if (conversion := self.original.conversion) is None:
            return None
        try:
            if self.where_the_trace_differs(subject, Replay(conversion).run(self.feeds)):
                return None
            values = decisions()
            seen = [(values[v], Tolerance(subject.lineages[v].tolerance)) for v in subject.around_decisions]
            return FollowingReplay(conversion, seen).run(self.feeds)
        except Exception:  # without a second opinion, the first stands
            return None

    def _compare(
        self, subject: GraphUnderTest, results: Known, outputs: list[Any], strictness: Strictness
    ) -> Verdict:
        verdict, sizes = Verdict(), subject.named_sizes(self.feeds)
        for index, value in subject.outputs.items():
            lineage, actual = subject.lineages[value], tensors_of(results[value])
            expected, tolerance = _like(actual, outputs[index]), strictness.tolerance_for(lineage)
            promised = _promised_shape(value, sizes)
            if is_random := lineage.is_random and self.reference.drew_random_numbers:
                verdict.random.append(index)
                # How many elements a random mask selects is itself random.
                fault = describe_form(actual, expected, sizes_matter=None not in (promised or [None]))
            elif (fault := describe_difference(actual, expected, tolerance)) and tolerance.most_noise:
                fault = self._unexplained(actual, expected, tolerance, index)
                verdict.sensitive += [index] * (fault is None)
            if fault := fault or _broken_promise(value, promised, [*actual, *expected]):
                verdict.faults[index] = fault
            elif not is_random:
                verdict.largest_error = max([verdict.largest_error, *map(largest_error, actual, expected)])
        return verdict

    def _unexplained(
        self, actual: list[torch.Tensor], expected: list[torch.Tensor], tolerance: Tolerance, index: int
    ) -> str | None:
        """What is left of a difference, given how far rounding errors move PyTorch's own result."""
        # Nudged runs are measured from eager's result, so they say nothing of the noise around another.
        is_eager = not describe_difference(expected, _like(actual, self.reference.outputs[index]), tolerance)
        is_moot = describe_form(actual, expected) or not is_eager
        nudged = [] if is_moot else [_like(actual, near.outputs[index]) for near in self._nudged]
        return describe_difference(actual, expected, tolerance, nudged)


def _like(actual: list[torch.Tensor], output: Any) -> list[torch.Tensor]:
    """A Python number has no width, so it takes that of the graph's result."""
    if isinstance(output, int | float) and len(actual) == 1:
        fits = actual[0].is_floating_point() or not isinstance(output, float)
        return [torch.tensor(output, dtype=actual[0].dtype if fits else None)]
    return tensors_of(output)


def _promised_shape(value: ir.Value, sizes: Mapping[str, int]) -> list[int | None] | None:
    if value.shape is None:
        return None
    return [(n if n >= 0 else None) if isinstance(n, int) else sizes.get(n.value or "") for n in value.shape]


def _broken_promise(
    value: ir.Value, promised: list[int | None] | None, tensors: list[torch.Tensor]
) -> str | None:
    for shape in (tensor.shape for tensor in tensors if promised is not None):
        assert promised is not None
        if len(promised) != len(shape) or any(n not in (None, true) for n, true in zip(promised, shape)):
            return f"has the shape {list(shape)}, but is declared as {value.shape}"
    return None
