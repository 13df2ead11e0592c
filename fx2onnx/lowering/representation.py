"""Operators that depend on how numbers are stored. ONNX cannot read bits, so they are worked out."""

import math
from dataclasses import dataclass

import torch

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.dtypes import to_torch_dtype
from fx2onnx.core.errors import Refusal
from fx2onnx.lowering.numerics import copy_sign, sign_bit
from fx2onnx.lowering.reducing import any_of
from fx2onnx.lowering.registry import Promote, lowers

aten, prims = torch.ops.aten, torch.ops.prims


@dataclass(frozen=True)
class _Format:
    """A binary floating-point format. Exponents are those of frexp, whose fractions are in [0.5, 1)."""

    stored_digits: int
    lowest_exponent: int  # of a normal number
    largest: float
    infinity: int  # its bits

    @staticmethod
    def of(dtype: DType) -> "_Format":
        """The format of a floating-point dtype of 16 bits or more."""
        if dtype.bitwidth < 16:
            raise Refusal(f"The bits of {dtype.name.lower()} cannot be worked out. Cast to float16 first.")
        info = torch.finfo(to_torch_dtype(dtype))
        digits = round(-math.log2(info.eps))
        return _Format(digits, math.frexp(info.tiny)[1], info.max, 2 ** (info.bits - 1) - 2**digits)


def _scaled(g: Builder, x: Value, exponent: Value) -> Value:
    """x * 2**exponent in float64, in two steps, since the power alone may be out of range."""
    two, half = g.constant(2, DType.DOUBLE), g.Floor(exponent * 0.5)
    return x * g.Pow(two, half) * g.Pow(two, exponent - half)


def _exponent(g: Builder, magnitude: Value) -> Value:
    """Of a positive, finite float64: the logarithm's guess, which may be off by one, then corrected."""
    guess = g.Round(g.Log(g.Sqrt(magnitude)) * (2 / math.log(2)))  # a root is never subnormal
    return guess + g.cast(_scaled(g, magnitude, -guess) >= 1, DType.DOUBLE)


def _grid_exponent(g: Builder, magnitude: Value, layout: _Format) -> Value:
    """The exponent that sets the spacing of numbers at this magnitude. Subnormals share the lowest."""
    return _exponent(g, g.Clip(magnitude, 2.0 ** (layout.lowest_exponent - 1), layout.largest))


@lowers(aten.frexp, prims.frexp)
def frexp(g: Builder, x: Value) -> tuple[Value, Value]:
    x = g.cast(x, DType.DOUBLE)
    magnitude = g.Abs(x)
    exponent = g.Where((magnitude > 0) & (magnitude < math.inf), _exponent(g, magnitude), 0)
    return _scaled(g, x, -exponent), exponent


@lowers(aten.ldexp.Tensor)
def ldexp(g: Builder, x: Value, exponent: Value) -> Value:
    if exponent.dtype.is_floating_point():
        two = g.constant(2, g.result.dtype)
        return g.cast(x, two.dtype) * g.Pow(two, g.cast(exponent, two.dtype))
    return _scaled(g, g.cast(x, DType.DOUBLE), g.Clip(g.cast(exponent, DType.DOUBLE), -2046, 2046))


@lowers(aten.nextafter, prims.nextafter, promote=Promote.RESULT)
def nextafter(g: Builder, x: Value, target: Value) -> Value:
    """Neighbouring magnitudes have neighbouring bits."""
    layout = _Format.of(x.dtype)
    x, target = g.cast(x, DType.DOUBLE), g.cast(target, DType.DOUBLE)
    side = g.Where(g.Equal(x, 0), target, x)
    step = g.Where(g.Equal(x, target), 0, g.Where(g.Equal(target > x, side > 0), 1, -1))
    moved = copy_sign(g, _magnitude_from(g, _bits_of_magnitude(g, x, layout) + step, layout), side)
    return g.Where(g.IsNaN(x) | g.IsNaN(target), math.nan, moved)


def _bits_of_magnitude(g: Builder, x: Value, layout: _Format) -> Value:
    magnitude = g.Abs(x)
    exponent = _grid_exponent(g, magnitude, layout)
    # A normal number's leading 1 carries into the exponent's field.
    digits = g.cast(_scaled(g, magnitude, layout.stored_digits + 1 - exponent), DType.INT64)
    bits = g.cast(exponent - layout.lowest_exponent, DType.INT64) * 2**layout.stored_digits + digits
    return g.Where(magnitude < math.inf, bits, layout.infinity)


def _magnitude_from(g: Builder, bits: Value, layout: _Format) -> Value:
    steps = g.Max(bits / 2**layout.stored_digits - 1, 0)
    digits = g.cast(bits - steps * 2**layout.stored_digits, DType.DOUBLE)
    exponent = g.cast(steps + (layout.lowest_exponent - layout.stored_digits - 1), DType.DOUBLE)
    finite = g.Where(g.Equal(bits, layout.infinity), math.inf, _scaled(g, digits, exponent))
    return g.Where(bits > layout.infinity, math.nan, finite)


_SIGNED = {8: DType.INT8, 16: DType.INT16, 32: DType.INT32, 64: DType.INT64}


@lowers(aten.view.dtype, prims.view_of_dtype)
def view_as_dtype(g: Builder, x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    bits = _regrouped(g, _as_integers(g, x), dtype.bitwidth)
    if not dtype.is_floating_point():
        return g.cast(bits, dtype)
    layout, wide = _Format.of(dtype), g.cast(bits, DType.INT64)
    is_negative = wide < 0
    magnitude = _magnitude_from(g, g.Where(is_negative, wide - _sign_of(dtype), wide), layout)
    return magnitude * g.Where(is_negative, g.constant(-1, DType.DOUBLE), 1)


def _sign_of(dtype: DType) -> int:
    """What the top bit is worth in a signed integer."""
    return -(2 ** (dtype.bitwidth - 1))


def _as_integers(g: Builder, x: Value) -> Value:
    signed = _SIGNED[x.dtype.bitwidth]
    if not x.dtype.is_floating_point():
        return g.cast(x, signed)
    layout, wide = _Format.of(x.dtype), g.cast(x, DType.DOUBLE)
    g.check(~any_of(g, g.IsNaN(wide)), "ONNX cannot read the bits of a NaN")
    return g.cast(
        _bits_of_magnitude(g, wide, layout) + g.Where(sign_bit(g, wide), _sign_of(x.dtype), 0), signed
    )


def _regrouped(g: Builder, x: Value, width: int) -> Value:
    """The last axis as signed integers of another width, least significant first."""
    own = x.dtype.bitwidth
    if own == width:
        return x
    unsigned = g.cast(x, getattr(DType, f"U{x.dtype.name}"))
    if own > width:
        places = g.constant(range(0, own, width), DType.UINT64)
        parts = g.BitShift(g.unsqueeze(g.cast(unsigned, DType.UINT64), -1), places, direction="RIGHT")
        return g.reshape(g.cast(parts, _SIGNED[width]), g.result.dims)
    parts = g.reshape(g.cast(unsigned, DType.INT64), [*g.result.dims, width // own])
    weighted = parts * [2**place for place in range(0, width, own)]
    return g.cast(g.Gather(g.CumSum(weighted, -1), -1, axis=-1), _SIGNED[width])
