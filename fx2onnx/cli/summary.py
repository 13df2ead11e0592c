"""The summary of an exported file or folder that `fx2onnx export` prints."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

import onnx_ir as ir
from rich.filesize import decimal

from fx2onnx.pipeline.quantization.report import QuantizationReport, json_fields
from fx2onnx.verification import Report

if TYPE_CHECKING:
    from fx2onnx.api.program import Program
    from fx2onnx.integrations.huggingface.folder import WrittenFolder

_MOST_ROWS = 8


@dataclass(frozen=True)
class ValueInfo:
    """The name, dtype and shape of an input or an output of the graph."""

    name: str
    dtype: str
    shape: list[int | str | None] | None

    @classmethod
    def of(cls, value: ir.Value) -> Self:
        """The description of an ONNX value."""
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
    """The facts about one exported file. Its fields are the keys of `--json`."""

    path: str
    bytes: int  # with the external data file, if there is one
    opset: int
    nodes: int
    inputs: list[ValueInfo]
    outputs: list[ValueInfo]
    verified: bool
    runtime: str | None  # in which it was verified
    runtime_note: str  # why that is not the target's own, if it is not
    calls_checked: int
    largest_error: float | None
    outputs_checked_by_shape_only: list[str]
    unreached: list[str]
    tokens_checked: int
    warnings: list[str]
    quantization: QuantizationReport | None

    @classmethod
    def of(cls, program: "Program", path: str, size: int, report: Report | None, warnings: list[str]) -> Self:
        """The summary of a model that was written to `path`. `report` is None if it was not verified."""
        model = program.model
        return cls(
            path=path,
            bytes=size,
            opset=model.opset_imports[""],
            nodes=sum(1 for _ in model.graph.all_nodes()),
            inputs=[ValueInfo.of(value) for value in model.graph.inputs],
            outputs=[ValueInfo.of(value) for value in model.graph.outputs],
            verified=report is not None,
            runtime=report.runtime if report else None,
            runtime_note=report.runtime_note if report else "",
            calls_checked=len(report.calls) if report else 0,
            largest_error=report.largest_error if report else None,
            outputs_checked_by_shape_only=list(report.random_outputs) if report else [],
            unreached=list(report.unreached) if report else [],
            tokens_checked=report.tokens_checked if report else 0,
            warnings=warnings,
            quantization=program.quantization,
        )

    def as_json(self) -> dict[str, Any]:
        """The fields, as `--json` prints them."""
        return asdict(self, dict_factory=json_fields)

    def rows(self) -> list[tuple[str, str]]:
        """The labels and texts to print."""
        return [
            ("Wrote", self.path),
            *_value_rows("Inputs", self.inputs),
            *_value_rows("Outputs", self.outputs),
            ("Nodes", f"{self.nodes:,} at opset {self.opset}"),
            *(self.quantization.rows() if self.quantization else [("Size", decimal(self.bytes))]),
            ("Verified", self._verdict()),
            *runtime_rows(self.runtime, self.runtime_note),
            *coverage_rows(self.unreached, self.tokens_checked),
        ]

    def _verdict(self) -> str:
        if not self.verified:
            return "no"
        verdict = verdict_of(self.calls_checked, self.largest_error or 0, self.outputs_checked_by_shape_only)
        return f"the float graph {verdict}" if self.quantization else verdict


@dataclass(frozen=True)
class FolderSummary:
    """The facts about an exported folder. Its fields are the keys of `--json`."""

    path: str
    task: str
    graphs: list[Summary]
    verified: bool
    tokens_checked: int
    tokens_tied: int  # where PyTorch picks another token, whose logit is the same within rounding
    warnings: list[str]

    @classmethod
    def of(cls, written: "WrittenFolder", path: str, warnings: list[str]) -> Self:
        """The summary of a folder that was written to `path`."""
        graphs = [
            Summary.of(program, os.path.join(path, name), written.sizes[name], written.reports.get(name), [])
            for name, program in written.programs.items()
        ]
        tokens = written.generation
        return cls(path, written.task, graphs, bool(written.reports), tokens.tokens, tokens.ties, warnings)

    def as_json(self) -> dict[str, Any]:
        """The fields, as `--json` prints them."""
        return asdict(self, dict_factory=json_fields)

    def rows(self) -> list[tuple[str, str]]:
        """The labels and texts to print."""
        rows = [("Task", self.task), *(row for graph in self.graphs for row in graph.rows())]
        if self.tokens_checked:
            ties = f", but for {self.tokens_tied} within rounding of a tie" if self.tokens_tied else ""
            by = " by the float graph" if any(graph.quantization for graph in self.graphs) else ""
            rows.append(("Tokens", f"{self.tokens_checked} generated{by}, the same as PyTorch's{ties}"))
        return rows


def verdict_of(calls: int, largest_error: float, random_outputs: Sequence[str]) -> str:
    """The text of the `Verified` row."""
    noun = "call" if calls == 1 else "calls"
    verdict = f"against PyTorch on {calls} {noun}, largest error {largest_error:.2g}"
    if random_outputs:
        verdict += f"; random, so checked by shape only: {', '.join(random_outputs)}"
    return verdict


def runtime_rows(runtime: str | None, note: str) -> list[tuple[str, str]]:
    """The rows that say where the graph was verified, and why not in its target's own runtime."""
    return _listed("Runtime", [text for text in (runtime, note) if text])


def coverage_rows(unreached: Sequence[str], tokens: int) -> list[tuple[str, str]]:
    """The rows for branches that verification did not reach, and for the tokens that it compared."""
    rows = _listed("Not run", [f"{branch}: no input was found for it" for branch in unreached])
    return [*rows, ("Tokens", f"{tokens} generated, with PyTorch's logits")] if tokens else rows


def _value_rows(label: str, infos: list[ValueInfo]) -> list[tuple[str, str]]:
    return _listed(label, [str(info) for info in infos] or ["none"])


def _listed(label: str, texts: list[str]) -> list[tuple[str, str]]:
    if len(texts) > _MOST_ROWS:
        texts = [*texts[: _MOST_ROWS - 1], f"and {len(texts) - _MOST_ROWS + 1} more"]
    return [("" if index else label, text) for index, text in enumerate(texts)]
