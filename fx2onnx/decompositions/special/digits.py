"""Functions of how numbers are made up: binary exponents, neighbouring floats, and common divisors."""

import math
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.complex.parts import promoted_dtype
from fx2onnx.decompositions.special.series import floating_dtype
from fx2onnx.decompositions.tensor.iteration import iterate_while

aten, prims = torch.ops.aten, torch.ops.prims

_WIDEST_SHIFT = 2200  # takes any float64 out of range


def _scaled(x: Tensor, exponent: Tensor) -> Tensor:
    """x times a power of two that may itself be out of range."""
    exponent = exponent.clamp(-_WIDEST_SHIFT, _WIDEST_SHIFT)
    third = (exponent / 3).floor()
    factor = 2.0**third
    return x * factor * factor * 2.0 ** (exponent - 2 * third)


def _exponent(x: Tensor) -> Tensor:
    """The least e with `abs(x) < 2 ** e`, or 0 where there is none. The logarithm only comes close to it."""
    size = x.abs()
    nearest = size.log2().round()
    return torch.where(nearest.isfinite(), torch.where(size >= 2.0**nearest, nearest + 1, nearest), 0)


@register_decomposition(aten.frexp.Tensor, prims.frexp)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    exponent = _exponent(x.double())
    return _scaled(x.double(), -exponent).to(x.dtype), exponent.int()


@register_decomposition(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    if x.is_floating_point() and not (exponent.is_floating_point() or exponent.is_complex()):
        return _scaled(x.double(), exponent.double()).to(x.dtype)
    return x * 2.0 ** exponent.to(floating_dtype(x, exponent))


@register_decomposition(aten.nextafter, prims.nextafter)
def nextafter(x: Tensor, towards: Tensor) -> Tensor:
    dtype = promoted_dtype(x, towards)
    limits = torch.finfo(dtype)
    x, towards = x.to(dtype).double(), towards.to(dtype).double()
    finite = x.clamp(-limits.max, limits.max)
    size = finite.abs().clamp(min=limits.smallest_normal)
    binade = 2.0 ** (_exponent(size) - 1)
    # Below a power of two, floats lie twice as close.
    is_finer = (size == binade) & (size > limits.smallest_normal) & ((towards > x) != (x > 0))
    spacing = torch.where(is_finer, binade / 2, binade) * limits.eps
    moved = torch.where(x.isinf(), finite, x + torch.where(towards > x, spacing, -spacing))
    moved = torch.where(moved == 0, x * 0, moved)
    return torch.where(x == towards, towards, torch.where(towards.isnan(), math.nan, moved)).to(dtype)


@register_decomposition(aten.gcd, prims.gcd)
def gcd(a: Tensor, b: Tensor) -> Tensor:
    def reduce(_: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        is_done = b == 0
        rest = a % torch.where(is_done, 1, b)
        return (rest != 0).any(), torch.where(is_done, a, b), rest

    like = a + b
    return iterate_while(None, reduce, *(x.to(like.dtype).abs().expand(like.shape) for x in (a, b)))[0]


@register_decomposition(aten.lcm)
def lcm(a: Tensor, b: Tensor) -> Tensor:
    divisor = gcd(a, b)
    return (a.div(torch.where(divisor == 0, 1, divisor), rounding_mode="trunc") * b).abs()
