"""Chooses the layers to keep wider: those that take away most error for their bytes and time."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fx2onnx.passes.quantization.layers import Layer
from fx2onnx.passes.quantization.scheme import Format

# Unasked, a step must lower the loss by this many times the share by which it raises size and time.
LEAST_RETURN = 2.0


class Step(NamedTuple):
    """The move of one layer to its next wider format, or to none."""

    layer: Layer
    to: Format | None
    bytes: int  # added
    cost: float  # those, and the time that it adds: 1% of it counts as 1% of the file
    gain: float  # the loss that it takes away


def ranked_steps(
    ladders: Mapping[Layer, Sequence[Format]], losses: Mapping[Layer, float], size: int
) -> list[Step]:
    """All steps, best first. `losses` are those of the narrowest formats, and others follow in proportion."""
    ranked = []
    for layer, formats in ladders.items():
        first, worth = formats[0], math.inf
        # A loss that is infinite in the narrowest format is taken to be cured by the next.
        finite = losses[layer] if math.isfinite(losses[layer]) and first.error else 0.0
        left = [
            losses[layer],
            *(finite and finite * (wider.error / first.error) ** 2 for wider in formats[1:]),
            0,
        ]
        sizes = [*(option.bytes for option in formats), layer.float_bytes]
        for index, to in enumerate([*formats[1:], None]):
            added = sizes[index + 1] - sizes[index]
            slowdown = 0.0 if to is None else to.slowdown - formats[index].slowdown
            step = Step(layer, to, added, added + slowdown * size, left[index] - left[index + 1])
            worth = min(worth, step.gain / max(step.cost, 1))  # so that a layer's steps stay in order
            ranked.append((worth, step))
    return [step for _, step in sorted(ranked, key=lambda pair: -pair[0])]


def steps_within(steps: Sequence[Step], room: float, *, counts_time: bool = False) -> list[Step]:
    """The best steps that add no more than this many bytes together."""
    taken, blocked = [], set()
    for step in steps:
        price = step.cost if counts_time else step.bytes
        if price > room or step.layer in blocked:
            blocked.add(step.layer)
        else:
            taken.append(step)
            room -= price
    return taken


def steps_that_pay(steps: Sequence[Step], size: int, loss: float) -> list[Step]:
    """The first steps, as long as each is worth its cost to a file of this size and loss."""
    for count, step in enumerate(steps):
        if step.gain <= 0 or step.gain * size < LEAST_RETURN * loss * step.cost:
            return list(steps[:count])
        size, loss = (
            size + step.bytes,
            sum(later.gain for later in steps[count + 1 :]) if math.isinf(loss) else loss - step.gain,
        )
    return list(steps)


def fewest_steps(steps: Sequence[Step], is_enough: Callable[[Sequence[Step]], bool]) -> list[Step]:
    """About the fewest first steps that are enough, or all if none are. Each test runs a graph."""
    # 32 counts are told apart, so five tests do. They lie closer where few bytes are added.
    added = list(itertools.accumulate(max(step.cost, 1) for step in steps))
    counts = (
        sorted({bisect.bisect_right(added, added[-1] * (n / 32) ** 2) for n in range(1, 33)} - {0})
        if added
        else [0]
    )
    index = bisect.bisect_left(counts[:-1], True, key=lambda count: is_enough(steps[:count]))
    return list(steps[: counts[index]])
