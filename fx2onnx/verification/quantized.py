"""Holds a quantized graph to its budget of error. The float graph is what is compared with eager."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from fx2onnx.core.errors import InputError, Problem, VerificationError
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.pipeline.quantization.calls import read_calls, stored_calls
from fx2onnx.pipeline.quantization.measurement import Judge
from fx2onnx.pipeline.quantization.progress import progress_bar
from fx2onnx.pipeline.quantization.quantizer import BUDGET_KEY, PRECISION_KEY, Quantized, with_measurement
from fx2onnx.pipeline.quantization.report import QuantizationReport, counted
from fx2onnx.pipeline.quantizing import judge_for
from fx2onnx.pipeline.stages import Converted
from fx2onnx.runtime.target_session import TargetRejection, runtime_for
from fx2onnx.verification.diagnosis.target_runtime import diagnose_target
from fx2onnx.verification.target_checker import failure_in_target, load_in_target

_WORST_NAMED = 3
# The search stops at the budget in ONNX Runtime. Another runtime rounds otherwise, and may end just past it.
_MOST_EXCESS_IN_A_TARGET = 1.25
_LEAST_RTOL_OF_INNER_VALUES = 0.5  # runtimes quantize activations differently


def measure_quantized(
    model: ir.Model, quantized: Quantized, reference: Converted, examples: Sequence[Any] = ()
) -> QuantizationReport:
    """The report, with the model's error against the float `reference` on its calls and on `examples`.

    Raises VerificationError if the model is within its budget, but not in the runtime of its target.
    """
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
        report = with_measurement(report, judge, judge.measure(model))
        if report.error is None or not report.is_within_budget:
            return report
        runtime, error = _measure_in_target(model, judge, report.error, report.budget)
    return replace(report, target_runtime=runtime, target_error=error)


def _measure_in_target(
    model: ir.Model, judge: Judge, usual: float, budget: float
) -> tuple[str, float | None]:
    """The runtime of the model's target and the error there, if it can be used. `usual` is ONNX Runtime's."""
    if (runtime := runtime_for(model)) is None or judge.in_segments:  # no streamed model is loaded whole
        return "", None
    given: dict[ir.Value, Any] = {}

    def run(inputs: list[Any]) -> list[Any]:
        given.update(zip(model.graph.inputs, inputs))
        return session.run({value.name or "": feed for value, feed in given.items()})

    try:
        with closing(load_in_target(model, runtime)) as session:
            error = judge.error_of(run)
    except TargetRejection as rejection:
        raise failure_in_target(model, runtime, rejection, given) from None
    if error <= max(budget, _MOST_EXCESS_IN_A_TARGET * usual):
        return session.description, error
    what = f"Its {judge.metric.name} is {error:.3g} there, and {usual:.3g} in ONNX Runtime."
    problem = Problem(f"{what} The budget is {budget:g}.", None, "Use another scheme, or more bits.")
    finding = diagnose_target(model, runtime, given, least_rtol=_LEAST_RTOL_OF_INNER_VALUES)
    headline = f"The quantized graph is too far from the float graph in {session.description}"
    failure = VerificationError.of(problem, *finding.problems(), headline=headline)
    failure.diagnosis = finding.diagnosis
    raise failure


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
    runtime, error_there = _measure_in_target(file, judge, error, budget)
    verdict += f" ({error_there:.3g} in {runtime})" if runtime else ""
    return f"{settings.precision}, {verdict}, within the budget of {budget:g}"
