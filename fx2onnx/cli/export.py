"""`fx2onnx export`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fx2onnx.cli import terminal
from fx2onnx.cli.loading.options import SourceOptions
from fx2onnx.cli.options import AsJson, GraphOptions, Intermediates, QuantizationOptions
from fx2onnx.core.errors import InputError, Problem, WarningKind
from fx2onnx.core.warning import expecting, warn

if TYPE_CHECKING:
    from fx2onnx.api.program import Program
    from fx2onnx.cli.loading.prepared import PreparedModel
    from fx2onnx.cli.summary import FolderSummary, Summary
    from fx2onnx.serialization.samples import SampleFiles


def export(
    source: SourceOptions,
    output: Annotated[
        str, Option("--output", "-o", metavar="PATH", help="The ONNX file to write; for hf:, a folder.")
    ],
    graph: GraphOptions,
    quantization: QuantizationOptions,
    intermediates: Intermediates = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Skip the comparison with PyTorch.")] = False,
    as_json: AsJson = False,
) -> None:
    """Export a model, check it against PyTorch, and write it as an ONNX file.

    \b
    Examples:
      fx2onnx export hf:HuggingFaceTB/SmolLM2-135M-Instruct -o smollm
      fx2onnx export hf:HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4 -o smollm
      fx2onnx export timm:resnet18.a1_in1k -o resnet.onnx
      fx2onnx export timm:resnet18.a1_in1k --quantize int8 --calibration photos -o resnet.onnx
      fx2onnx export net.py:Net --weights net.pt --input 'x=float32[batch=2,3,224,224]' -o net.onnx
    """
    output = os.path.expanduser(output)
    summary: Summary | FolderSummary
    with terminal.activity() as activity:
        activity.begin(f"Loading {source.source}")
        verify = not no_verify and _can_verify()
        options = graph.keywords() | {"quantize": quantization.settings()}
        calibration = quantization.files()
        if not source.is_from_hub or output.lower().endswith(".onnx"):
            summary = _export_file(
                source,
                output,
                options | {"intermediates": intermediates or []},
                calibration,
                quantization.pixels,
                verify,
                activity,
            )
        elif source.input_specs or source.input_files or source.part or intermediates:
            what = "--input, --inputs, --part and --intermediate are for one graph, not for a folder"
            raise InputError.of(Problem(what, None, "Give -o a name that ends in .onnx."))
        else:
            summary = _export_folder(source, output, options, calibration, verify, activity)
    if as_json:
        terminal.show_json(summary.as_json())
    else:
        terminal.show_rows(summary.rows())


def _export_file(
    source: SourceOptions,
    output: str,
    options: dict[str, Any],
    calibration: "SampleFiles | None",
    pixels: str | None,
    verify: bool,
    activity: terminal.Activity,
) -> "Summary":
    _check_output(output, source)
    from fx2onnx.cli.loading.prepared import load
    from fx2onnx.cli.summary import Summary
    from fx2onnx.pipeline.quantization.progress import reporting_to

    prepared = load(source, may_stream=not verify)
    activity.begin("Exporting")
    with reporting_to(activity):
        calls = prepared.calibration(options["quantize"], calibration, pixels)
        program = _export_model(prepared, options, calls)
    # Before saving, so that a mismatch never replaces a good file.
    report = None
    if verify:
        activity.begin("Comparing with PyTorch")
        with reporting_to(activity):
            report = program.verify()
    activity.begin(f"Writing {output}")
    program.save(output, progress=activity.advance)
    return Summary.of(program, output, activity.total, report, activity.warnings)


def _export_model(prepared: "PreparedModel", options: dict[str, Any], calibration: Any) -> "Program":
    from fx2onnx.api.export import export

    first, *others = prepared.calls
    # The training warning is for those who forgot eval(); here, training mode has to be asked for.
    with expecting(WarningKind.TRAINING):
        return export(
            prepared.model,
            first.args,
            kwargs=first.kwargs,
            examples=others,
            dynamic_shapes=prepared.dynamic_shapes,
            weights=prepared.checkpoint,
            verify=False,  # the command verifies as a step of its own
            calibration=calibration,
            **options,
        )


def _export_folder(
    source: SourceOptions,
    output: str,
    options: dict[str, Any],
    calibration: "SampleFiles | None",
    verify: bool,
    activity: terminal.Activity,
) -> "FolderSummary":
    from fx2onnx.cli.loading.hub_source import request_of
    from fx2onnx.cli.summary import FolderSummary
    from fx2onnx.integrations.pretrained import export_folder
    from fx2onnx.pipeline.quantization.progress import reporting_to

    with reporting_to(activity):
        written = export_folder(
            request_of(source), output, options, verify, activity, [calibration] if calibration else None
        )
    return FolderSummary.of(written, output, activity.warnings)


def _check_output(output: str, source: SourceOptions) -> None:
    from fx2onnx.serialization import check_destination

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
        warn(Problem(what, None, remedy, WarningKind.UNVERIFIED))
        return False
    return True
