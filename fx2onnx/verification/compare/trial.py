"""One call of the model with eager's result, against which any number of graphs can be judged."""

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
from fx2onnx.verification.compare.reference import ReferenceModel, ReferenceResult, Rejection
from fx2onnx.verification.compare.replay import Replay
from fx2onnx.verification.compare.signs import has_free_signs
from fx2onnx.verification.compare.ties import FollowingReplay
from fx2onnx.verification.compare.tolerances import ErrorBudget

_ERROR_OF_A_SATURATED_GATE = 1e-6  # the runtime's sigmoid and tanh round their tails to 0 and 1
# Past this many times the tolerance, the user should hear of an error even if it is only rounding.
_MOST_AMPLIFICATION = 100


@dataclass(frozen=True)
class Strictness:
    """How closely results must match. If the user gave a tolerance, noise allows nothing beyond it."""

    rtol: float | None = None
    atol: float | None = None
    allows_any_noise: bool = False
    least_rtol: float = 0.0

    def tolerance_for(self, budget: ErrorBudget) -> Tolerance:
        """The tolerance for a value with this error budget."""
        rtol = max(budget.tolerance, self.least_rtol) if self.rtol is None else self.rtol
        if (self.rtol, self.atol) != (None, None):
            return Tolerance(rtol, self.atol, most_noise=0)
        is_unbounded = self.allows_any_noise or budget.has_hidden_discontinuities
        most_noise = math.inf if is_unbounded else _MOST_AMPLIFICATION * rtol
        least_atol = _ERROR_OF_A_SATURATED_GATE if self.allows_any_noise else 0.0
        return Tolerance(rtol, most_noise=most_noise, scales_by_column=True, least_atol=least_atol)


# Allows any rounding noise, so a graph that fails under it has a fault.
LENIENT = Strictness(allows_any_noise=True)


@dataclass
class Verdict:
    """The result of comparing a graph's outputs with eager's. Outputs are known by their position."""

    faults: dict[int, str] = field(default_factory=dict)
    random: list[int] = field(default_factory=list)
    sensitive: list[int] = field(default_factory=list)  # beyond the tolerance, but explained
    largest_error: float = 0.0


