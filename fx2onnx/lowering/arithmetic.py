"""Elementwise arithmetic: sums, products, division in every mode, rounding and powers."""

import math
from collections.abc import Callable

import torch

from fx2onnx.builder import Builder, DType, Operand, Value
from fx2onnx.core.symbolic import Number
from fx2onnx.lowering.numerics import computing_dtype, copy_sign, is_half, number_in, precise, truncate
from fx2onnx.lowering.reducing import any_of
from fx2onnx.lowering.registry import Promote, by_dtype, lowers, pointwise

aten, prims = torch.ops.aten, torch.ops.prims
_FLOAT16 = torch.finfo(torch.float16)


def _on_floats(function: Callable[[Builder, Value], Value]) -> Callable[[Builder, Value], Value]:
    """A lowering for a rounding operator, which leaves integers as they are."""
    return lambda g, x: function(g, x) if x.dtype.is_floating_point() else x


pointwise(
    {
        (aten.neg, prims.neg, aten._neg_view): "Neg",
        (aten.abs, prims.abs): lambda g, x: x if x.dtype == DType.BOOL else g.Abs(x),
        (aten.reciprocal, prims.reciprocal): "Reciprocal",
        (aten.sqrt, prims.sqrt): "Sqrt",
        (aten.floor, prims.floor): _on_floats(lambda g, x: g.Floor(x)),
        (aten.ceil, prims.ceil): _on_floats(lambda g, x: g.Ceil(x)),
        (aten.round.default, prims.round): _on_floats(lambda g, x: g.Round(x)),
        (aten.trunc, prims.trunc): _on_floats(truncate),
        aten.frac: lambda g, x: x - truncate(g, x),
        (aten.maximum, prims.maximum): by_dtype("Max", bool="Or"),
        (aten.minimum, prims.minimum): by_dtype("Min", bool="And"),
        aten.copysign: copy_sign,
    }
)
pointwise(
    {
        (aten.rsqrt, prims.rsqrt): lambda g, x: g.Reciprocal(g.Sqrt(x)),
        aten.deg2rad: lambda g, x: x * (math.pi / 180),
        aten.rad2deg: lambda g, x: x * (180 / math.pi),
    },
    Promote.PRECISE,
)


@lowers(aten.add, prims.add, promote=Promote.RESULT)
def add(g: Builder, x: Value, other: Value, alpha: Number = 1) -> Value:
    if x.dtype == DType.BOOL:
        return x | other if alpha else x
    return x + other if alpha == 1 else precise(g, x) + precise(g, other) * alpha


@lowers(aten.sub, prims.sub, promote=Promote.RESULT)
def sub(g: Builder, x: Value, other: Value, alpha: Number = 1) -> Value:
    return x - other if alpha == 1 else precise(g, x) - precise(g, other) * alpha


@lowers(aten.rsub, promote=Promote.RESULT)
def rsub(g: Builder, x: Value, other: Value, alpha: Number = 1) -> Value:
    return sub(g, other, x, alpha)


@lowers(aten.mul, prims.mul)
def mul(g: Builder, x: Value | Number, other: Value | Number) -> Value:
    a, b = _factors(g, x, other)
    return a & b if a.dtype == DType.BOOL else a * b


def _factors(g: Builder, *operands: Value | Number) -> list[Value]:
    """Eager scales a half tensor by a number as it is, which matters where a half cannot hold the number."""
    dtype = g.result.dtype

    def fits(operand: Value | Number) -> bool:
        if isinstance(operand, Value) and (operand.rank > 0 or operand.dtype == dtype):
            return True
        number = number_in(operand)
        return number is not None and (number == 0 or _FLOAT16.tiny <= abs(number) <= _FLOAT16.max)

    wide = DType.FLOAT if is_half(dtype) and not all(map(fits, operands)) else dtype
    return [g.value(operand, wide) for operand in operands]


