"""Finds the first value at which two versions of one graph diverge."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from fx2onnx.runtime.probe import RunFailure, evaluate
from fx2onnx.verification.compare.comparison import Tolerance, describe_difference
from fx2onnx.verification.diagnosis.records import Evidence
from fx2onnx.verification.diagnosis.versions import Version


@dataclass(frozen=True)
class Divergence:
    """The first value that differs between a right and a wrong version of a graph."""

    good: ir.Value
    bad: ir.Value
    difference: str
    expected: Any
    agreed: dict[str, Any]  # the values before it, by their key
    rtol: float

    def evidence(self, version: Version[str], value: ir.Value, feeds: dict[str, Any]) -> Evidence:
        """The part of `version` that computes `value` from the values that still agreed."""
        known = {version.values[key]: tensor for key, tensor in self.agreed.items()}
        known |= version.tested.given(feeds)
        return Evidence(version.tested.model, known, value, self.expected, self.rtol)


def first_divergence(good: Version[str], bad: Version[str], feeds: dict[str, Any]) -> Divergence | None:
    """The first value that differs between two versions. None if none does, or either fails to run."""
    keys = [key for key in bad.values if key in good.values]
    try:
        right, seen = (
            evaluate(version.tested.model, version.tested.given(feeds), [version.values[k] for k in keys])
            for version in (good, bad)
        )
    except RunFailure:
        return None
    agreed: dict[str, Any] = {}
    for key in keys:
        before, after = good.values[key], bad.values[key]
        budget = good.tested.error_budgets[before]
        rtol = budget.coarsest_tolerance
        if not budget.is_random and (
            difference := describe_difference(seen[after], right[before], Tolerance(rtol))
        ):
            return Divergence(before, after, difference, right[before], agreed, rtol)
        agreed[key] = seen[after]
    return None
