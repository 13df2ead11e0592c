"""The stage between a finished float model and its quantized form."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from fx2onnx.builder import Builder
from fx2onnx.core.errors import InputError, Problem, WarningKind
from fx2onnx.core.warning import WarningList
from fx2onnx.interpreter.weights import has_data
from fx2onnx.passes import Pass
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.pipeline.quantization.calls import StoredCall, read_calls
from fx2onnx.pipeline.quantization.measurement import Judge
from fx2onnx.pipeline.quantization.progress import progress_bar
from fx2onnx.pipeline.quantization.quantizer import Quantizer
from fx2onnx.pipeline.quantization.report import UNCHANGED
from fx2onnx.pipeline.stages import Converted, Observer, build

_MOST_STREAMED_BYTES_LOADED = 64 << 20


def quantized_export(converted: Converted, calibration: Any, *, measures: bool) -> Converted:
    """The export, quantized as its options say. With `measures` or `calibration`, its report has an error."""
    model, conversion = converted
    settings = conversion.options.quantize
    assert settings is not None
    _require_weights(conversion)
    with progress_bar():
        calls = read_calls(model.graph, conversion.source, conversion.signature, calibration)
        judge = judge_for(converted, calls.measured)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            quantizer = Quantizer(
                settings, calls, judge, partial(_draft, conversion), partial(_finish, conversion)
            )
            model, onnx_pass, quantized = quantizer.run(model, measures=measures)
    if all(layer.format == UNCHANGED for layer in quantized.report.layers):
        conversion.warnings.add(_nothing_quantized(bool(quantized.report.layers)))
    return Converted(model, replace(conversion, quantization_pass=onnx_pass, quantized=quantized))


def unquantized(conversion: Conversion) -> Converted:
    """The float model that a quantized one was made from."""
    conversion = replace(conversion, quantization_pass=None, quantized=None)
    return Converted(build(conversion), conversion)


def judge_for(reference: Converted, calls: Sequence[StoredCall]) -> Judge:
    """The judge that compares with this float model. It loads no large model whole that is being streamed."""
    streamed = {
        id(x): x.nbytes for x in reference.conversion.weights.values() if isinstance(x, ir.LazyTensor)
    }
    return Judge(reference.model, calls, in_segments=sum(streamed.values()) > _MOST_STREAMED_BYTES_LOADED)


class _UntilQuantization(Observer):
    """Skips the passes from the quantization pass on, which is this object, and keeps the builder."""

    g: Builder | None = None

    def __call__(self, g: Builder) -> None:
        self.g = g

    def run_pass(self, onnx_pass: Pass, g: Builder) -> None:
        if self.g is None:
            onnx_pass(g)


def _draft(conversion: Conversion) -> Builder:
    stop = _UntilQuantization()
    build(replace(conversion, quantization_pass=stop, warnings=WarningList()), stop)
    assert stop.g is not None
    return stop.g


def _finish(conversion: Conversion, onnx_pass: Pass) -> ir.Model:
    return build(replace(conversion, quantization_pass=onnx_pass))


def _require_weights(conversion: Conversion) -> None:
    weights = (
        node.meta["weight"] for node in conversion.captured.graph.find_nodes(op="get_attr", sort=False)
    )
    if not conversion.weights and not all(has_data(weight.tensor) for weight in weights):
        what = "A model on the meta device has no weights to quantize"
        raise InputError.of(Problem(what, None, "Give its checkpoint as `weights`."))


def _nothing_quantized(has_layers: bool) -> Problem:
    if has_layers:
        what, remedy = (
            "every layer is too small, is kept, or would exceed the budget",
            "Try a larger max_error.",
        )
    else:
        what, remedy = (
            "the model has no layer with float32 or float16 weights",
            "Export it in one of those dtypes.",
        )
    return Problem(f"Nothing was quantized: {what}.", None, remedy, WarningKind.OMITTED)
