"""Quantization: statistics in, a graph out. `pipeline/quantization` runs the graph for the statistics."""

import onnx_ir as ir

from fx2onnx.builder import Builder, inputs_of
from fx2onnx.core.errors import InputError, Problem
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.quantization.float16 import Float16
from fx2onnx.passes.quantization.integer import Integer
from fx2onnx.passes.quantization.scheme import Scheme
from fx2onnx.passes.quantization.settings import Quantization
from fx2onnx.passes.quantization.weight_only import WeightOnly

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
    has_dynamic = g.supports("DynamicQuantizeLinear") and g.supports("MatMulInteger")
    if scheme == "dynamic" and not has_dynamic:
        what = f"The target {g.target} lacks the operators of the dynamic scheme"
        raise InputError.of(Problem(what, None, "Use the scheme 'static' or 'weights'."))
    # One token at a time, reading the weights takes all the time, so rounding activations gains nothing.
    suits = (
        has_data
        and settings.precision == "int8"
        and g.opset >= _BY_CHANNEL_SINCE
        and not settings.block_size
        and not _has_cache(g.model.graph)
    )
    if scheme == "weights" or (scheme == "auto" and not suits):
        return WeightOnly(settings)
    return Integer(settings, has_static_products=scheme == "static" or not has_dynamic)


def _has_cache(graph: ir.Graph) -> bool:
    """Whether the graph returns one of its inputs with more appended, as a decoder does its keys."""
    makers = {node for value in graph.outputs if (node := value.producer())}
    appending = (node for node in makers if node.op_type == "Concat" or node.op_type.endswith("Attention"))
    given = [x for node in appending for x in inputs_of(node) if x is not None and x.is_graph_input()]
    return any(x.rank == 4 and not is_static(x.dims[2]) and is_static(x.dims[3]) for x in given)
