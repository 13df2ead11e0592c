"""`fx2onnx verify`."""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fx2onnx.cli import terminal
from fx2onnx.cli.loading.options import SourceOptions
from fx2onnx.cli.options import AsJson
from fx2onnx.core.errors import VerificationError

if TYPE_CHECKING:
    import onnx_ir as ir

    from fx2onnx.verification import Report

_BATCH, _OTHER_SIZE = 2, 32


def verify(
    file: Annotated[str, Argument(metavar="FILE", help="The ONNX file, from any exporter.")],
    source: SourceOptions,
    rtol: Annotated[
        float | None, Option("--rtol", metavar="X", help="The relative tolerance. By default, the dtype's.")
    ] = None,
    atol: Annotated[
        float | None, Option("--atol", metavar="X", help="The absolute tolerance. By default, to scale.")
    ] = None,
    reproducer: Annotated[
        str | None,
        Option("--reproducer", metavar="FILE.py", help="On a mismatch, write a script that shows it."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare an ONNX file with its PyTorch model, and find the operator at which they diverge.

    A file that was exported for OpenVINO or tract also runs there, if that is installed.

    \b
    Examples:
      fx2onnx verify resnet.onnx timm:resnet18.a1_in1k
      fx2onnx verify net.onnx net.py:Net --weights net.pt --input 'x=float32[2,3,224,224]'
    """
    try:
        with terminal.activity() as activity:
            activity.begin(f"Loading {file}")
            from fx2onnx.cli.loading.prepared import load
            from fx2onnx.verification import load_graph, verify_file

            graph = load_graph(os.path.expanduser(file))
            activity.begin(f"Loading {source.source}")
            prepared = load(source, default_inputs=_inputs_like(graph.graph))
            activity.begin("Comparing with PyTorch")
            report = verify_file(graph, prepared.model, prepared.calls, rtol, atol, reproducer)
    except VerificationError as error:
        if not as_json:
            raise
        diagnosis = error.diagnosis and asdict(error.diagnosis)
        terminal.show_json({"verified": False, "error": str(error), "diagnosis": diagnosis})
        raise typer.Exit(1) from None
    if as_json:
        terminal.show_json({"verified": True, **asdict(report)})
    else:
        terminal.show_rows(_rows_of(report))


def _inputs_like(graph: "ir.Graph") -> list[str]:
    """The graph's inputs in the notation of `--input`, or none if one is not a plain tensor."""
    from fx2onnx.cli.summary import ValueInfo

    infos = [ValueInfo.of(value) for value in graph.inputs if value.name not in graph.initializers]
    if not all(info.dtype.isidentifier() and info.shape is not None for info in infos):
        return []
    sizes: dict[str | None, int] = {}

    def size_of(axis: int, size: int | str | None) -> int:
        return size if isinstance(size, int) else sizes.setdefault(size, _OTHER_SIZE if axis else _BATCH)

    return [
        (f"{info.name}=" if info.name.isidentifier() else "")
        + f"{info.dtype}{[size_of(*pair) for pair in enumerate(info.shape or ())]}"
        for info in infos
    ]


def _rows_of(report: "Report") -> list[tuple[str, str]]:
    from fx2onnx.cli.summary import coverage_rows, runtime_rows, verdict_of

    rows = [("Verified", verdict_of(len(report.calls), report.largest_error, report.random_outputs))]
    if report.quantized:
        rows = [("Quantized", report.quantized), ("Verified", f"the float graph {rows[0][1]}")]
    rows += (("", f"{call.description}: {call.largest_error:.2g}") for call in report.calls)
    rows += runtime_rows(report.runtime, report.runtime_note)
    if report.skipped:
        rows.append(
            ("Skipped", f"{'; '.join(report.skipped)} (rejected by the model, warned of, or too large)")
        )
    if report.sensitive_outputs:
        rows.append(("Sensitive", f"{', '.join(report.sensitive_outputs)} (rounding moves PyTorch's as far)"))
    if report.inconclusive:
        rows.append(("Unclear", f"{'; '.join(report.inconclusive)} (PyTorch has no one right answer)"))
    rows += (("Not compared", note) for note in report.uncompared)
    return rows + coverage_rows(report.unreached, report.tokens_checked)
