"""Finds the cause of a mismatch, by ruling out one stage of the export after another."""

import warnings

from fx2onnx.capture.environment.patches import without_garbage_collection
from fx2onnx.core.errors import brief
from fx2onnx.verification.diagnosis.bisection import diagnose_passes
from fx2onnx.verification.diagnosis.foreign import diagnose_graph, diagnose_weights, is_as_we_export
from fx2onnx.verification.diagnosis.records import Diagnosis, Finding, Mismatch
from fx2onnx.verification.diagnosis.runtime_optimizer import diagnose_optimizer
from fx2onnx.verification.diagnosis.steps import TraceDiagnoser
from fx2onnx.verification.diagnosis.versions import Versions


def investigate(mismatch: Mismatch) -> Finding:
    """The cause of a mismatch. If the search itself fails, the cause is "unknown"."""
    try:
        # The export gave its warnings once already.
        with warnings.catch_warnings(action="ignore"):
            return _investigate(mismatch)
    except Exception as error:  # the mismatch is what matters, and must not be hidden by this
        what = f"The cause was not found, since the search failed: {type(error).__name__}: {brief(error)}"
        return Finding(Diagnosis("unknown"), what, "Do not use this graph.")


def _investigate(mismatch: Mismatch) -> Finding:
    test_call, conversion = mismatch.test_call, mismatch.test_call.reference_model.conversion
    is_whole = not test_call.reference.further_outputs
    if is_whole and not mismatch.is_like_rounding and test_call.accepts(mismatch.tested):
        return diagnose_optimizer(mismatch)
    if conversion is None:
        what = (
            "The operator at fault is unknown: finding it takes a trace, and fx2onnx cannot export this model"
        )
        return Finding(Diagnosis("unknown"), what, "Check that the file has these weights and this mode.")

    diagnoser, versions = TraceDiagnoser(mismatch, conversion), Versions(conversion)
    with without_garbage_collection():
        exported, rewrites = versions.finished(len(conversion.options.extensions.passes))
    if finding := diagnose_weights(mismatch, exported.tested):
        return finding
    if not is_as_we_export(mismatch.tested, exported.tested):
        return (
            diagnoser.diagnose_rounding()
            if mismatch.is_like_rounding
            else diagnose_graph(mismatch, diagnoser)
        )
    return (
        diagnoser.diagnose_capture()
        or diagnoser.diagnose_lowerings(versions.lowered())
        or (None if mismatch.is_like_rounding else diagnose_passes(test_call, conversion, rewrites))
        or diagnoser.diagnose_rounding()
    )
