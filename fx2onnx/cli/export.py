"""`fx2onnx export`."""

import os
import warnings
from pathlib import Path
from typing import Annotated

from typer import Option

from fx2onnx.cli import terminal
from fx2onnx.cli.options import AsJson, GraphOptions, SourceOptions
from fx2onnx.errors import ExportWarning, InputError, Problem


def export(
    source: SourceOptions,
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    graph: GraphOptions,
    no_verify: Annotated[bool, Option("--no-verify", help="Skip the comparison with PyTorch.")] = False,
    as_json: AsJson = False,
) -> None:
    """Export a model, check it against PyTorch, and write it as an ONNX file.

    \b
    Examples:
      fx2onnx export timm:resnet18.a1_in1k -o resnet.onnx
      fx2onnx export net.py:Net --weights net.pt --input 'x=float32[batch=2,3,224,224]' -o net.onnx
    """
    output = os.path.expanduser(output)
    with terminal.activity() as activity:
        activity.begin(f"Loading {source.source}")
        _check_output(output, source)
        from fx2onnx.cli.loading import load
        from fx2onnx.cli.summary import Summary

        subject = load(source)
        activity.begin("Exporting")
        program = subject.export(graph)
        # Before saving, so that a mismatch never replaces a good file.
        report = None
        if not no_verify and _can_verify():
            activity.begin("Comparing with PyTorch")
            report = program.verify()
        activity.begin(f"Writing {output}")
        program.save(output, progress=activity.advance)

    summary = Summary.of(program.model, output, activity.total, report, activity.warnings)
    if as_json:
        terminal.show_json(summary.as_json())
    else:
        terminal.show_rows(summary.rows())


def _check_output(output: str, source: SourceOptions) -> None:
    from fx2onnx.saving import check_destination

    check_destination(output)
    if Path(output).exists() and any(os.path.exists(f) and f.samefile(output) for f in source.files):
        what = f"{output} is one of the files that the model is read from"
        raise InputError.of(Problem(what, None, "Give -o another name, such as model.onnx."))


def _can_verify() -> bool:
    try:
        import onnxruntime  # noqa: F401
    except ImportError as error:
        what = f"The export was not verified, because ONNX Runtime cannot be imported: {error}"
        remedy = "Install it with `pip install onnxruntime`, or pass --no-verify."
        warnings.warn(str(Problem(what, None, remedy)), ExportWarning, stacklevel=1)
        return False
    return True
