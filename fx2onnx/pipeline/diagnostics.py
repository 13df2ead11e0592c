"""The errors, warnings and restarts that a lowered graph gives rise to."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
from torch import fx

from fx2onnx.capture.driver import NeedsStaticSizes
from fx2onnx.capture.environment.signals import Restart
from fx2onnx.capture.inputs.source import Source
from fx2onnx.core.errors import CaptureError, InputError, Problem, WarningKind
from fx2onnx.core.onnx_graph import sources_of
from fx2onnx.core.symbolic import NeedsStaticSize
from fx2onnx.interpreter.failures import Failure, failures_in, report
from fx2onnx.interpreter.weights import weights_without_data
from fx2onnx.pipeline.conversion import Conversion


class NeedsOtherOpset(Restart):
    """The opset was left to us, and the target's default one does not suit the graph."""

    def __init__(self, opset: int, reason: str) -> None:
        super().__init__(f"{reason} opset {opset}")
        self.opset = opset


def check_lowered(conversion: Conversion, model: ir.Model, values: Mapping[fx.Node, Any]) -> None:
    """Raises if the graph, free of dead code, cannot be finished. Adds the warning about state."""
    options = conversion.options
    opset = options.opset_version or options.target.kernels.newest_runnable_opset(model)
    if opset < options.opset:
        raise NeedsOtherOpset(opset, "the runtime has kernels for the graph only up to")
    if failures := failures_in(model):
        if names := _dimensions_to_specialize(conversion, failures):
            raise NeedsStaticSizes(names)
        raise report(failures, conversion.source.name, options.opset)
    if conversion.weights:
        _require_data(conversion, model)
    conversion.warnings.add(*_state_warnings(conversion, model, values))


def mode_warnings(source: Source) -> list[Problem]:
    """The warning for a model in training mode, if it is."""
    what = "The model is in training mode, so dropout and batch statistics are exported."
    return [Problem(what, None, "Call model.eval().", WarningKind.TRAINING)] if source.is_training() else []


def too_many_traces(limit: int) -> CaptureError:
    """The error for an export that keeps restarting."""
    what = f"The model's branches and loops were not resolved in {limit} traces."
    return CaptureError.of(
        Problem(what, None, "Give each variable one structure, dtype and rank on every path.")
    )


def _dimensions_to_specialize(conversion: Conversion, failures: Sequence[Failure]) -> set[str]:
    """The dimensions that failed lowerings need to be static, of those that need not stay dynamic."""
    names: set[str] = set()
    for failure in failures:
        cause: BaseException | None = failure.cause
        while cause is not None and not isinstance(cause, NeedsStaticSize):
            cause = cause.__cause__
        if cause is not None:
            names |= conversion.captured.sizes.optional_names(cause.expr)
    return names


def _require_data(conversion: Conversion, model: ir.Model) -> None:
    """A graph whose weights are replaced must take all their values from the replacements."""
    if absent := weights_without_data(model):
        what = (
            f"{len(absent)} tensor(s) on the meta device are not among the weights given: {', '.join(absent)}"
        )
        remedy = "Check their names. Create buffers that are not persistent on the CPU."
        raise InputError.of(Problem(what, None, remedy))
    for node in conversion.captured.graph.find_nodes(op="get_attr", sort=False):
        if (weight := node.meta["weight"]).is_baked_in and weight.name in conversion.weights:
            what = f"The model's Python reads the value of {weight.name}, so it cannot be replaced"
            raise InputError.of(Problem(what, None, "Load it into the model, and export again."))


def _state_warnings(conversion: Conversion, model: ir.Model, values: Mapping[fx.Node, Any]) -> list[Problem]:
    captured = conversion.captured
    if conversion.options.state_as_inputs or not captured.updates:
        return []
    read = sources_of(model.graph.outputs[: len(conversion.signature.outputs)])
    names = [u.name for u in captured.updates if u.name not in captured.caches and values[u.before] in read]
    what = f"The result depends on {', '.join(names)}, which forward updates."
    what += " Every run starts from today's value."
    remedy = "To carry it from call to call, pass state_as_inputs=True."
    return [Problem(what, None, remedy, WarningKind.STATE)] if names else []
