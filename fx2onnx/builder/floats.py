"""Python's operations on floats, as ONNX operators on one-element doubles."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fx2onnx.builder.values import Value
from fx2onnx.core import opaque
from fx2onnx.core.dtypes import DType

if TYPE_CHECKING:
    from fx2onnx.builder.emitter import Emitter

_SPLITTER = 2.0**27 + 1  # Veltkamp's, for two halves of 26 bits


def select(g: "Emitter", condition: Value, if_true: Value, if_false: Value) -> Value:
    """A Where that keeps -0.0, which ONNX Runtime's kernel turns into 0.0."""
    sides = (if_false, if_true)
    if all(side.literal is not None and (side.literal or not np.signbit(side.literal)) for side in sides):
        return g.Where(condition, if_true, if_false)
    both = g.Concat(*(side if side.rank else g.Unsqueeze(side, [0]) for side in sides), axis=0)
    return g.Gather(both, g.cast(condition, DType.INT64))


def _is_nearly(x: Value, number: float) -> bool:
    """Whether the value is this constant in float32, where ONNX Runtime looks to drop `+ 0` or `* 1`."""
    with np.errstate(over="ignore"):
        return x.literal is not None and bool(x.literal.astype(np.float32) == number)


def _negated(g: "Emitter", x: Value) -> Value:
    return g.Neg(x) if x.literal is None else g.constant(-x.literal)


def _add(g: "Emitter", a: Value, b: Value) -> Value:
    a, b = (b, a) if _is_nearly(b, 0) else (a, b)
    return g.Sub(a, _negated(g, b)) if _is_nearly(a, 0) else g.Add(a, b)


def _subtract(g: "Emitter", a: Value, b: Value) -> Value:
    return _add(g, a, _negated(g, b)) if _is_nearly(b, 0) else g.Sub(a, b)


def _scale(op_type: str, g: "Emitter", a: Value, b: Value) -> Value:
    if op_type == "Div" and a.literal is not None and a.literal == 1:
        return g.Reciprocal(b)  # ONNX Runtime would make (1 / b) * c into c / b
    if _is_nearly(a, 1) or _is_nearly(b, 1):
        a, b = _negated(g, a), _negated(g, b)
    return g.op(op_type, a, b)


_multiply, _divide = functools.partial(_scale, "Mul"), functools.partial(_scale, "Div")


def _copy_sign(g: "Emitter", a: Value, b: Value) -> Value:
    is_negative = g.Less(g.Add(b, g.Reciprocal(b)), 0.0)  # the reciprocal tells -0.0 from 0.0
    return g.Mul(g.Abs(a), g.Where(is_negative, g.constant(-1.0), g.constant(1.0)))


def _truncated_remainder(g: "Emitter", a: Value, b: Value) -> tuple[Value, Value]:
    """C's remainder, and whether its sign is not the divisor's."""
    rest = g.Mod(a, b, fmod=1)
    return rest, g.Less(g.Mul(rest, g.Sign(b)), 0.0)


def _remainder(g: "Emitter", a: Value, b: Value) -> Value:
    """As CPython's `float_rem`."""
    rest, is_off = _truncated_remainder(g, a, b)
    return _copy_sign(g, g.Where(is_off, _add(g, rest, b), rest), b)


def _floor_divide(g: "Emitter", a: Value, b: Value) -> Value:
    """As CPython's `_float_div_mod`. `1 // 0.1` is 9.0, although `1 / 0.1` is 10.0."""
    rest, is_off = _truncated_remainder(g, a, b)
    nearly_whole = g.Sub(_divide(g, g.Sub(a, rest), b), g.cast(is_off, DType.DOUBLE))
    floor = g.Floor(nearly_whole)
    quotient = g.Add(floor, g.cast(g.Greater(g.Sub(nearly_whole, floor), 0.5), DType.DOUBLE))
    return _copy_sign(g, quotient, _divide(g, a, b))


