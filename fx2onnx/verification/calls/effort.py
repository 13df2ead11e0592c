"""How much work a verification may spend on the calls that it generates."""

import math
from dataclasses import dataclass, replace

from fx2onnx.runtime.stopwatch import Stopwatch


@dataclass(frozen=True)
class Allowance:
    """At least `least` steps, and up to `most` while they have taken under `seconds`."""

    least: int
    most: float
    seconds: float


@dataclass(frozen=True)
class Effort:
    """The allowance for each kind of generated call."""

    sizes: Allowance
    values: Allowance
    search: Allowance  # runs of the graph in search of a branch
    most_iterations: int  # of a loop, on a call that the user did not ask to have checked


THOROUGH = Effort(
    sizes=Allowance(0, math.inf, math.inf),
    values=Allowance(8, math.inf, 10),
    search=Allowance(30, 2000, 5),
    most_iterations=10_000,
)
QUICK = Effort(
    sizes=Allowance(0, 12, 0.3),
    values=Allowance(0, 11, 0.3),
    search=Allowance(4, 200, 0.3),
    most_iterations=1000,
)
# Most faults of a target's runtime come with dynamic sizes, so two other sizes are tried however slow.
QUICK_IN_TARGET = replace(QUICK, sizes=replace(QUICK.sizes, least=2))


class Quota:
    """What is left of an allowance. The clock starts at construction."""

    def __init__(self, allowance: Allowance, seconds_per_step: float = 0) -> None:
        self._allowance, self._steps = allowance, 0
        self._stopwatch, self._seconds = Stopwatch(), allowance.seconds - seconds_per_step

    def allows_another(self) -> bool:
        """Counts one more step, and returns whether the allowance covers it."""
        self._steps += 1
        is_in_time = self._steps <= self._allowance.most and self._stopwatch.seconds < self._seconds
        return self._steps <= self._allowance.least or is_in_time
