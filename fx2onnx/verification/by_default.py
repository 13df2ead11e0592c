"""The check that an export gets by default if it converted the model's Python control flow.

The caller did not ask for this check, so it is brief, and raises only for a definite fault.
"""

import onnx_ir as ir

from fx2onnx.core.errors import Problem, VerificationError
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.verification.calls.effort import QUICK
from fx2onnx.verification.checker import CannotLoad, Checker
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.reference import ReferenceModel
from fx2onnx.verification.compare.trial import Strictness
from fx2onnx.verification.verifier import ANY_FAILURE, Verifier, checks_in

_RTOL_OF_ACCELERATORS = 1e-2  # they may compute float32 products in TF32
_WHY = Problem(
    "The graph was checked because the export converted the model's Python control flow.",
    None,
    "To write it all the same, pass verify=False.",
)


def verify_briefly(model: ir.Model, conversion: Conversion, *, is_on_cpu: bool) -> tuple[str, ...]:
    """Checks a few calls against eager, within a short time. Returns what could not be compared.

    Raises VerificationError on a mismatch, and `CannotLoad` if the runtime cannot load the graph.
    """
    least_rtol = 0.0 if is_on_cpu else _RTOL_OF_ACCELERATORS
    reference_model = ReferenceModel.of(conversion)
    tested = reference_model.symbolics.runnable_part(GraphUnderTest.of(model))
    checker = Checker(tested, Strictness(least_rtol=least_rtol), feeds_weights=True)
    expected = ANY_FAILURE if checks_in(model, conversion) else ()
    verifier = Verifier(reference_model, checker, QUICK, expected_failures=expected, is_default_check=True)
    try:
        verifier.run()
    except CannotLoad:
        raise
    except VerificationError as error:
        if error.diagnosis is None or error.diagnosis.cause != "rounding":
            error.args, error.problems = (f"{error}\n\n{_WHY}",), (*error.problems, _WHY)
            raise
    return tuple(reference_model.symbolics.uncompared)