class TestCall:
    """A call of the model, and eager's result for it."""

    def __init__(self, reference_model: ReferenceModel, call: Call) -> None:
        """Runs the call in eager. Raises `Rejection` if the model fails."""
        self.reference_model, self.call, stopwatch = reference_model, call, Stopwatch()
        self.reference = reference_model.run(call)
        self.seconds = stopwatch.seconds

    @functools.cached_property
    def feeds(self) -> dict[str, Any]:
        """The call's values, by input name."""
        return self.reference_model.signature.feeds(self.call)

    def judge(
        self,
        tested: GraphUnderTest,
        results: Known,
        strictness: Strictness,
        read_discontinuities: Callable[[], Known],
    ) -> Verdict:
        """Compares the graph's results with eager's, allowing for free signs and near-ties.

        `read_discontinuities` gives the values of `tested.around_discontinuities`. It is called only
        if they matter.
        """
        verdict = self._compare(tested, results, self.reference.outputs, strictness)
        if verdict.faults and self._adopt_vectors():
            verdict = self._compare(tested, results, self.reference.outputs, strictness)
        if (
            verdict.faults
            and tested.around_discontinuities
            and (followed := self._follow(tested, read_discontinuities))
        ):
            second = self._compare(tested, results, followed, strictness)
            if len(second.faults) < len(verdict.faults):
                second.sensitive += verdict.faults.keys() - second.faults.keys()
                return second
        return verdict

    def accepts(self, tested: GraphUnderTest, results: Known | None = None) -> bool:
        """Whether the graph is free of faults, leaving aside rounding and the runtime's optimiser."""
        wanted = [*tested.outputs.values(), *tested.around_discontinuities]
        try:
            seen = results or evaluate(tested.model, tested.given(self.feeds), wanted)
        except RunFailure:
            return False
        return not self.judge(tested, seen, LENIENT, lambda: seen).faults

    def where_the_trace_differs(self, tested: GraphUnderTest, traced: list[Any]) -> list[int]:
        """The outputs in which the replayed trace differs from eager. `tested` sets tolerances."""
        results = {value: traced[index] for index, value in tested.outputs.items()}
        return list(self._compare(tested, results, self.reference.outputs, LENIENT).faults)

    def _adopt_vectors(self) -> bool:
        """Takes a new reference, with the graph's signs of any eigenvectors and singular vectors."""
        conversion = self.reference_model.conversion
        if conversion is None or self.reference_model.adopts_vectors or not has_free_signs(conversion):
            return False
        reference_model = replace(self.reference_model, adopts_vectors=True)
        try:
            self.reference_model, self.reference = reference_model, reference_model.run(self.call)
        except (
            Rejection,
            RuntimeError,
            IndexError,
        ):  # the trace or the model fails, so the first reference stands
            return False
        vars(self).pop("_perturbed", None)
        return True

    @functools.cached_property
    def _perturbed(self) -> list[ReferenceResult]:
        return self.reference_model.run_perturbed(self.call)

    def _follow(self, tested: GraphUnderTest, read_discontinuities: Callable[[], Known]) -> list[Any] | None:
        """PyTorch's outputs with near-ties settled as in the graph. None unless the trace matches eager."""
        if (conversion := self.reference_model.conversion) is None:
            return None
        try:
            if self.where_the_trace_differs(tested, Replay(conversion).run_feeds(self.feeds)):
                return None
            values = read_discontinuities()
            seen = [
                (values[v], Tolerance(tested.error_budgets[v].tolerance))
                for v in tested.around_discontinuities
            ]
            return FollowingReplay(conversion, seen).run_feeds(self.feeds)
        except Exception:  # the replay failed, so the comparison with eager stands
            return None

    def _compare(
        self, tested: GraphUnderTest, results: Known, outputs: list[Any], strictness: Strictness
    ) -> Verdict:
        verdict, sizes = Verdict(), tested.named_sizes(self.feeds)
        for index, value in tested.outputs.items():
            budget, actual = tested.error_budgets[value], tensors_of(results[value])
            expected, tolerance = _like(actual, outputs[index]), strictness.tolerance_for(budget)
            promised = _promised_shape(value, sizes)
            if is_random := budget.is_random and self.reference.drew_random_numbers:
                verdict.random.append(index)
                # How many elements a random mask selects is itself random.
                fault = describe_form(actual, expected, sizes_matter=None not in (promised or [None]))
            elif (fault := describe_difference(actual, expected, tolerance)) and tolerance.most_noise:
                fault = self._unexplained(actual, expected, tolerance, index)
                if fault is None:
                    verdict.sensitive.append(index)
            if fault := fault or _broken_promise(value, promised, [*actual, *expected]):
                verdict.faults[index] = fault
            elif not is_random:
                verdict.largest_error = max([verdict.largest_error, *map(largest_error, actual, expected)])
        return verdict

    def _unexplained(
        self, actual: list[torch.Tensor], expected: list[torch.Tensor], tolerance: Tolerance, index: int
    ) -> str | None:
        """What is left of a difference, given how far rounding errors move PyTorch's own result."""
        # Perturbed runs are measured from eager's result, so they say nothing of the noise around another.
        is_eager = not describe_difference(expected, _like(actual, self.reference.outputs[index]), tolerance)
        is_moot = describe_form(actual, expected) or not is_eager
        perturbed = [] if is_moot else [_like(actual, near.outputs[index]) for near in self._perturbed]
        return describe_difference(actual, expected, tolerance, perturbed)


def _like(actual: list[torch.Tensor], output: Any) -> list[torch.Tensor]:
    """Eager's output as tensors. A Python number has no width, so it takes that of the graph's result."""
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
