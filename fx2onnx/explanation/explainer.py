"""`explain`: an export that keeps a call log, and goes on as far as it can."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fx2onnx.capture.provenance.call_log import CallLog
from fx2onnx.core.errors import CaptureError, Location, Problem
from fx2onnx.explanation.describing import Describer
from fx2onnx.explanation.outcomes import ExportRecorder, outcomes_of
from fx2onnx.explanation.records import Outcome
from fx2onnx.explanation.result import Explanation
from fx2onnx.extensions import registered
from fx2onnx.passes.quantization.settings import Quantization, quantization_of
from fx2onnx.pipeline.options import Options
from fx2onnx.pipeline.preparation import prepare
from fx2onnx.pipeline.quantization.calls import check_calibration
from fx2onnx.targets import target_named


def explain(
    model: Any,
    args: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    examples: Sequence[Any] = (),
    dynamic_shapes: Any = None,
    opset_version: int | None = None,
    target: str = "portable",
    optimize: bool = True,
    custom_translation_table: Mapping[Any, Callable[..., Any]] | None = None,
    state_as_inputs: bool = False,
    native_dtypes: bool = False,
    quantize: str | Quantization | None = None,
    calibration: Iterable[Any] | None = None,
) -> Explanation:
    """Shows each operator that the model calls: its steps, its code, its ONNX nodes and its cost.

    The arguments are those of `export`. Print the result, show it in a notebook, or save it as a page.
    A model that cannot be exported is explained all the same, with what blocks it marked.
    """
    options = Options(
        dynamic_shapes=dynamic_shapes,
        opset_version=opset_version,
        target=target_named(target, native_dtypes),
        optimize=optimize,
        extensions=registered(custom_translation_table),
        state_as_inputs=state_as_inputs,
        quantize=quantization_of(quantize),
    )
    check_calibration(calibration, options.quantize is not None)
    source, options = prepare(model, args, kwargs, examples, options)
    call_log, recorder = CallLog(), ExportRecorder()
    try:
        blockers = recorder.run(source, options, call_log, calibration)
    except CaptureError as error:
        blockers, warnings = error.problems or (Problem(str(error), None, ""),), []
        describer = Describer(call_log, options.extensions.lowerings, updates=())
        operations = [describer.describe(operation, Outcome()) for operation in describer.operations]
        for problem in blockers:
            outcome = Outcome(blocker=f"{problem.what} {problem.remedy}")
            operations.append(describer.at(problem.location or Location(), "", "tracing stops here", outcome))
    else:
        warnings, options = list(recorder.conversion.warnings), recorder.conversion.options
        describer = Describer(call_log, options.extensions.lowerings, recorder.conversion.captured.updates)
        outcomes = outcomes_of(recorder, describer.operations)
        operations = [describer.describe(operation, outcome) for operation, outcome in outcomes.items()]

    return Explanation(
        model=source.name,
        opset=options.opset,
        target=options.target.name,
        sizes=_example_sizes(call_log),
        module_types=describer.module_types(),
        operations=tuple(operations),
        blockers=blockers,
        warnings=tuple(warnings),
        quantization=recorder.quantization,
    )


def _example_sizes(call_log: CallLog) -> dict[str, int]:
    shape_env = call_log.tracer.shape_env
    free = {
        symbol: size for symbol, size in call_log.sizes.sizes.items() if shape_env.replace(symbol) == symbol
    }
    return {size.dimension.name: int(shape_env.hints[symbol]) for symbol, size in free.items()}
