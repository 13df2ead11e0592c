"""Decides whether an export is compared with eager when the caller has not said."""

import torch

from fx2onnx.api.program import Program, partly_unverified
from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.core.errors import ExportError, Problem, WarningKind, brief
from fx2onnx.core.pytree import leaves
from fx2onnx.runtime.session import import_onnxruntime
from fx2onnx.runtime.target_session import Runtime, RuntimeUnavailable, runtime_for

# With one of these, the user has been told already that the graph differs from eager, or cannot be run.
_KNOWN_DIFFERENCES = (WarningKind.RANDOMNESS, WarningKind.TEXT, WarningKind.PRECISION, WarningKind.RUNTIME)
# The runtime needs up to a second copy of the weights, where an export by itself needs none.
_MOST_BYTES_OF_ANY_GRAPH = 32 << 20
_MOST_BYTES_WHERE_FAULTS_ARE_LIKELY = 2 << 30  # with control flow, or in a target's own runtime


def check_by_default(program: Program) -> Problem | None:
    """Compares the export with eager if it converted control flow, or its target's runtime is installed.

    Raises VerificationError on a mismatch. Returns a warning if a check is due and cannot be made.
    """
    conversion, graph, runtime = program.conversion, program.model.graph, runtime_for(program.model)
    is_comparable = not conversion.warnings.has(*_KNOWN_DIFFERENCES)
    if not runtime and not (conversion.captured.has_converted_python and is_comparable):
        return None
    arguments = [leaf for _, leaf in leaves(conversion.source.calls) if isinstance(leaf, torch.Tensor)]
    tensors = [*ModuleState(conversion.source.model).tensors.values(), *arguments]
    if any(tensor.is_meta for tensor in tensors):
        return None
    weights = (value.const_value for value in graph.initializers.values())
    size = sum(weight.nbytes for weight in weights if weight is not None)
    is_fault_likely = runtime or any(node.op_type in ("If", "Loop") for node in graph)
    if size > _MOST_BYTES_OF_ANY_GRAPH and not is_fault_likely:
        return None
    if size > _MOST_BYTES_WHERE_FAULTS_ARE_LIKELY:
        remedy = "Pass verify=True, or verify=False."
        return _unverified(runtime, "that takes a second copy of its weights", remedy)
    try:
        return _check(program, runtime, is_comparable, is_on_cpu=all(x.is_cpu for x in tensors))
    except RuntimeUnavailable as error:
        return _unverified(runtime, error.problems[0].what, error.problems[0].remedy)


def _check(program: Program, runtime: Runtime | None, is_comparable: bool, is_on_cpu: bool) -> Problem | None:
    """Where the graph cannot be compared with eager, the target's runtime must still load it."""
    from fx2onnx.verification import CannotLoad, verify_briefly, verify_loading

    has_onnxruntime = _has_onnxruntime()
    if runtime and not (is_comparable and has_onnxruntime):
        verify_loading(program.model, runtime)
    if not is_comparable:
        return None
    if not has_onnxruntime:
        remedy = "Install onnxruntime, or pass verify=False."
        return _unverified(runtime, "ONNX Runtime cannot be imported", remedy)
    try:
        uncompared = verify_briefly(program.model, program.conversion, is_on_cpu=is_on_cpu)
    except CannotLoad as error:
        remedy = "If it is meant for another runtime, pass verify=False."
        return _unverified(runtime, error.problems[0].what, remedy)
    return partly_unverified(uncompared) if uncompared else None


def _has_onnxruntime() -> bool:
    try:
        import_onnxruntime()
    except ExportError:
        return False
    return True


def _unverified(runtime: Runtime | None, reason: str, remedy: str) -> Problem:
    why = f"is for {runtime.name}" if runtime else "converted Python control flow"
    what = f"The export {why}, and was not compared with PyTorch: {brief(reason)}"
    return Problem(what, None, remedy, WarningKind.UNVERIFIED)
