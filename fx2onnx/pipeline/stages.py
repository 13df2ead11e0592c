"""The stages of an export, in order: capture, lowering, and the passes."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir
from torch import fx

from fx2onnx import decompositions  # noqa: F401 - fills the tracer's tables
from fx2onnx.builder import Builder, Origin, empty_model
from fx2onnx.capture.driver import RetraceHints, capture
from fx2onnx.capture.environment.patches import without_garbage_collection
from fx2onnx.capture.environment.signals import Restart
from fx2onnx.capture.inputs.source import Source
from fx2onnx.capture.provenance.call_log import CallLog
from fx2onnx.capture.provenance.intermediates import add_intermediates, call_log_for, choices_of
from fx2onnx.capture.shapes.input_sizes import fixed_size_warning
from fx2onnx.core.fx_graph import name_nodes_apart
from fx2onnx.core.warning import WarningList
from fx2onnx.extensions.registry import run_user_pass
from fx2onnx.interpreter import Interpreter
from fx2onnx.interpreter.weights import Replacements
from fx2onnx.lowering import LOWERINGS
from fx2onnx.passes import LEGALIZATIONS, OPTIMIZATIONS, Pass, remove_dead_code
from fx2onnx.passes.legalize.nesting import check_nesting
from fx2onnx.passes.portability import respell_for_inference
from fx2onnx.pipeline import diagnostics
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.pipeline.naming import complete_signature, name_values
from fx2onnx.pipeline.options import Options
from fx2onnx.targets import TARGET_KEY

MAX_TRACES = 256

_log = logging.getLogger("fx2onnx")


class Converted(NamedTuple):
    """A finished model, and what it was built from."""

    model: ir.Model
    conversion: Conversion


class Observer:
    """Watches the stages of `build`. Verification and `explain` override what they need."""

    def lowered(self, conversion: Conversion, model: ir.Model, values: Mapping[fx.Node, Any]) -> None:
        """Called with the graph as the lowerings emitted it, and the value of each traced node."""

    def run_pass(self, onnx_pass: Pass, g: Builder) -> None:
        """Runs one pass. An override may look at the graph around it, or skip it."""
        onnx_pass(g)

    def rewrote(self, rule: str, origin: Origin) -> None:
        """Called after each rewrite within a pass."""


def convert(
    source: Source,
    options: Options,
    weights: Replacements | None = None,
    observer: Observer | None = None,
    call_log: CallLog | None = None,
) -> Converted:
    """Captures and builds. Restarts when a stage learns what an earlier one should have known."""
    hints = RetraceHints()
    with without_garbage_collection():
        for _ in range(MAX_TRACES):
            try:
                conversion = _capture(source, options, weights or {}, hints, call_log)
                return Converted(build(conversion, observer), conversion)
            except Restart as restart:
                _log.debug("Restarting the export of %s: %s", source.name, restart.reason)
                hints.add(restart)
                if isinstance(restart, diagnostics.NeedsOtherOpset):
                    options = replace(options, opset_version=restart.opset)
    raise diagnostics.too_many_traces(MAX_TRACES)


def build(conversion: Conversion, observer: Observer | None = None) -> ir.Model:
    """Lowers the captured graph to ONNX, and runs the passes."""
    options, observer = conversion.options, observer or Observer()
    g = Builder(model := empty_model(options.opset), options.target)
    model.metadata_props[TARGET_KEY] = options.target.name
    interpreter = Interpreter(
        conversion.captured, g, LOWERINGS, options.extensions.lowerings, conversion.replacements
    )
    interpreter.lower(conversion.signature.inputs, options.state_as_inputs)
    conversion.warnings.add(*g.warnings)
    observer.lowered(conversion, model, interpreter.env)
    remove_dead_code(model)
    diagnostics.check_lowered(conversion, model, interpreter.env)

    g = Builder(model, options.target)  # one that remembers no value of the lowerings', which may be gone
    g.on_rewrite = observer.rewrote
    with g.active():
        for onnx_pass in passes_for(conversion):
            observer.run_pass(onnx_pass, g)
            if options.opset_version is None and g.better_opset in options.target.opsets:
                raise diagnostics.NeedsOtherOpset(g.better_opset, "weights in blocks need")
    conversion.warnings.add(*g.warnings)
    return g.model


def passes_for(conversion: Conversion) -> list[Pass]:
    """The passes of this export, in the order in which they run."""
    options = conversion.options
    # The inference prepares a float file for other quantizers. Ours would find the new nodes in its way.
    is_respelt = options.optimize and options.target.suits_symbolic_inference and not options.quantize
    return [
        *(OPTIMIZATIONS if options.optimize else ()),
        *([respell_for_inference] if is_respelt else ()),
        *filter(None, [conversion.quantization_pass]),
        *LEGALIZATIONS,
        partial(name_values, conversion),
        *(partial(run_user_pass, function) for function in options.extensions.passes),
        check_nesting,
    ]


def _capture(
    source: Source, options: Options, weights: Replacements, hints: RetraceHints, call_log: CallLog | None
) -> Conversion:
    choices = choices_of(options.intermediates)
    call_log = call_log or call_log_for(choices)
    signature = source.signature(options.dynamic_shapes, options.dynamic_axes, options.input_names)
    required = (d.name for entry in signature.inputs for d in entry.dimensions.values() if d.required)
    fixed = [fixed_size_warning(name) for name in required if name in hints.static_dimensions]
    captured = capture(
        source,
        signature,
        hints,
        options.state_as_inputs,
        options.extensions.operators(options.opset),
        call_log,
    )
    if call_log and choices:
        captured.intermediates = add_intermediates(call_log, choices)
    name_nodes_apart(captured.graph)
    # The model's next eager call overwrites these, so they are the only weights that are copied.
    initial_state = {update.name: update.initial.detach().clone() for update in captured.updates}
    complete_signature(signature, captured, options, initial_state)
    warnings = WarningList(options.expected_warnings)
    warnings.add(*diagnostics.mode_warnings(source), *captured.warnings, *fixed)
    return Conversion(source, signature, captured, options, weights, initial_state, warnings)
