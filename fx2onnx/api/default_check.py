"""Decides whether an export is compared with eager when the caller has not said."""

import torch

from fx2onnx.api.program import Program, partly_unverified
from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.core.errors import ExportError, Problem, WarningKind, brief
from fx2onnx.core.pytree import leaves
from fx2onnx.runtime.session import import_onnxruntime

# With one of these, the user has been told already that the graph differs from eager, or cannot be run.
_KNOWN_DIFFERENCES = (WarningKind.RANDOMNESS, WarningKind.TEXT, WarningKind.PRECISION, WarningKind.RUNTIME)
# The runtime needs up to a second copy of the weights, where an export by itself needs none.
_MOST_BYTES_OF_ANY_GRAPH = 32 << 20
_MOST_BYTES_WITH_CONTROL_FLOW = 2 << 30


def check_by_default(program: Program) -> Problem | None:
    """Compares the export with eager if it converted control flow and is small enough.

    Raises VerificationError on a mismatch. Returns a warning if a check is due and cannot be made.
    """
    conversion, graph = program.conversion, program.model.graph
    if not conversion.captured.has_converted_python or conversion.warnings.has(*_KNOWN_DIFFERENCES):
        return None
    arguments = [leaf for _, leaf in leaves(conversion.source.calls) if isinstance(leaf, torch.Tensor)]
    tensors = [*ModuleState(conversion.source.model).tensors.values(), *arguments]
    if any(tensor.is_meta for tensor in tensors):
        return None
    weights = (value.const_value for value in graph.initializers.values())
    size = sum(weight.nbytes for weight in weights if weight is not None)
    if size > _MOST_BYTES_OF_ANY_GRAPH and not any(node.op_type in ("If", "Loop") for node in graph):
        return None
    if size > _MOST_BYTES_WITH_CONTROL_FLOW:
        return _unverified("that takes a second copy of its weights", "Pass verify=True, or verify=False.")
    try:
        import_onnxruntime()
    except ExportError:
        return _unverified("ONNX Runtime cannot be imported", "Install onnxruntime, or pass verify=False.")

    from fx2onnx.verification import CannotLoad, verify_briefly

    try:
        uncompared = verify_briefly(program.model, conversion, is_on_cpu=all(x.is_cpu for x in tensors))
    except CannotLoad as error:
        return _unverified(error.problems[0].what, "If it is meant for another runtime, pass verify=False.")
    return partly_unverified(uncompared) if uncompared else None


def _unverified(reason: str, remedy: str) -> Problem:
    what = f"The export converted Python control flow, and was not compared with PyTorch: {brief(reason)}"
    return Problem(what, None, remedy, WarningKind.UNVERIFIED)
