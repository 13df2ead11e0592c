"""Orthogonal polynomials, by their three-term recurrences."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.special.series import as_tensor, floating_dtype
from fx2onnx.decompositions.tensor.iteration import iterate_while

aten = torch.ops.aten

# Gives the polynomial of degree k + 1 from x, k, and those of degrees k and k - 1.
Recurrence = Callable[[Tensor, Any, Tensor, Tensor], Tensor]


def _evaluate(first: Callable[[Tensor], Tensor], following: Recurrence, x: Tensor, n: Tensor) -> Tensor:
    def step(iteration: Any, last: Tensor, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k = iteration + 1
        return (n > k + 1).any(), torch.where(n > k, following(x, k, last, before), last), last

    start = first(x).expand((x + n).shape)
    result = iterate_while(None, step, start, torch.ones_like(start))[0]
    return torch.where(n < 0, 0, torch.where(n == 0, 1, result))


def _operands(x: Any, n: Any) -> tuple[Tensor, Tensor]:
    """As in eager, a degree is truncated, and one that is no number gives 0."""
    dtype = floating_dtype(x, n)
    degree = as_tensor(n, dtype)
    return as_tensor(x, dtype), torch.where(degree.isfinite(), degree, -1).long()


def _chebyshev(slope: int, offset: int, is_shifted: bool, x: Any, n: Any) -> Tensor:
    x, n = _operands(x, n)
    x = 2 * x - 1 if is_shifted else x
    return _evaluate(lambda x: slope * x + offset, lambda x, k, last, before: 2 * x * last - before, x, n)


# The four kinds differ in their polynomial of degree 1.
for _kind, _line in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    for _prefix in ("", "shifted_"):
        _operator = getattr(aten, f"special_{_prefix}chebyshev_polynomial_{_kind}")
        register_decomposition(_operator)(functools.partial(_chebyshev, *_line, bool(_prefix)))


def _hermite(scale: int, x: Any, n: Any) -> Tensor:
    x, n = _operands(x, n)
    overflows = n > (512 if x.dtype == torch.float64 else 128)  # where eager gives up
    result = _evaluate(
        lambda x: scale * x,
        lambda x, k, last, before: scale * (x * last - k * before),
        x,
        torch.where(overflows, 0, n),
    )
    return torch.where(overflows, math.nan, result)


register_decomposition(aten.special_hermite_polynomial_h)(functools.partial(_hermite, 2))
register_decomposition(aten.special_hermite_polynomial_he)(functools.partial(_hermite, 1))


@register_decomposition(aten.special_laguerre_polynomial_l)
def laguerre(x: Any, n: Any) -> Tensor:
    return _evaluate(
        lambda x: 1 - x,
        lambda x, k, last, before: ((2 * k + (1 - x)) * last - k * before) / (k + 1),
        *_operands(x, n),
    )


@register_decomposition(aten.special_legendre_polynomial_p)
def legendre(x: Any, n: Any) -> Tensor:
    return _evaluate(
        lambda x: x,
        lambda x, k, last, before: ((2 * k + 1) * x * last - k * before) / (k + 1),
        *_operands(x, n),
    )
