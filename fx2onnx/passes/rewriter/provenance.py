"""What became of the traced steps whose nodes the passes removed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import onnx_ir as ir

from fx2onnx.builder import origin_of

Outcome: TypeAlias = Literal["folded into", "same as", "folded into a constant", "unused"]


@dataclass(frozen=True)
class RemovalRecord:
    """The last thing that removed a node of a step. It tells the whole story once the step has none left."""

    step: str
    rule: str
    outcome: Outcome
    into: str = ""  # a step, or an input's name

    def __str__(self) -> str:
        return f"{self.outcome} {self.into}".strip()


def history_of(model: ir.Model) -> dict[str, RemovalRecord]:
    return model.meta.setdefault("history", {})


def record(model: ir.Model, removed: Iterable[ir.Node], rule: str, outcome: Outcome, into: str = "") -> None:
    history = history_of(model)
    for node in removed:
        step = origin_of(node).step
        if step and step != into:
            history[step] = RemovalRecord(step, rule, outcome, into)
