"""The tails of the normal distribution, and their inverses."""

import math
from typing import Any

import mpmath
import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.special.series import Fit, special

aten, prims = torch.ops.aten, torch.ops.prims

_MIDDLE = 4  # t = 4 / (4 + x) brings all positive x between 0 and 1
_CENTRAL_DEPTH, _GREATEST_DEPTH = 6, 746


def _erfcx_over_t(t: Any) -> Any:
    x = _MIDDLE / t - _MIDDLE
    return mpmath.erfc(x) * mpmath.exp(x * x) / t


def _erfinv_at(depth: Any) -> Any:
    """The inverse of erf at the y whose depth, `-log(1 - y * y)`, is given."""
    log_tail = -depth - mpmath.log1p(mpmath.sqrt(-mpmath.expm1(-depth)))
    return mpmath.findroot(lambda x: mpmath.log(mpmath.erfc(x)) - log_tail, mpmath.sqrt(depth))


_ERFCX = Fit(_erfcx_over_t, 0, 1)
_CENTRAL = Fit(lambda depth: _erfinv_at(depth) / mpmath.sqrt(-mpmath.expm1(-depth)), 0, _CENTRAL_DEPTH)
_TAIL = Fit(
    lambda u: _erfinv_at(mpmath.exp(u)) / mpmath.exp(u / 2),
    math.log(_CENTRAL_DEPTH),
    math.log(_GREATEST_DEPTH),
)


def _erfcx_of_size(x: Tensor) -> Tensor:
    t = _MIDDLE / (x.abs() + _MIDDLE)
    return _ERFCX(t) * t


def _erfcx(x: Tensor) -> Tensor:
    scaled = _erfcx_of_size(x)
    return torch.where(x < 0, 2 * (x * x).exp() - scaled, scaled)


def _erfc(x: Tensor) -> Tensor:
    """erfc, computed directly: 1 - erf(x) would have no digits left in the tail."""
    tail = _erfcx_of_size(x) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


def log_ndtr(x: Tensor) -> Tensor:
    """The logarithm of the standard normal distribution function."""
    log_tail = (_erfcx_of_size(x / math.sqrt(2)) / 2).log() - x * x / 2
    return torch.where(x < 0, log_tail, (-log_tail.exp()).log1p())


def _erfinv(y: Tensor, complement: Tensor) -> Tensor:
    """The complement is `1 - y * y`, which the caller can compute without cancellation."""
    depth = -complement.log()
    tail = torch.where(complement == 0, math.inf, _TAIL(depth.log()) * depth.sqrt())
    return torch.where(depth < _CENTRAL_DEPTH, _CENTRAL(depth) * y, torch.where(y < 0, -tail, tail))


register_decomposition(aten.erfc, prims.erfc)(special(_erfc))
register_decomposition(aten.special_erfcx, prims.erfcx)(special(_erfcx))
register_decomposition(aten.special_log_ndtr)(special(log_ndtr))
register_decomposition(aten.erfinv, prims.erf_inv)(special(lambda y: _erfinv(y, (1 - y) * (1 + y))))
register_decomposition(aten.special_ndtri, prims.ndtri)(
    special(lambda p: _erfinv(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2))
)
