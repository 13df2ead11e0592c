"""Quantization: statistics in, a graph out. `pipeline/quantization` runs the graph for the statistics."""

import onnx_ir as ir

from fx2onnx.builder import Builder, inputs_of
from fx2onnx.core.errors import InputError, Problem
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.quantization.float16 import Float16
from fx2onnx.passes.quantization.integer import Integer
from fx2onnx.passes.quantization.scheme import Scheme
from fx2onnx.passes.quantization.settings import Quantization, either
from fx2onnx.passes.quantization.weight_only import WeightOnly
from fx2onnx.targets import Target

_BY_CHANNEL_SINCE = 13  # the opset that gave DequantizeLinear an axis


def choose_scheme(g: Builder, settings: Quantization, has_data: bool) -> Scheme:
    """The scheme that the settings name, or else the one that suits the graph and its target."""
    if settings.precision == "float16":
        return Float16(settings)
    scheme = settings.scheme
    if scheme == "static" and not has_data:
        what = "The static scheme takes its ranges from calibration data, and there is none"
        raise InputError.of(
            Problem(what, None, "Give `calibration`, or use the scheme 'dynamic' or 'weights'.")
        )
    if scheme in ("static", "dynamic") and g.opset < _BY_CHANNEL_SINCE:
        raise InputError(f"The {scheme} scheme needs opset {_BY_CHANNEL_SINCE}, not {g.opset}. Use that.")
    kernels = g.target.quantized.integer_kernels
    # One token at a time, reading the weights takes all the time, so rounding activations gains nothing.
    suits = (
        has_data
        and kernels
        and settings.precision == "int8"
        and g.opset >= _BY_CHANNEL_SINCE
        and not settings.block_size
        and not _has_cache(g.model.graph)
    )
    if scheme == "weights" or (scheme == "auto" and not suits):
        return WeightOnly(settings)
    return Integer(
        settings, has_static_products=scheme == "static" or (scheme == "auto" and "dynamic" not in kernels)
    )


def check_settings(settings: Quantization, target: Target) -> None:
    """Raises if the target's runtime could not load what the settings ask for."""
    forms, bits = target.quantized, 4 if settings.precision == "int4" else 8
    if settings.precision == "int4" and bits not in forms.bits_in_blocks:
        what, remedy = "4-bit weights", "Use int8."
    elif settings.block_size and bits not in forms.bits_in_blocks:
        what, remedy = (
            "kernel for int8 weights in blocks",
            "Leave block_size out, for one scale in each channel.",
        )
    elif settings.block_size and settings.block_size not in forms.block_sizes:
        what, remedy = f"kernel for blocks of {settings.block_size}", f"Use {either(forms.block_sizes)}."
    elif settings.scheme == "dynamic" and any(map(target.lacks, ("DynamicQuantizeLinear", "MatMulInteger"))):
        what, remedy = "operators for the dynamic scheme", "Use the scheme 'static' or 'weights'."
    else:
        return
    raise InputError.of(Problem(f"{target.runtime} has no {what}", None, remedy))


def _has_cache(graph: ir.Graph) -> bool:
    """Whether the graph returns one of its inputs with more appended, as a decoder does its keys."""
    makers = {node for value in graph.outputs if (node := value.producer())}
    appending = (node for node in makers if node.op_type == "Concat" or node.op_type.endswith("Attention"))
    given = [x for node in appending for x in inputs_of(node) if x is not None and x.is_graph_input()]
    return any(x.rank == 4 and not is_static(x.dims[2]) and is_static(x.dims[3]) for x in given)