def _product_error(g: "Emitter", a: Value, b: float, product: Value) -> Value:
    """`a * b - product` exactly, where `product` is `a * b` rounded. This is Dekker's algorithm."""
    spread = g.Mul(a, _SPLITTER)
    a_high = g.Sub(spread, g.Sub(spread, a))
    b_high = b * _SPLITTER - (b * _SPLITTER - b)
    error = g.Neg(product)
    for half in (a_high, g.Sub(a, a_high)):
        for factor in filter(None, (b_high, b - b_high)):
            error = g.Add(error, g.Mul(half, factor))
    return error


def _round(g: "Emitter", x: Value, ndigits: Value) -> Value:
    """Python's `round`, of the exact value: 2.675 is just below a tie, although `2.675 * 100` is 267.5."""
    digits = int(np.asarray(ndigits.literal))
    if digits == 0:
        return g.Round(x)
    scale = float(10 ** abs(digits))
    if digits > 0:
        scaled = g.Mul(x, scale)
        excess = _product_error(g, x, scale, scaled)
    else:
        scaled = g.Div(x, scale)
        restored = g.Mul(scaled, scale)
        excess = g.Sub(g.Sub(x, restored), _product_error(g, scaled, scale, restored))
    is_tie = g.Equal(g.Sub(scaled, g.Floor(scaled)), 0.5)
    whole = g.Round(g.Where(is_tie, g.Add(scaled, g.Mul(g.Sign(excess), 0.5)), scaled))
    rounded = g.Div(whole, scale) if digits > 0 else g.Mul(whole, scale)
    return _copy_sign(g, g.Where(g.Less(g.Abs(scaled), 2.0**53), rounded, x), x)


def _logarithm(base: float, most: float, g: "Emitter", x: Value) -> Value:
    """Takes out the nearest power of the base first, so that the logarithm of a power is whole."""
    whole = g.Clip(g.Round(g.Div(g.Log(x), math.log(base))), -most, most)
    return g.Add(whole, g.Div(g.Log(g.Div(x, g.Pow(g.constant(base), whole))), math.log(base)))


def _namesake(op_type: str, **attributes: Any) -> Callable[..., Value]:
    return lambda g, *operands: g.op(op_type, *operands, **attributes)


def _to_int(op_type: str) -> Callable[..., Value]:
    return lambda g, x: g.cast(g.op(op_type, x), DType.INT64)


# Each takes the emitter and the function's arguments.
FLOAT_LOWERINGS: dict[type, Callable[..., Value]] = {
    **{function: _namesake(name.title()) for name, function in opaque.MATH_FUNCTIONS.items()},
    opaque.MATH_FUNCTIONS["log2"]: functools.partial(_logarithm, 2.0, 1022.0),
    opaque.MATH_FUNCTIONS["log10"]: functools.partial(_logarithm, 10.0, 307.0),
    opaque.ToFloat: lambda g, x: g.cast(x, DType.DOUBLE),
    opaque.FloatAdd: _add,
    opaque.FloatSub: _subtract,
    opaque.FloatMul: _multiply,
    opaque.FloatDiv: _divide,
    opaque.FloatFloorDiv: _floor_divide,
    opaque.FloatMod: _remainder,
    opaque.FloatPow: _namesake("Pow"),
    opaque.FloatNeg: _namesake("Neg"),
    opaque.FloatAbs: _namesake("Abs"),
    opaque.FloatFloor: _namesake("Floor"),
    opaque.FloatCeil: _namesake("Ceil"),
    opaque.FloatRound: _round,
    opaque.Fmod: _namesake("Mod", fmod=1),
    opaque.CopySign: _copy_sign,
    opaque.FloatLess: _namesake("Less"),
    opaque.FloatLessEqual: _namesake("LessOrEqual"),
    opaque.FloatEqual: _namesake("Equal"),
    opaque.Floor: _to_int("Floor"),
    opaque.Ceil: _to_int("Ceil"),
    opaque.Round: _to_int("Round"),
    opaque.Trunc: lambda g, x: g.cast(x, DType.INT64),
}
