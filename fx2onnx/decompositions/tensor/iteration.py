"""Loops over tensors of fixed sizes, for decompositions that are iterative algorithms."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fx2onnx.capture.control_flow.structured import Iteration, loop

_MOST_STEPS_UNROLLED = 3


def iterate(count: Any, step: Callable[..., Sequence[Tensor]], *state: Tensor) -> Sequence[Tensor]:
    """Applies `step(k, *state)` for each k below `count`. A step must keep the sizes of the state."""
    if isinstance(count, int) and count <= _MOST_STEPS_UNROLLED:
        for k in range(count):
            state = tuple(step(k, *state))
        return [x.clone() for x in state]
    return iterate_while(count, lambda *arguments: (True, *step(*arguments)), *state)


def iterate_while(limit: Any, step: Callable[..., Sequence[Any]], *state: Tensor) -> Sequence[Tensor]:
    """As `iterate`, but a step returns whether to go on before the state."""

    def iteration(k: Any, *carried: Tensor) -> Iteration:
        keep_going, *results = step(k, *carried)
        return Iteration([new.expand(old.shape) for new, old in zip(results, carried)], keep_going=keep_going)

    return [x.clone() for x in loop(limit, [x.clone() for x in state], iteration)[0]]
