"""Bitwise operators, shifts and common divisors."""

import torch

from fx2onnx.builder import Builder, DType, Operand, Value
from fx2onnx.core.errors import Refusal
from fx2onnx.lowering.reducing import any_of
from fx2onnx.lowering.registry import Promote, by_dtype, lowers, pointwise

aten, prims = torch.ops.aten, torch.ops.prims

pointwise(
    {
        (aten.bitwise_and, aten.__and__, prims.bitwise_and): by_dtype("BitwiseAnd", bool="And"),
        (aten.bitwise_or, aten.__or__, prims.bitwise_or): by_dtype("BitwiseOr", bool="Or"),
        (aten.bitwise_xor, aten.__xor__, prims.bitwise_xor): by_dtype("BitwiseXor", bool="Xor"),
        (aten.bitwise_not, prims.bitwise_not): by_dtype("BitwiseNot", bool="Not"),
    }
)


def _scale_by_power(g: Builder, x: Value, count: Value, direction: str) -> Value:
    """A shift as a product or a quotient. What is shifted to the right is not negative."""
    if x.dtype == DType.UINT64:
        raise Refusal(f"{g.target.runtime} cannot shift a uint64. Use int64.")
    wide = DType.INT64 if x.dtype.bitwidth > 32 or x.dtype == DType.UINT32 else DType.INT32
    powers = [2**place for place in range(wide.bitwidth - 1)] + ([wide.min] if direction == "LEFT" else [])
    count = g.cast(count, wide)
    is_within = (count >= 0) & (count < len(powers))
    power = g.Gather(g.constant(powers, wide), g.Where(is_within, count, 0))
    shifted = g.op("Mul" if direction == "LEFT" else "Div", g.cast(x, wide), power)
    return g.cast(shifted * g.cast(is_within, wide), x.dtype)


def _shift(g: Builder, x: Value, count: Value, direction: str) -> Value:
    """BitShift takes only unsigned integers. A negative count becomes a huge one, and clears every bit."""
    if not g.supports("BitShift"):
        return _scale_by_power(g, x, count, direction)
    places = g.cast(count, DType.UINT64)
    shifted = g.cast(g.BitShift(g.cast(x, DType.UINT64), places, direction=direction), x.dtype)
    if count.literal is not None and (count.literal.astype("uint64") < 64).all():
        return shifted
    return g.Where(places < 64, shifted, 0)  # older runtimes take the count modulo 64


@lowers(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left, promote=Promote.RESULT)
def shift_left(g: Builder, x: Value, count: Value) -> Value:
    return _shift(g, x, count, "LEFT")


@lowers(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic, promote=Promote.RESULT)
def shift_right(g: Builder, x: Value, count: Value) -> Value:
    if not x.dtype.is_signed():
        return _shift(g, x, count, "RIGHT")
    # A negative number is inverted before and after, so that ones come in from the left.
    is_negative = x < 0
    shifted = _shift(g, g.Where(is_negative, -1 - x, x), count, "RIGHT")
    return g.Where(is_negative, -1 - shifted, shifted)


@lowers(aten.gcd, prims.gcd, promote=Promote.RESULT)
def gcd(g: Builder, x: Value, other: Value) -> Value:
    """Euclid's algorithm, until every element is done."""

    def step(_: Value, a: Value, b: Value) -> list[Operand]:
        is_done = g.Equal(b, 0)
        rest = g.Mod(a, g.Where(is_done, 1, b))
        return [any_of(g, rest > 0), g.Where(is_done, a, b), rest]

    return g.loop(None, [g.expand(g.Abs(operand), g.result.dims) for operand in (x, other)], step, True)[0]
