"""What the special functions share: their dtypes, and polynomials fitted to them at export."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import mpmath
import numpy as np
import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

_NODES = 40
# The size of the terms that a fit may leave out. The margin for float32 is for the digits lost near zeros.
_tolerance: ContextVar[float] = ContextVar("tolerance")
_FOR_FLOAT32, _FOR_FLOAT64 = 1e-10, 2e-15


def floating_dtype(*operands: Any) -> torch.dtype:
    """The dtype of an elementwise result for which integers are promoted to floats."""
    return elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.INT_TO_FLOAT)[1]


def as_tensor(operand: Any, dtype: torch.dtype) -> Tensor:
    """A tensor or a number as a tensor of this dtype."""
    return operand.to(dtype) if isinstance(operand, Tensor) else torch.scalar_tensor(operand, dtype=dtype)


def special(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The elementwise operator that a function of float64 tensors computes."""

    def decomposition(*operands: Any) -> Tensor:
        dtype = floating_dtype(*operands)
        token = _tolerance.set(_FOR_FLOAT64 if dtype == torch.float64 else _FOR_FLOAT32)
        try:
            return function(*(as_tensor(x, dtype).double() for x in operands)).to(dtype)
        finally:
            _tolerance.reset(token)

    return decomposition


def polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """The polynomial with these coefficients, the constant term first, at x."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


class Fit:
    """A smooth function on an interval, as a Chebyshev series that is worked out on first use."""

    def __init__(self, function: Callable[[Any], Any], low: float, high: float) -> None:
        self._function, self._middle, self._radius = function, (high + low) / 2, (high - low) / 2

    @functools.cached_property
    def _coefficients(self) -> np.ndarray:
        def sampled(nodes: np.ndarray) -> list[float]:
            return [float(self._function(mpmath.mpf(self._middle + self._radius * t))) for t in nodes]

        with mpmath.workdps(20):
            return np.polynomial.chebyshev.chebinterpolate(lambda nodes: np.array(sampled(nodes)), _NODES - 1)

    def __call__(self, x: Tensor) -> Tensor:
        sizes = np.abs(self._coefficients)
        kept = self._coefficients[: np.flatnonzero(sizes > _tolerance.get() * sizes.max())[-1] + 1]
        return polynomial(np.polynomial.chebyshev.cheb2poly(kept).tolist(), (x - self._middle) / self._radius)
