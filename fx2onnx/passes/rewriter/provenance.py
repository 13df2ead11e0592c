"""What became of the traced steps whose nodes the passes removed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import onnx_ir as ir

from fx2onnx.builder import origin_of
from fx2onnx.builder.metadata import MetaKey

Outcome: TypeAlias = Literal["folded into", "same as", "folded into a constant", "unused"]


@dataclass(frozen=True)
class RemovalRecord:
    """The last rewrite that removed a node of a traced step. It explains a step that has no nodes left."""

    step: str
    rule: str
    outcome: Outcome
    into: str = ""  # a step, or an input's name

    def __str__(self) -> str:
        return f"{self.outcome} {self.into}".strip()


_HISTORY = MetaKey[dict[str, RemovalRecord]]("history")


def history_of(model: ir.Model) -> dict[str, RemovalRecord]:
    """The removal record of each traced step that has lost a node."""
    return _HISTORY.setdefault(model, {})


def record(model: ir.Model, removed: Iterable[ir.Node], rule: str, outcome: Outcome, into: str = "") -> None:
    """Records that a rule removed these nodes."""
    history = history_of(model)
    for node in removed:
        step = origin_of(node).step
        if step and step != into:
            history[step] = RemovalRecord(step, rule, outcome, into)