@lowers(aten.div, prims.div)
def div(g: Builder, x: Value | Number, other: Value | Number, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(g, x, other)
    a, b = _factors(g, x, other)
    if rounding_mode == "trunc" and a.dtype.is_floating_point():
        return truncate(g, g.cast(a / b, g.result.dtype))
    return a / b


@lowers(aten.floor_divide)
def floor_divide(g: Builder, x: Value | Number, other: Value | Number) -> Value:
    a, b = (g.value(operand, computing_dtype(g.result.dtype)) for operand in (x, other))
    if a.dtype.is_integer() and not a.dtype.is_signed():
        return a / b
    rest = fmod(g, a, b)
    borrow = g.cast(_opposes(g, rest, b), a.dtype)
    if a.dtype.is_integer():
        return a / b - borrow
    # Floor(a / b) would be one too large wherever the quotient rounds up to a whole number, as 1 / 0.1 does.
    floored = g.Round((a - rest) / b) - borrow
    return floored if number_in(b) else g.Where(g.Equal(b, 0), a / b, floored)


@lowers(aten.fmod, prims.fmod, promote=Promote.RESULT)
def fmod(g: Builder, x: Value, other: Value) -> Value:
    # The runtime's Mod goes through float64 in this mode, which cannot hold every integer.
    return g.Mod(x, other, fmod=1) if x.dtype.is_floating_point() else x - x / other * other


@lowers(aten.remainder, prims.remainder, promote=Promote.RESULT)
def remainder(g: Builder, x: Value, other: Value) -> Value:
    if x.dtype.is_integer():
        return g.Mod(x, other)
    rest = fmod(g, x, other)
    return g.Where(_opposes(g, rest, other), rest + other, rest)


def _opposes(g: Builder, rest: Value, divisor: Value) -> Value:
    """Where a truncated division leaves a remainder whose sign is not the divisor's."""
    if (number := number_in(divisor)) is not None:
        return rest < 0 if number > 0 else rest > 0
    return rest * g.Sign(divisor) < 0


@lowers(aten.round.decimals, promote=Promote.PRECISE)
def round_to_decimals(g: Builder, x: Value, *, decimals: int) -> Value:
    if not x.dtype.is_floating_point():
        return x
    scale = 10.0 ** abs(decimals)
    return g.Round(x * scale) / scale if decimals >= 0 else g.Round(x / scale) * scale


@lowers(aten.sign, aten.sgn, prims.sign)
def sign(g: Builder, x: Value) -> Value:
    if x.dtype.is_floating_point():  # the sign of NaN is 0 in PyTorch
        return g.cast(x > 0, x.dtype) - g.cast(x < 0, x.dtype)
    return x if x.dtype == DType.BOOL else g.Sign(x)


@lowers(aten.pow, prims.pow)
def pow_(g: Builder, x: Value | Number, exponent: Value | Number) -> Value:
    base, number = g.value(x, g.result.dtype), number_in(exponent)
    if base.dtype == DType.BOOL:
        return base | ~g.value(exponent, DType.BOOL)
    if base.dtype.is_integer():
        # The runtime's Pow goes through float64, which neither holds every integer nor wraps around.
        if number is not None and number >= 0:
            return _repeated_product(g, base, int(number))
        return _integer_power(g, base, g.value(exponent, base.dtype))
    if not isinstance(exponent, Value) and number in (0.5, -0.5):  # a root differs at -inf
        return g.Sqrt(base) if number == 0.5 else g.Reciprocal(g.Sqrt(precise(g, base)))
    if number not in (2, 3):
        base = g.value(x, computing_dtype(base.dtype))
    return g.Pow(base, g.cast(g.value(exponent, g.result.dtype), base.dtype))


def _repeated_product(g: Builder, x: Value, count: int) -> Value:
    if count < 2:
        return x if count else g.full(x.dims, 1, x.dtype)
    even = _repeated_product(g, x * x, count // 2)
    return even * x if count % 2 else even


def _integer_power(g: Builder, x: Value, exponent: Value) -> Value:
    """An integer power, by one squaring and one product for each bit of the largest exponent."""

    def step(_: Value, power: Value, square: Value, bits: Value) -> list[Operand]:
        rest = bits / 2
        return [
            any_of(g, rest > 0),
            power * g.Where(g.Equal(g.Mod(bits, 2), 1), square, 1),
            square * square,
            rest,
        ]

    # A negative power is 0 unless the base is 1 or -1, and then only its parity counts.
    is_negative = exponent < 0
    bits = g.Where(is_negative, g.Mod(exponent, 2), exponent)
    start = g.cast(~is_negative | g.Equal(g.Abs(x), 1), x.dtype)
    return g.loop(None, [start, x, bits], step, True)[0]


@lowers(aten.clamp)
def clamp(
    g: Builder, x: Value, low: Value | Number | None = None, high: Value | Number | None = None
) -> Value:
    x = g.cast(x, g.result.dtype)
    if isinstance(low, (int, float)) and isinstance(high, (int, float)) and low <= high:
        return g.Clip(x, g.value(low, x.dtype), g.value(high, x.dtype))
    # Clip ignores a bound that is NaN, and takes the largest finite number for one that is left out.
    x = x if low is None else g.Max(x, g.value(low, x.dtype))
    return x if high is None else g.Min(x, g.value(high, x.dtype))


lowers(aten.clamp_min)(lambda g, x, low: clamp(g, x, low, None))
lowers(aten.clamp_max)(lambda g, x, high: clamp(g, x, None, high))


@lowers(aten.lerp, promote=Promote.PRECISE)
def lerp(g: Builder, start: Value, end: Value, weight: Value | Number) -> Value:
    """Interpolates from the nearer end, so that the weights 0 and 1 give the ends exactly."""
    span = end - start
    if isinstance(weight, (int, float)):
        return start + span * weight if abs(weight) < 0.5 else end - span * (1 - weight)
    weight = g.value(weight, start.dtype)
    return g.Where(g.Abs(weight) < 0.5, start + span * weight, end - span * (1 - weight))


@lowers(aten.addcmul, promote=Promote.PRECISE)
def addcmul(g: Builder, x: Value, first: Value, second: Value, *, value: Number) -> Value:
    return x + first * g.value(value, x.dtype) * second


@lowers(aten.addcdiv, promote=Promote.PRECISE)
def addcdiv(g: Builder, x: Value, dividend: Value, divisor: Value, *, value: Number) -> Value:
    return x + dividend * g.value(value, x.dtype) / divisor


@lowers(aten.hypot, prims.hypot, promote=Promote.PRECISE)
def hypot(g: Builder, x: Value, other: Value) -> Value:
    """The hypotenuse, scaled by the longer side so that no square overflows."""
    sides = g.Abs(x), g.Abs(other)
    longer = g.Max(*sides)
    ratio = g.Where(longer > 0, g.Min(*sides) / longer, 0)
    return g.Where(g.IsInf(x) | g.IsInf(other), math.inf, longer * g.Sqrt(ratio * ratio + 1))
