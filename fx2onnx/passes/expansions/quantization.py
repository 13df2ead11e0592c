"""Expansions of quantization, for opsets and runtimes that have only some of its forms."""

import functools
import operator

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of
from fx2onnx.builder.metadata import MetaKey
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.driver import Replacement, emit_like
from fx2onnx.passes.rewriter.matching import first_input, operand, produced_by, result_of
from fx2onnx.passes.simplify.quantized_weights import converted

_SIGNED = MetaKey[dict[ir.Graph, Value]]("signed")  # on uint8 levels: the same less 128, for each graph
_MOST_EXACT_TERMS = 2**24 // 255**2  # of a sum of products of bytes in float32


def _has_scale_per_axis(node: ir.Node) -> bool:
    return inputs_of(node)[1].rank == 1 and not attribute(node, "block_size")


def _is_asymmetric(node: ir.Node) -> bool:
    """Whether the node is other than a signed grid around 0, on levels that are stored or just rounded."""
    levels, zero = (
        result_of(node) if node.op_type == "QuantizeLinear" else first_input(node),
        operand(node, 2),
    )
    is_moved = levels.const_value is None and not produced_by(levels, "QuantizeLinear")
    if is_moved or levels.is_graph_output() or levels.dtype not in (DType.INT8, DType.INT4):
        return True
    return zero is not None and (zero.const_value is None or bool(zero.const_value.numpy().any()))


def _scale_and_zero(g: Builder, node: ir.Node) -> tuple[Value, Value | None]:
    """The parameters of a quantization without blocks, as floats that broadcast against its input."""
    x, scale, zero = first_input(node), inputs_of(node)[1], operand(node, 2)
    trailing = range(1, x.rank - attribute(node, "axis", 1) % x.rank) if scale.rank else ()
    return g.unsqueeze(scale, *trailing), zero and g.cast(g.unsqueeze(zero, *trailing), scale.dtype)


@expands("QuantizeLinear", feature="asymmetric", when=_is_asymmetric)
@expands("QuantizeLinear", feature="axis", since=13, when=_has_scale_per_axis)
def quantize_by_arithmetic(g: Builder, node: ir.Node) -> Value | None:
    """Divides, rounds, shifts and saturates."""
    if attribute(node, "block_size"):
        return None
    (scale, zero), dtype = _scale_and_zero(g, node), result_of(node).dtype
    levels = g.Round(g.cast(first_input(node), scale.dtype) / scale)
    return g.cast(g.Clip(levels if zero is None else levels + zero, dtype.min, dtype.max), dtype)


@expands("DequantizeLinear", feature="asymmetric", when=_is_asymmetric)
@expands("DequantizeLinear", feature="axis", since=13, when=_has_scale_per_axis)
def dequantize_by_arithmetic(g: Builder, node: ir.Node) -> Value | None:
    """Shifts and scales. A weight stays an integer in the file, since no widening Cast is folded."""
    if attribute(node, "block_size"):
        return None
    scale, zero = _scale_and_zero(g, node)
    levels = g.cast(first_input(node), scale.dtype)
    return (levels if zero is None else levels - zero) * scale


def _has_unsigned_zero(node: ir.Node) -> bool:
    return (zero := operand(node, 2)) is not None and zero.dtype == DType.UINT8


@expands("DequantizeLinear", feature="unsigned", when=_has_unsigned_zero)
def dequantize_signed(g: Builder, node: ir.Node) -> Replacement | None:
    """Takes 128 from the levels and their zero point, which keeps the pattern of an integer kernel."""
    levels, scale, zero = inputs_of(node)
    if not all(map(_can_be_signed, (levels, zero))):
        return dequantize_by_arithmetic(g, node)
    return emit_like(g, node, _signed(g, levels), scale, _signed(g, zero))


def _can_be_signed(x: Value | None) -> bool:
    quantize = produced_by(x, "QuantizeLinear")
    return _can_be_signed(operand(quantize, 2)) if quantize else x is not None and x.const_value is not None


def _signed(g: Builder, x: Value) -> Value:
    known, graph = _SIGNED.setdefault(x, {}), g.graph if x.const_value is None else g.model.graph
    if graph not in known:
        if (quantize := x.producer()) is None:
            known[graph] = converted(g, x, DType.INT8, shift=128)
        else:
            floats, scale, zero = inputs_of(quantize)
            known[graph] = emit_like(
                g, quantize, floats, scale, _signed(g, zero), outputs=Type(DType.INT8, x.dims)
            )
    return known[graph]


@expands("MatMulInteger", since=10)
def multiply_as_floats(g: Builder, node: ir.Node) -> Value | None:
    """Products in float32, over so few terms at a time that each sum is exact."""
    a, b = (g.cast(x, DType.FLOAT) for x in inputs_of(node)[:2])
    length, zeros = a.dims[-1], (operand(node, 2), operand(node, 3))
    if not isinstance(length, int) or b.rank < 2:
        return None
    if zeros[0] is not None:  # a vector has one for each row
        a = a - g.cast(g.unsqueeze(zeros[0], 1) if zeros[0].rank == 1 else zeros[0], DType.FLOAT)
    if zeros[1] is not None:
        b = b - g.cast(zeros[1], DType.FLOAT)
    spans = [
        (start, min(_MOST_EXACT_TERMS, length - start)) for start in range(0, length or 1, _MOST_EXACT_TERMS)
    ]
    sums = (g.cast(g.narrow(a, -1, *span) @ g.narrow(b, -2, *span), DType.INT32) for span in spans)
    return functools.reduce(operator.add, sums)
