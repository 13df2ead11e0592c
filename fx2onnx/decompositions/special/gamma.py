"""The gamma function and its kin. Recurrences move an argument up to where asymptotic series hold."""

import functools
import math
from typing import Any

import mpmath
import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.special.normal import log_ndtr
from fx2onnx.decompositions.special.series import polynomial, special
from fx2onnx.decompositions.tensor.iteration import iterate_while

aten, prims = torch.ops.aten, torch.ops.prims

_SHIFT = 10
_BERNOULLI = {n: float(mpmath.bernoulli(n)) for n in range(2, 16, 2)}
_LARGEST_SHAPE_SUMMED = 1e6  # the incomplete gamma function takes about 8 * sqrt(shape) terms
_MOST_TERMS = 10_000


def _shifted_terms(x: Tensor) -> Tensor:
    """x, x + 1 and so on, along a new last axis."""
    return x.unsqueeze(-1) + torch.arange(_SHIFT, dtype=x.dtype)


def _angle_from_integer(x: Tensor) -> Tensor:
    return (x - x.round()) * math.pi


def _log_gamma_of_positive(x: Tensor) -> Tensor:
    is_small = x < _SHIFT
    y = torch.where(is_small, x + _SHIFT, x)
    series = polynomial([b / (n * (n - 1)) for n, b in _BERNOULLI.items()], 1 / (y * y)) / y
    stirling = (y - 0.5) * (y.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    return torch.where(is_small, stirling - _shifted_terms(x).prod(-1).log(), stirling)


def _log_gamma(x: Tensor) -> Tensor:
    size = x.abs()
    direct = _log_gamma_of_positive(size)
    reflected = math.log(math.pi) - size.log() - _angle_from_integer(x).sin().abs().log() - direct
    result = torch.where(x < 0, reflected, torch.where((x == 1) | (x == 2), 0, direct))
    return torch.where(size == math.inf, size, result)


def _digamma(x: Tensor) -> Tensor:
    start = torch.where(x < 0, 1 - x, x)
    y, angle = start + _SHIFT, _angle_from_integer(x)
    series = polynomial([0, *(b / n for n, b in _BERNOULLI.items())], 1 / (y * y))
    direct = y.log() - 0.5 / y - series - _shifted_terms(start).reciprocal().sum(-1)
    reflected = torch.where(angle == 0, math.nan, direct - math.pi * angle.cos() / angle.sin())
    return torch.where(x < 0, reflected, torch.where(x == 0, -1 / x, direct))


def _zeta_of_positive(s: Tensor, q: Tensor) -> Tensor:
    """The first terms, and Euler and Maclaurin's formula for the rest."""
    y = q + _SHIFT
    power = y**-s
    total = (_shifted_terms(q) ** -s.unsqueeze(-1)).sum(-1) + y ** (1 - s) / (s - 1) + power / 2
    derivative, square = power * s / y, y * y
    for n, bernoulli in _BERNOULLI.items():
        total = total + derivative * (bernoulli / math.factorial(n))
        derivative = derivative * (s + (n - 1)) * (s + n) / square
    return total


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """The terms of a negative q that lie below zero are a difference of two sums above it."""
    q = q.expand((s + q).shape)
    fraction = q - q.floor()
    starts = torch.stack([torch.where(q > 0, q, fraction), 1 - fraction, 1 + q.abs()])
    above, mirrored, beyond = _zeta_of_positive(s, starts)
    below = torch.where(s % 2 == 0, mirrored - beyond, beyond - mirrored)
    of_negative = torch.where(q == q.floor(), math.inf, torch.where(s == s.floor(), above + below, math.nan))
    result = torch.where(q > 0, above, of_negative)
    return torch.where(s == 1, math.inf, torch.where(s < 1, math.nan, result))


register_decomposition(aten.lgamma, prims.lgamma)(special(_log_gamma))
register_decomposition(aten.digamma, prims.digamma)(special(_digamma))
register_decomposition(aten.special_zeta, prims.zeta)(special(_zeta))


@register_decomposition(aten.polygamma, aten.special_polygamma)
def polygamma(n: int, x: Tensor) -> Tensor:
    def derivative(x: Tensor) -> Tensor:
        return _zeta(torch.scalar_tensor(n + 1, dtype=x.dtype), x) * float(
            (-1) ** (n + 1) * mpmath.factorial(n)
        )

    return special(derivative if n else _digamma)(x)


@register_decomposition(aten.mvlgamma)
def mvlgamma(x: Tensor, p: int) -> Tensor:
    def multivariate(x: Tensor) -> Tensor:
        terms = _log_gamma(x.unsqueeze(-1) - torch.arange(p, dtype=x.dtype) / 2)
        return terms.sum(-1) + p * (p - 1) / 4 * math.log(math.pi)

    return special(multivariate)(x)


def _incomplete_gamma(upper: bool, a: Tensor, x: Tensor) -> Tensor:
    """The lower function is a series for small x, and the upper one a continued fraction for the rest."""
    is_summed = (a > 0) & (a <= _LARGEST_SHAPE_SUMMED) & (x > 0) & (x < math.inf)
    is_small = x < a + 1

    def add_term(k: Any, total: Tensor, change: Tensor, ratio: Tensor) -> tuple[Tensor, ...]:
        # Steed's way with a continued fraction makes it a sum too.
        denominator = x - a + (2 * k + 3)
        ratio = 1 / (denominator + (a - (k + 1)) * (k + 1) * ratio)
        change = change * torch.where(is_small, x / (a + (k + 1)), denominator * ratio - 1)
        return (is_summed & (change.abs() > 1e-16 * total)).any(), total + change, change, ratio

    first = 1 / torch.where(is_small, a, x - a + 1)
    total = iterate_while(_MOST_TERMS, add_term, first, first, first)[0]
    tail = total * (a * x.log() - x - _log_gamma_of_positive(a)).exp()
    summed = torch.where(is_small != upper, tail, 1 - tail)
    # The cube root of a gamma variate is nearly normal. This also gives the limits at 0 and infinity.
    deviation = ((x / a) ** (1 / 3) - 1 + 1 / (9 * a)) * (9 * a).sqrt()
    deviation = torch.where((x == 0) | (a == math.inf), -math.inf, deviation)
    deviation = torch.where((a == 0) | (x == math.inf), math.inf, deviation)
    result = torch.where(is_summed, summed, log_ndtr(-deviation if upper else deviation).exp())
    is_defined = (a >= 0) & (x >= 0) & ((a != x) | ((a != 0) & (a != math.inf)))
    return torch.where(is_defined, result, math.nan)


register_decomposition(aten.igamma, prims.igamma)(special(functools.partial(_incomplete_gamma, False)))
register_decomposition(aten.igammac, prims.igammac)(special(functools.partial(_incomplete_gamma, True)))
