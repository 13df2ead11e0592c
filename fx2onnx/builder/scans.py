"""Running results along an axis of any length, in a logarithmic number of steps."""

from collections.abc import Callable, Sequence

from fx2onnx.builder.builder import Builder
from fx2onnx.builder.values import Operand, Value
from fx2onnx.core.symbolic import Size

_MOST_DOUBLINGS = 48  # no axis is longer


def doubling(
    g: Builder, limit: Size, carries: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """Runs `step(stride, *carries)` for strides 1, 2, 4... below `limit`. A dynamic one takes a Loop."""
    if isinstance(limit, int):
        for power in range(max(limit - 1, 0).bit_length()):
            carries = step(2**power, *carries)
        return carries

    def iteration(_: Value, stride: Value, *carried: Value) -> list[Operand]:
        doubled = stride * 2
        return [doubled < limit, doubled, *step(stride, *carried)]

    count = _MOST_DOUBLINGS if g.target.lacks("Loop.without_a_count") else None
    return g.loop(count, [g.value(1), *carries], iteration, limit > 1)[1:]


def scan(
    g: Builder, parts: Sequence[Value], axis: int, combine: Callable[..., Sequence[Value]]
) -> Sequence[Value]:
    """The running results of an associative `combine(*earlier, *later)`, in a logarithmic number of steps."""
    if parts[0].rank == 0:
        return parts
    axis %= parts[0].rank

    def step(stride: int | Value, *current: Value) -> list[Value]:
        earlier = [g.slice(part, axis, end=-stride) for part in current]
        later = [g.slice(part, axis, start=stride) for part in current]
        return [
            g.Concat(g.slice(part, axis, end=stride), combined, axis=axis, outputs=part.typed)
            for part, combined in zip(current, combine(*earlier, *later))
        ]

    return doubling(g, parts[0].dims[axis], parts, step)
