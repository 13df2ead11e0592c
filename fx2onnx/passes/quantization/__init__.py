"""Quantization: statistics in, a graph out. `pipeline/quantization` runs the graph for the statistics."""

from fx2onnx.builder import Builder
from fx2onnx.core.errors import InputError
from fx2onnx.passes.quantization.scheme import Scheme
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.passes.quantization.weight_only import WeightOnly


def choose_scheme(g: Builder, settings: Quantization, has_data: bool) -> Scheme:
    """The scheme that the settings name, or else the one that suits the graph and its target."""
    if settings.precision == "float16" or settings.scheme not in ("auto", "weights"):
        raise InputError("Only weights can be quantized. Use int8 or int4, with the scheme 'weights'.")
    return WeightOnly(settings)
