"""Exports a case for a target, runs the file in a runtime, and gives the verdict."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import onnx

import fx2onnx
from fx2onnx.core.errors import brief
from fx2onnx.runtime.session import RuntimeRejection
from fx2onnx.runtime.target_session import RUNTIMES, TargetSession
from sweeps.outcomes import Outcome, Verdict

Answers = list[Sequence[Any]]  # the outputs for each call

_SECONDS_FOR_A_CALL = 30


def outcome_of(
    case: Any,
    model: Any,
    calls: Callable[[], Sequence[tuple[Any, ...]]],
    difference_of: Callable[[fx2onnx.Program, Answers], str],
    runtime: str | None = None,
    **options: Any,
) -> Outcome:
    """The verdict on a model. A pass has the export's first warning as its detail.

    Args:
        calls: Gives the arguments of each call, the example first.
        difference_of: Says how answers differ from eager's, if they do.
        runtime: A key of `RUNTIMES`, or else ONNX Runtime runs the file.
        options: For `export`.
    """
    is_elsewhere = runtime in RUNTIMES
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", fx2onnx.ExportWarning)
            # The check in the target would turn the faults that are to be counted into refusals.
            program = fx2onnx.export(model, calls()[0], verify=False if is_elsewhere else None, **options)
        onnx.checker.check_model(program.model_proto, full_check=True)
        answers = [] if is_elsewhere else [program(*call) for call in calls()]
    except Exception as error:
        return Outcome.of_error(case, error)
    warning = next((brief(w.message) for w in caught if w.category is fx2onnx.ExportWarning), "")
    try:
        answers = answers or _answers_in(runtime, program, calls())
        verdict, fault = Verdict.WRONG, difference_of(program, answers)
    except (RuntimeRejection, TimeoutError) as error:
        verdict, fault = Verdict.FAILS, str(error) or "A call does not end."
    if not fault:
        return Outcome(case, Verdict.PASS, warning)
    if is_elsewhere and not _passes_in_onnxruntime(program, calls(), difference_of):
        fault = f"(in ONNX Runtime too) {fault}"
    if is_elsewhere and warning:
        return Outcome(case, Verdict.WARNED, f"{brief(fault)} The warning: {warning}")
    return Outcome(case, verdict, brief(fault))


def _answers_in(runtime: str, program: fx2onnx.Program, calls: Sequence[tuple[Any, ...]]) -> Answers:
    with closing(TargetSession(program.model, RUNTIMES[runtime])) as session:
        return [program._results(session.run(program._feeds(c, {}), _SECONDS_FOR_A_CALL)) for c in calls]


def _passes_in_onnxruntime(
    program: fx2onnx.Program, calls: Sequence[tuple[Any, ...]], difference_of: Callable[..., str]
) -> bool:
    """If it does, the file is right, and the fault is one that the target's runtime alone has."""
    with suppress(Exception):
        return not difference_of(program, [program(*call) for call in calls])
    return False
