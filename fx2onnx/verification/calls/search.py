"""Searches for calls that take the branches which no checked call has taken.

Inputs are shifted, scaled or drawn anew, mildly at first. Where the comparisons come out differently for
two amounts, bisection tries the amounts between. A call with a new outcome is a start for further changes.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from fx2onnx.core.signature import Call, Input, Signature
from fx2onnx.runtime.probe import RunFailure
from fx2onnx.verification.calls.branches import Branch, BranchProbe, Runaway
from fx2onnx.verification.calls.effort import Quota
from fx2onnx.verification.calls.values import SCALED, SHIFTED, Change, OtherValues, Variant, scale, shift

_MOST_ITERATIONS = 300
_MOST_INPUTS_APART = 4
_MOST_BISECTIONS = 12
_MOST_ATTEMPTS = 4  # at a branch whose calls the model rejects, as it does if the branch raises
_MILD = 4  # the largest amount for inputs whose values become sizes
_SHIFTS = (1, -1, 4, -4, 32, -32, 1024, -1024)
_FACTORS = (-1, 0.25, 4, -4, 0.01, 32, -32, 0, 1024, -1024)
_DRAWS, _LATE_DRAWS = 4, 24


@dataclass
class _Line:
    """The calls that one kind of change makes of one call, by the amount of the change."""

    start: Variant
    inputs: Sequence[Input]
    text: str  # with places for the inputs' names and the amount
    change: Callable[[float], Change]
    amounts: Sequence[float]
    outcomes: dict[float, Hashable] = field(default_factory=dict)


class BranchSearch:
    """The search for the unreached branches of one graph."""

    def __init__(self, probe: BranchProbe, signature: Signature, values: OtherValues) -> None:
        self._probe, self._signature, self._values = probe, signature, values
        self._attempts = dict.fromkeys(probe.branches, 0)  # of the branches that are still unreached
        self._starts: dict[Hashable, Variant] = {}  # a call for each outcome
        self._failures: set[Hashable] = set()

    @property
    def unreached(self) -> list[Branch]:
        """The branches to report because no checked call took them."""
        return [branch for branch in self._attempts if branch.is_reported]

    def branches_of(self, call: Call, most_iterations: int) -> tuple[frozenset[Branch], Hashable]:
        """The branches that the call takes, and its outcome. Raises `Runaway`."""
        try:
            coverage = self._probe.coverage_of(self._signature.feeds(call), most_iterations)
        except RunFailure as failure:
            return frozenset(), failure.node or ""
        return coverage.branches, coverage.outcomes

    def note_checked(self, variant: Variant, branches: frozenset[Branch], outcome: Hashable) -> None:
        """Marks a checked call's branches as reached, and keeps the call as a starting point."""
        self._starts.setdefault(outcome, variant)
        for branch in branches:
            self._attempts.pop(branch, None)

    def candidates(self, quota: Quota) -> Iterator[Variant]:
        """Calls that take an unreached branch, or on which the graph fails."""
        for index in itertools.count():
            if index == len(self._starts):
                return
            lines = self._lines_from(list(self._starts.values())[index], is_first=index == 0)
            for line, amount in _points_on(lines):
                if not any(map(self._is_wanted, self._attempts)) or not quota.allows_another():
                    return
                yield from self._try(line, amount)

    def _try(self, line: _Line, amount: float) -> Iterator[Variant]:
        variant = self._values.variant(line.start, line.inputs, line.text, line.change, amount)
        try:
            branches, outcome = self.branches_of(variant.call, _MOST_ITERATIONS)
        except Runaway:
            line.outcomes[amount] = Runaway
            return
        line.outcomes[amount] = outcome
        if not isinstance(outcome, tuple):
            if outcome not in self._failures:
                self._failures.add(outcome)
                yield variant
            return
        if wanted := list(filter(self._is_wanted, branches)):
            for branch in wanted:
                self._attempts[branch] += 1
            yield variant
        self._starts.setdefault(outcome, variant)

    def _is_wanted(self, branch: Branch) -> bool:
        return branch.follows_data and self._attempts.get(branch, _MOST_ATTEMPTS) < _MOST_ATTEMPTS

    def _lines_from(self, start: Variant, is_first: bool) -> list[_Line]:
        inputs = [
            entry for entry in self._values.variable_inputs(start.call) if self._probe.reads(entry.name)
        ]
        groups = [[entry] for entry in inputs[:_MOST_INPUTS_APART]] + ([inputs] if len(inputs) > 1 else [])
        origin = next(outcome for outcome, variant in self._starts.items() if variant is start)
        draws, lines = range(_DRAWS + _LATE_DRAWS if is_first else _DRAWS), []
        for group in groups:
            most = _MILD if self._values.set_sizes(group) else math.inf
            shifts, factors = ([n for n in amounts if abs(n) <= most] for amounts in (_SHIFTS, _FACTORS))
            lines += [
                _Line(start, group, SHIFTED, shift, shifts, {0: origin}),
                _Line(start, group, SCALED, scale, factors, {1: origin}),
                _Line(start, group, "{names} at random ({amount})", _draw, draws),
            ]
            if self._probe.tests_for_nan and most == math.inf:
                lines.append(
                    _Line(start, group, "{names} with one {amount}", _set_first, (math.nan, math.inf))
                )
        return lines


def _points_on(lines: list[_Line]) -> Iterator[tuple[_Line, float]]:
    """Each line's first amount, then each one's second, and so on; then midpoints where outcomes differ."""
    for amounts in itertools.zip_longest(*(line.amounts for line in lines)):
        yield from ((line, amount) for line, amount in zip(lines, amounts) if amount is not None)
    continuous = [line for line in lines if line.change in (shift, scale)]
    for _ in range(_MOST_BISECTIONS):
        for line in continuous:
            for low, high in itertools.pairwise(sorted(line.outcomes)):
                if line.outcomes[low] != line.outcomes[high]:
                    yield line, (low + high) / 2


def _draw(seed: float) -> Change:
    """Normal values, spread at least as far as the tensor's own, and for odd seeds further."""
    generator = torch.Generator().manual_seed(int(seed))

    def change(x: torch.Tensor) -> torch.Tensor:
        spread = x.abs().nan_to_num(0, 0).mean().clamp(min=1) * (3 if seed % 2 else 1)
        return spread * torch.randn(x.shape, generator=generator, dtype=x.dtype)

    return change


def _set_first(value: float) -> Change:
    """A change that sets the first element to `value`."""
    return lambda x: x.flatten().index_fill(0, torch.tensor(0), value).view(x.shape)
