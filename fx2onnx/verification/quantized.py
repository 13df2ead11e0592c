"""Holds a quantized graph to its budget of error. The float graph is what is compared with eager."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from fx2onnx.core.errors import InputError, Problem, VerificationError
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.pipeline.quantization.calls import read_calls, stored_calls
from fx2onnx.pipeline.quantization.progress import progress_bar
from fx2onnx.pipeline.quantization.quantizer import BUDGET_KEY, PRECISION_KEY, Quantized, with_measurement
from fx2onnx.pipeline.quantization.report import QuantizationReport, counted
from fx2onnx.pipeline.quantizing import judge_for
from fx2onnx.pipeline.stages import Converted

_WORST_NAMED = 3


def measure_quantized(
    model: ir.Model, quantized: Quantized, reference: Converted, examples: Sequence[Any] = ()
) -> QuantizationReport:
    """The report, with the model's error against the float `reference` on its calls and on `examples`."""
    conversion, report = reference.conversion, quantized.report
    further = stored_calls(
        reference.model.graph, conversion.source, conversion.signature, examples, "example"
    )
    if further:
        report = replace(
            report, measured_on=f"{quantized.calls.description} and {counted(len(further), 'further call')}"
        )
    else:
        report = replace(report, measured_on=quantized.calls.description)
    judge = judge_for(reference, [*quantized.calls.measured, *further])
    with progress_bar():
        return with_measurement(report, judge, judge.measure(model))


def require_within_budget(report: QuantizationReport) -> None:
    """Raises VerificationError if quantization has ruined the graph."""
    if report.is_within_budget:
        return
    what = f"Its {report.metric} on {report.measured_on} is {report.error:.3g}."
    what += f" The budget is {report.budget:g}."
    first = "Give `calibration`, use" if not report.calibration_calls else "Use"
    remedy = f"{first} more bits, or set max_error: layers are kept wider until it is met."
    worst = [
        Problem(f"Among the worst layers is {layer}", None, "") for layer in report.layers[:_WORST_NAMED]
    ]
    raise VerificationError.of(
        Problem(what, None, remedy),
        *worst,
        headline=f"The graph in {report.precision} is too far from the float graph",
    )


def check_quantized_file(file: ir.Model, reference: Converted) -> str:
    """Raises unless a quantized file is near the float `reference` on its examples. Says how near.

    A budget below the default was met on calibration data, which the examples may not resemble.
    """
    graph, conversion = reference.model.graph, reference.conversion
    if (len(file.graph.inputs), len(file.graph.outputs)) != (len(graph.inputs), len(graph.outputs)):
        what = "The quantized file has other inputs or outputs than the model's export"
        raise InputError.of(Problem(what, None, "Check that it was exported from this model."))
    calls = read_calls(graph, conversion.source, conversion.signature, None)
    judge = judge_for(reference, calls.measured)
    try:
        settings = Quantization(
            file.metadata_props[PRECISION_KEY], max_error=float(file.metadata_props[BUDGET_KEY])
        )
    except (KeyError, ValueError):
        raise InputError("The file's note of its quantization is damaged. Export it again.") from None
    budget = max(settings.max_error or 0, judge.metric.default_budget(settings.precision))
    error = judge.measure(file).error
    verdict = f"{judge.metric.name} {error:.3g} on {calls.description}"
    if error > budget:
        remedy = "Check that the file is from this model, and give inputs like its calibration data."
        headline = f"The file in {settings.precision} is too far from the model"
        raise VerificationError.of(
            Problem(f"It has a {verdict}. The budget is {budget:g}.", None, remedy), headline=headline
        )
    return f"{settings.precision}, {verdict}, within the budget of {budget:g}"
