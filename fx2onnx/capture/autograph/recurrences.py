"""On request, a long loop of a fixed length that only computes on tensors is a Loop, and is not unrolled."""

import dis
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from fx2onnx.capture.autograph.paths.paths import Paths, active_paths
from fx2onnx.capture.environment.holders import read_cell
from fx2onnx.capture.environment.monitoring import Monitor, reporting_to
from fx2onnx.core.symbolic import SYMBOLIC_TYPES


@contextmanager
def rolling_up_recurrences() -> Iterator[None]:
    """Within this, a trace records such loops as Loops. Outside a trace it does nothing."""
    if (paths := active_paths.get(None)) is None:
        yield
        return
    outer, paths.rolls_up_recurrences = paths.rolls_up_recurrences, True
    try:
        with reporting_to(_Finder(paths)):
            yield
    finally:
        paths.rolls_up_recurrences = outer


def is_recurrence(paths: Paths, body: Any) -> bool:
    """Whether to roll up a loop. Its variables must be tensors and numbers, not layers or lists to index."""
    values = (read_cell(cell).get(0) for cell in body.__closure__ or ())
    return paths.rolls_up_recurrences and all(
        value is None or isinstance(value, (Tensor, int, float, *SYMBOLIC_TYPES)) for value in values
    )


class _Finder(Monitor):
    """Has a function rewritten as it starts, since a loop of a fixed length raises no guard."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths

    def on_call(self, frame: FrameType) -> None:
        if _fills_by_index(frame.f_code):
            self._paths.autograph.rewrite_at_next_operator(frame)


@functools.lru_cache(maxsize=1024)
def _fills_by_index(code: CodeType) -> bool:
    """Whether the code is a plain function with a loop, a `range` and an assignment to a subscript."""
    if "." in code.co_qualname or "range" not in code.co_names:
        return False
    operations = {instruction.opname for instruction in dis.get_instructions(code)}
    return "FOR_ITER" in operations and not operations.isdisjoint({"STORE_SUBSCR", "STORE_SLICE"})
