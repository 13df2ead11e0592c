"""Workarounds for a runtime that divides float32 by multiplying with the reciprocal, and has no float64."""

import math

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of
from fx2onnx.passes.expansions.table import works_around
from fx2onnx.passes.rewriter.matching import first_input, is_soon_rounded

_SPLITTER = 2.0**12 + 1  # Veltkamp's, for two halves of 12 bits


def _is_inexact(node: ir.Node) -> bool:
    """Whether the node divides floats by other than a power of two."""
    divisor = inputs_of(node)[1].literal
    is_power = divisor is not None and divisor.size == 1 and abs(math.frexp(divisor.item())[0]) == 0.5
    return first_input(node).dtype.is_floating_point() and not is_power


@works_around("Div", feature="last_bit", when=lambda node: _is_inexact(node) and is_soon_rounded(node))
def refine_quotient(g: Builder, node: ir.Node) -> Value:
    """One step of Newton's method, so that 41 / 41 is 1 and not just below."""
    a, b = _operands(g, node)
    rough = a / b
    correction = _residual(a, rough, b) / b
    quotient = g.Where(g.Abs(correction) < math.inf, rough + correction, rough)
    return g.cast(quotient, first_input(node).dtype)


@works_around("Mod", feature="floats", when=_is_inexact)
def subtract_nearest_multiple(g: Builder, node: ir.Node) -> Value:
    """C's `fmod`, without rounding the multiple that is taken away."""
    a, b = _operands(g, node)
    rest, size = g.Abs(a), g.Abs(b)
    is_smaller = rest < size
    for _ in range(2):  # each takes 22 bits off the quotient
        rest = _residual(rest, g.Round(rest * g.Reciprocal(size)), size)
    rest = g.Where(rest < 0, rest + size, rest)
    return g.cast(g.Where(is_smaller, a, rest * g.Sign(a)), first_input(node).dtype)


def _operands(g: Builder, node: ir.Node) -> list[Value]:
    """A float64 stays, for dtype legalization to warn of."""
    return [x if x.dtype == DType.DOUBLE else g.cast(x, DType.FLOAT) for x in inputs_of(node)]


def _residual(a: Value, quotient: Value, b: Value) -> Value:
    """`a - quotient * b`, from products of halves, which are not rounded."""
    b_halves = _halves(b)
    for half in _halves(quotient):
        for other in b_halves:
            a = a - half * other
    return a


def _halves(x: Value) -> tuple[Value, Value]:
    spread = x * _SPLITTER
    high = spread - (spread - x)
    return high, x - high
