"""Expansions of operators that a runtime computes wrongly, or too roughly for what follows."""

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import first_input, is_soon_rounded, operand, result_of


@expands("Div", feature="whole_quotients", when=is_soon_rounded)
def divide_by_wide_reciprocal(g: Builder, node: ir.Node) -> Value:
    """Multiplies by the reciprocal in float64, which rounds to the true quotient of narrower floats."""
    a, b = (g.cast(x, DType.DOUBLE) for x in inputs_of(node))
    quotient = a * g.Reciprocal(b)
    if first_input(node).dtype != DType.DOUBLE:
        return g.cast(quotient, first_input(node).dtype)
    half_steps = g.Floor(quotient * 2 + 0.5) * 0.5
    return g.Where(g.Equal(half_steps * b, a), half_steps, quotient)


def _squares_integers(node: ir.Node) -> bool:
    return node.inputs[0] is node.inputs[1] and first_input(node).dtype.is_integer()


@expands("Mul", feature="integer_square", when=_squares_integers)
def multiply_by_copy(g: Builder, node: ir.Node) -> Value:
    """Hides that both factors are the same, for a runtime whose operator for that takes only floats."""
    x = first_input(node)
    return x * g.Max(x, x.dtype.min)


@expands("Softplus")
def softplus_without_overflow(g: Builder, node: ir.Node) -> Value:
    """`max(x, 0) + log1p(exp(-|x|))`."""
    x = first_input(node)
    small = g.Exp(-g.Abs(x))
    total = small + 1
    return g.Relu(x) + g.Log(total) - (total - 1 - small) / total


@expands("DFT", feature="positive_axis", when=lambda node: 1 != attribute(node, "axis", -2) >= 0)
def count_axis_from_end(g: Builder, node: ir.Node) -> Value:
    """The same transform, with a negative axis."""
    x, axis = first_input(node), attribute(node, "axis")
    flags = {name: attribute(node, name) for name in ("inverse", "onesided")}
    return g.DFT(x, operand(node, 1), axis - x.rank, outputs=result_of(node).typed, **flags)


@expands("Equal", feature="booleans", when=lambda node: first_input(node).dtype == DType.BOOL)
def compare_by_xor(g: Builder, node: ir.Node) -> Value:
    """`not (a ^ b)`."""
    return ~g.Xor(*inputs_of(node))
