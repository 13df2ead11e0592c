"""Seeks calls that take the arms which no checked call has taken.

Inputs are shifted, scaled or drawn anew, mildly at first. Between two amounts whose comparisons come out
differently, bisection finds what lies between. A call with a new outcome is a start for further changes.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from fx2onnx.core.signature import Call, Input, Signature
from fx2onnx.runtime.probe import RunFailure
from fx2onnx.verification.calls.branches import Arm, ArmProbe, Runaway
from fx2onnx.verification.calls.effort import Budget
from fx2onnx.verification.calls.values import SCALED, SHIFTED, Change, OtherValues, Variant, scale, shift

_MOST_TURNS = 300
_MOST_INPUTS_APART = 4
_MOST_BISECTIONS = 12
_MOST_ATTEMPTS = 4  # at an arm whose calls the model rejects, as it does if the arm raises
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


class ArmSearch:
    def __init__(self, probe: ArmProbe, signature: Signature, values: OtherValues) -> None:
        self._probe, self._signature, self._values = probe, signature, values
        self._attempts = dict.fromkeys(probe.arms, 0)  # of the arms that are still unreached
        self._starts: dict[Hashable, Variant] = {}  # a call for each outcome
        self._failures: set[Hashable] = set()

    @property
    def unreached(self) -> list[Arm]:
        return [arm for arm in self._attempts if arm.is_reported]

    def arms_of(self, call: Call, most_turns: int) -> tuple[frozenset[Arm], Hashable]:
        """The arms that the call takes, and its outcome. Raises `Runaway`."""
        try:
            route = self._probe.route_of(self._signature.feeds(call), most_turns)
        except RunFailure as failure:
            return frozenset(), failure.node or ""
        return route.arms, route.outcomes

    def note_checked(self, variant: Variant, arms: frozenset[Arm], outcome: Hashable) -> None:
        self._starts.setdefault(outcome, variant)
        for arm in arms:
            self._attempts.pop(arm, None)

    def candidates(self, budget: Budget) -> Iterator[Variant]:
        """Calls that take an unreached arm, or on which the graph fails."""
        for index in itertools.count():
            if index == len(self._starts):
                return
            lines = self._lines_from(list(self._starts.values())[index], is_first=index == 0)
            for line, amount in _points_on(lines):
                if not any(map(self._is_wanted, self._attempts)) or not budget.allows_another():
                    return
                yield from self._try(line, amount)

    def _try(self, line: _Line, amount: float) -> Iterator[Variant]:
        variant = self._values.variant(line.start, line.inputs, line.text, line.change, amount)
        try:
            arms, outcome = self.arms_of(variant.call, _MOST_TURNS)
        except Runaway:
            line.outcomes[amount] = Runaway
            return
        line.outcomes[amount] = outcome
        if not isinstance(outcome, tuple):
            if outcome not in self._failures:
                self._failures.add(outcome)
                yield variant
            return
        if wanted := list(filter(self._is_wanted, arms)):
            for arm in wanted:
                self._attempts[arm] += 1
            yield variant
        self._starts.setdefault(outcome, variant)

    def _is_wanted(self, arm: Arm) -> bool:
        return arm.follows_data and self._attempts.get(arm, _MOST_ATTEMPTS) < _MOST_ATTEMPTS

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
                lines.append(_Line(start, group, "{names} with one {amount}", _plant, (math.nan, math.inf)))
        return lines


def _points_on(lines: list[_Line]) -> Iterator[tuple[_Line, float]]:
    """Each line's first amount, then each one's second, and so on; then the gaps that hide something."""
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


def _plant(value: float) -> Change:
    return lambda x: x.flatten().index_fill(0, torch.tensor(0), value).view(x.shape)
