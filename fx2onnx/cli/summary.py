"""The few facts about an exported file or folder that the command ends with."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

import onnx_ir as ir
from rich.filesize import decimal

from fx2onnx.verification import Report

if TYPE_CHECKING:
    from fx2onnx.integrations.transformers.pretrained import Written

_MOST_ROWS = 8


@dataclass(frozen=True)
class Port:
    """An input or an output of the graph."""

    name: str
    dtype: str
    shape: list[int | str | None] | None

    @classmethod
    def of(cls, value: ir.Value) -> Self:
        dtype = "unknown" if value.dtype is None else value.dtype.numpy().name
        if isinstance(value.type, ir.SequenceType):
            dtype = f"sequence of {dtype}"
        shape = None if value.shape is None else [d if isinstance(d, int) else d.value for d in value.shape]
        return cls(value.name or "", dtype, shape)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{self.name}: {self.dtype}[{', '.join(sizes)}]"


@dataclass(frozen=True)
class Summary:
    path: str
    bytes: int  # with the sidecar, if there is one
    opset: int
    nodes: int
    inputs: list[Port]
    outputs: list[Port]
    verified: bool
    calls_checked: int
    largest_error: float | None
    outputs_checked_by_shape_only: list[str]
    unreached: list[str]
    tokens_checked: int
    warnings: list[str]

    @classmethod
    def of(cls, model: ir.Model, path: str, size: int, report: Report | None, warnings: list[str]) -> Self:
        return cls(
            path=path,
            bytes=size,
            opset=model.opset_imports[""],
            nodes=sum(1 for _ in model.graph.all_nodes()),
            inputs=[Port.of(value) for value in model.graph.inputs],
            outputs=[Port.of(value) for value in model.graph.outputs],
            verified=report is not None,
            calls_checked=len(report.calls) if report else 0,
            largest_error=report.largest_error if report else None,
            outputs_checked_by_shape_only=list(report.random_outputs) if report else [],
            unreached=list(report.unreached) if report else [],
            tokens_checked=report.tokens_checked if report else 0,
            warnings=warnings,
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        return [
            ("Wrote", self.path),
            *_port_rows("Inputs", self.inputs),
            *_port_rows("Outputs", self.outputs),
            ("Nodes", f"{self.nodes:,} at opset {self.opset}"),
            ("Size", decimal(self.bytes)),
            ("Verified", self._verdict()),
            *coverage_rows(self.unreached, self.tokens_checked),
        ]

    def _verdict(self) -> str:
        if not self.verified:
            return "no"
        return verdict_of(self.calls_checked, self.largest_error or 0, self.outputs_checked_by_shape_only)


@dataclass(frozen=True)
class FolderSummary:
    path: str
    task: str
    graphs: list[Summary]
    verified: bool
    tokens_checked: int
    tokens_tied: int  # where PyTorch picks another token, whose logit is the same within rounding
    warnings: list[str]

    @classmethod
    def of(cls, written: "Written", path: str, warnings: list[str]) -> Self:
        graphs = [
            Summary.of(
                program.model, os.path.join(path, name), written.sizes[name], written.reports.get(name), []
            )
            for name, program in written.programs.items()
        ]
        tokens = written.generation
        return cls(path, written.task, graphs, bool(written.reports), tokens.tokens, tokens.ties, warnings)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        rows = [("Task", self.task), *(row for graph in self.graphs for row in graph.rows())]
        if self.tokens_checked:
            ties = f", but for {self.tokens_tied} within rounding of a tie" * bool(self.tokens_tied)
            rows.append(("Tokens", f"{self.tokens_checked} generated, the same as PyTorch's{ties}"))
        return rows


def verdict_of(calls: int, largest_error: float, random_outputs: Sequence[str]) -> str:
    verdict = f"against PyTorch on {calls} call{'s' * (calls != 1)}, largest error {largest_error:.2g}"
    if random_outputs:
        verdict += f"; random, so checked by shape only: {', '.join(random_outputs)}"
    return verdict


def coverage_rows(unreached: Sequence[str], tokens: int) -> list[tuple[str, str]]:
    rows = _listed("Not run", [f"{arm}: no input was found for it" for arm in unreached])
    return [*rows, ("Tokens", f"{tokens} generated, with PyTorch's logits")] if tokens else rows


def _port_rows(label: str, ports: list[Port]) -> list[tuple[str, str]]:
    return _listed(label, [str(port) for port in ports] or ["none"])


def _listed(label: str, texts: list[str]) -> list[tuple[str, str]]:
    if len(texts) > _MOST_ROWS:
        texts = [*texts[: _MOST_ROWS - 1], f"and {len(texts) - _MOST_ROWS + 1} more"]
    return [("" if index else label, text) for index, text in enumerate(texts)]
