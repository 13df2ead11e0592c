"""The check that an export gets by default if it converted the model's Python control flow, or if the
runtime of its target is installed.

The caller did not ask for this check, so it is brief, and raises only for a definite fault.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from fx2onnx.core.errors import Problem, VerificationError
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.runtime.target_session import Runtime, runtime_for
from fx2onnx.verification.calls.effort import QUICK, QUICK_IN_TARGET
from fx2onnx.verification.checker import CannotLoad, Checker
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.reference import ReferenceModel
from fx2onnx.verification.compare.trial import Strictness
from fx2onnx.verification.target_checker import load_in_target
from fx2onnx.verification.verifier import ANY_FAILURE, Verifier, checks_in

_RTOL_OF_ACCELERATORS = 1e-2  # they may compute float32 products in TF32


def verify_briefly(model: ir.Model, conversion: Conversion, *, is_on_cpu: bool) -> tuple[str, ...]:
    """Checks a few calls against eager, within a short time. Returns what could not be compared.

    Raises VerificationError on a mismatch, and `CannotLoad` if the runtime cannot load the graph.
    """
    least_rtol = 0.0 if is_on_cpu else _RTOL_OF_ACCELERATORS
    reference_model = ReferenceModel.of(conversion)
    tested = reference_model.symbolics.runnable_part(GraphUnderTest.of(model))
    checker = Checker(tested, Strictness(least_rtol=least_rtol), feeds_weights=True)
    expected = ANY_FAILURE if checks_in(model, conversion) else ()
    runtime = runtime_for(model)
    effort = QUICK_IN_TARGET if runtime else QUICK
    with _saying_why(runtime):
        Verifier(reference_model, checker, effort, expected_failures=expected, is_default_check=True).run()
    return tuple(reference_model.symbolics.uncompared)


def verify_loading(model: ir.Model, runtime: Runtime) -> None:
    """Raises VerificationError if the runtime cannot load the graph."""
    with _saying_why(runtime):
        load_in_target(model, runtime).close()


@contextmanager
def _saying_why(runtime: Runtime | None) -> Iterator[None]:
    """Adds to a mismatch why the graph was checked, and lets one pass that is only rounding."""
    try:
        yield
    except CannotLoad:
        raise
    except VerificationError as error:
        if error.diagnosis is None or error.diagnosis.cause != "rounding":
            reason = "the export converted the model's Python control flow"
            reason = f"{runtime.name} is its target, and is installed" if runtime else reason
            remedy = "To write it all the same, pass verify=False."
            why = Problem(f"The graph was checked because {reason}.", None, remedy)
            error.args, error.problems = (f"{error}\n\n{why}",), (*error.problems, why)
            raise
