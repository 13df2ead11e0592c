"""The check that an export gets by default if it rewrote the model's Python or merged paths through it.

Nobody asked for it, so it is brief, copies no weights, and raises only for a definite fault.
"""

from typing import TYPE_CHECKING

import torch

from fx2onnx.capture.weights import Members
from fx2onnx.errors import ExportError, Problem, VerificationError, WarningKind, brief
from fx2onnx.runtime import import_onnxruntime
from fx2onnx.structure import leaves
from fx2onnx.verification.checker import CannotLoad, Checker
from fx2onnx.verification.effort import QUICK
from fx2onnx.verification.reference import Original
from fx2onnx.verification.subject import Subject
from fx2onnx.verification.trial import Strictness
from fx2onnx.verification.verifier import ANY_FAILURE, Verifier, checks_in

if TYPE_CHECKING:
    from fx2onnx.program import Program

# With one of these, the user has been told already that the graph differs from eager, or cannot be run.
_KNOWN_DIFFERENCES = (WarningKind.RANDOMNESS, WarningKind.TEXT, WarningKind.PRECISION, WarningKind.RUNTIME)
_RTOL_OF_ACCELERATORS = 1e-2  # they may compute float32 products in TF32
_WHY = Problem(
    "The graph was checked because the export converted the model's Python control flow.",
    None,
    "To write it all the same, pass verify=False.",
)


def verify_unasked(program: "Program") -> Problem | None:
    """Raises VerificationError on a mismatch. Returns a warning if the runtime cannot make the check."""
    conversion = program.conversion
    values = [
        *Members(conversion.source.model).tensors.values(),
        *dict(leaves(conversion.source.calls)).values(),
    ]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if conversion.has_warning(*_KNOWN_DIFFERENCES) or any(tensor.is_meta for tensor in tensors):
        return None
    try:
        import_onnxruntime()
    except ExportError:
        return _unverified("ONNX Runtime cannot be imported", "Install onnxruntime, or pass verify=False.")

    least_rtol = 0.0 if all(tensor.is_cpu for tensor in tensors) else _RTOL_OF_ACCELERATORS
    checker = Checker(Subject.of(program.model), Strictness(least_rtol=least_rtol))
    checker.shares_weights = True
    verifier = Verifier(Original.of(conversion), checker, QUICK)
    verifier.is_unasked, verifier.checks = True, ANY_FAILURE if checks_in(program) else ()
    try:
        verifier.run()
    except CannotLoad as error:
        return _unverified(error.problems[0].what, "If it is meant for another runtime, pass verify=False.")
    except VerificationError as error:
        if error.diagnosis is None or error.diagnosis.cause != "rounding":
            error.args, error.problems = (f"{error}\n\n{_WHY}",), (*error.problems, _WHY)
            raise
    return None


def _unverified(reason: str, remedy: str) -> Problem:
    what = f"The export converted Python control flow, and was not compared with PyTorch: {brief(reason)}"
    return Problem(what, None, remedy, WarningKind.UNVERIFIED)
