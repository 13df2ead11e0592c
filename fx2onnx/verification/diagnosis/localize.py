"""Finds the cause of a mismatch, by ruling out one stage of the export after another."""

import warnings

from fx2onnx.capture.environment.patches import without_garbage_collection
from fx2onnx.core.errors import brief
from fx2onnx.verification.diagnosis.bisection import blame_a_pass
from fx2onnx.verification.diagnosis.foreign import blame_the_graph, blame_the_weights, is_as_we_export
from fx2onnx.verification.diagnosis.records import Diagnosis, Finding, Mismatch
from fx2onnx.verification.diagnosis.runtime_optimizer import blame_the_optimizer
from fx2onnx.verification.diagnosis.steps import Steps
from fx2onnx.verification.diagnosis.versions import Versions


def investigate(mismatch: Mismatch) -> Finding:
    try:
        # The export gave its warnings once already.
        with warnings.catch_warnings(action="ignore"):
            return _investigate(mismatch)
    except Exception as error:  # the mismatch is what matters, and must not be hidden by this
        what = f"The cause was not found, since the search failed: {type(error).__name__}: {brief(error)}"
        return Finding(Diagnosis("unknown"), what, "Do not use this graph.")


def _investigate(mismatch: Mismatch) -> Finding:
    trial, conversion = mismatch.trial, mismatch.trial.original.conversion
    is_whole = not trial.reference.further_outputs
    if is_whole and not mismatch.is_like_rounding and trial.accepts(mismatch.subject):
        return blame_the_optimizer(mismatch)
    if conversion is None:
        what = (
            "The operator at fault is unknown: finding it takes a trace, and fx2onnx cannot export this model"
        )
        return Finding(Diagnosis("unknown"), what, "Check that the file has these weights and this mode.")

    steps, versions = Steps(mismatch, conversion), Versions(conversion)
    with without_garbage_collection():
        exported, rewrites = versions.finished(len(conversion.options.extensions.passes))
    if finding := blame_the_weights(mismatch, exported.subject):
        return finding
    if not is_as_we_export(mismatch.subject, exported.subject):
        return steps.blame_rounding() if mismatch.is_like_rounding else blame_the_graph(mismatch, steps)
    return (
        steps.blame_the_capture()
        or steps.blame_a_lowering(versions.lowered())
        or (None if mismatch.is_like_rounding else blame_a_pass(trial, conversion, rewrites))
        or steps.blame_rounding()
    )
