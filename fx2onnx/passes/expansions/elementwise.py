"""Expansions of comparisons, extremes, powers and bitwise operators."""

import functools

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import first_input, holds_exactly, integers, operand, result_of


def _is_on_integers(node: ir.Node) -> bool:
    return not first_input(node).dtype.is_floating_point()


@expands("GreaterOrEqual", "LessOrEqual", since=12)
def compare_strictly(g: Builder, node: ir.Node) -> Value:
    """`a >= b` by strict comparisons. Floats take two, since NaN fails every one."""
    a, b = inputs_of(node) if node.op_type == "GreaterOrEqual" else inputs_of(node)[::-1]
    return ~(a < b) if _is_on_integers(node) else (a > b) | g.Equal(a, b)


@expands("Max", "Min", feature="integers", since=12, when=_is_on_integers)
def select_extreme(g: Builder, node: ir.Node) -> Value:
    """The extreme of integers by comparing and selecting, since no float holds them all."""
    beats = "Greater" if node.op_type == "Max" else "Less"
    return functools.reduce(lambda a, b: g.Where(g.op(beats, a, b), a, b), inputs_of(node))


def _is_beyond_float32(node: ir.Node) -> bool:
    """Float64 is included, since ONNX Runtime clips only float32 at opset 11."""
    return _is_on_integers(node) or first_input(node).dtype == DType.DOUBLE


@expands("Clip", feature="dtypes", since=12, when=_is_beyond_float32)
def select_bounds(g: Builder, node: ir.Node) -> Value:
    """Clips by comparing and selecting, which keeps NaN."""
    x = first_input(node)
    if (low := operand(node, 1)) is not None:
        x = g.Where(x < low, low, x)
    return x if (high := operand(node, 2)) is None else g.Where(x > high, high, x)


@expands("Relu", feature="integers", since=14, when=_is_on_integers)
def relu_as_max(g: Builder, node: ir.Node) -> Value:
    """`max(x, 0)`."""
    return g.Max(first_input(node), 0)


@expands("Pow", feature="mixed", since=12, when=lambda node: len({x.dtype for x in inputs_of(node)}) > 1)
def power_in_one_dtype(g: Builder, node: ir.Node) -> Value:
    """A power in a dtype that holds both the base and the exponent."""
    base, exponent = inputs_of(node)
    dtype = next(
        (
            dtype
            for dtype in (base.dtype, DType.FLOAT)
            if holds_exactly(dtype, base.dtype) and _fits(exponent, dtype)
        ),
        DType.DOUBLE,
    )
    return g.cast(g.Pow(g.cast(base, dtype), g.cast(exponent, dtype)), base.dtype)


def _fits(x: Value, dtype: DType) -> bool:
    if x.literal is None:
        return holds_exactly(dtype, x.dtype)
    with np.errstate(all="ignore"):
        return bool((x.literal.astype(dtype.numpy()) == x.literal).all())


@expands("CastLike", since=15)
def cast_to_known_dtype(g: Builder, node: ir.Node) -> Value:
    """A Cast to the dtype that the second input has."""
    return g.cast(first_input(node), result_of(node).dtype)


@expands("BitwiseNot", since=18)
def subtract_from_ones(g: Builder, node: ir.Node) -> Value:
    """Subtracts from the number that has every bit set."""
    x = first_input(node)
    return g.constant(-1, x.dtype) - x


@expands("BitwiseOr", "BitwiseXor", since=18)
def add_without_carries(g: Builder, node: ir.Node) -> Value:
    """A sum counts the bits that both operands have twice. Or counts them once, and Xor not at all."""
    a, b = inputs_of(node)
    common = g.BitwiseAnd(a, b)
    return (a - common) + (b if node.op_type == "BitwiseOr" else b - common)


@expands("BitwiseAnd", since=18)
def multiply_bits(g: Builder, node: ir.Node) -> Value:
    """Multiplies bit by bit along a new axis. A mask of the lowest bits is a remainder."""
    a, b = inputs_of(node)
    for x, mask in (a, b), (b, a):
        bits = integers(mask) if mask.rank == 0 else None
        if bits and 0 <= bits[0] < x.dtype.max and not bits[0] & (bits[0] + 1):
            return g.Mod(x, g.constant(bits[0] + 1, x.dtype))
    dtype, wide = a.dtype, DType.INT32 if holds_exactly(DType.INT32, a.dtype) else DType.INT64
    a, b = g.cast(a, wide), g.cast(b, wide)
    has_sign = dtype.is_signed() or dtype == DType.UINT64  # whose top bit has become the sign
    places = dtype.bitwidth - has_sign
    powers = g.constant([2**place for place in range(places)], wide)

    def bits_of(x: Value) -> Value:
        lower = g.Where(x < 0, x - -(2**places), x) if has_sign else x
        return g.Mod(g.unsqueeze(lower, -1) / powers, 2)

    # The runtime's ReduceSum adds integers in float64. Its CumSum is exact.
    total = g.Gather(g.CumSum(bits_of(a) * bits_of(b) * powers, -1), places - 1, axis=-1)
    return g.cast(g.Where((a < 0) & (b < 0), total + -(2**places), total) if has_sign else total, dtype)
