"""Bessel functions. Near zero and far from it, each is an elementary function times a smooth, fitted one."""

import functools
import math
from collections.abc import Callable
from typing import Any

import mpmath
import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.special.series import Fit, special

aten, prims = torch.ops.aten, torch.ops.prims

_FAR = 8  # where the far form of I, J and Y takes over
_FAR_FOR_K = 2


class _Bessel:
    """The functions of one order, for arguments that are not negative. Fits near zero are in x squared."""

    def __init__(self, order: float) -> None:
        self._order = order

        def near(function: Callable[[Any], Any], end: float) -> Fit:
            return Fit(lambda square: function(mpmath.sqrt(square)), 0, end**2)

        def far(function: Callable[[Any], Any], start: float) -> Fit:
            return Fit(lambda inverse: function(1 / inverse) / mpmath.sqrt(inverse), 0, 1 / start)

        def wave(x: Any) -> Any:
            return mpmath.hankel1(order, x) * mpmath.expj(-x)

        i, j, k, y = (functools.partial(getattr(mpmath, f"bessel{kind}"), order) for kind in "ijky")
        self._i_near = Fit(lambda x: i(x) * mpmath.exp(-x) / x**order, 0, _FAR)
        self._i_far = far(lambda x: i(x) * mpmath.exp(-x), _FAR)
        self._j_near = near(lambda x: j(x) / x**order, _FAR)
        self._y_near = near(lambda x: (y(x) - 2 / mpmath.pi * mpmath.log(x) * j(x)) * x**order, _FAR)
        self._k_near = near(lambda x: (k(x) + (-1) ** order * mpmath.log(x) * i(x)) * x**order, _FAR_FOR_K)
        self._k_far = far(lambda x: k(x) * mpmath.exp(x), _FAR_FOR_K)
        self._in_phase = far(lambda x: wave(x).real, _FAR)
        self._in_quadrature = far(lambda x: wave(x).imag, _FAR)

    def _with_power(self, y: Tensor, x: Tensor) -> Tensor:
        return y * x if self._order else y

    def _over_power(self, y: Tensor, x: Tensor) -> Tensor:
        return y / x if self._order else y

    def far_waves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """J and Y, far from zero."""
        p, q, cos, sin, root = self._in_phase(1 / x), self._in_quadrature(1 / x), x.cos(), x.sin(), x.sqrt()
        return (p * cos - q * sin) / root, (p * sin + q * cos) / root

    def far_scaled_k(self, x: Tensor) -> Tensor:
        """K, times exp(x), far from zero."""
        return self._k_far(1 / x) / x.sqrt()

    def _by_parity(self, y: Tensor, x: Tensor) -> Tensor:
        return torch.where(x < 0, -y, y) if self._order else y

    def scaled_i(self, x: Tensor) -> Tensor:
        """I, times exp(-|x|)."""
        size = x.abs()
        far = self._by_parity(self._i_far(1 / size) / size.sqrt(), x)
        return torch.where(size < _FAR, self._with_power(self._i_near(size), x), far)

    def i(self, x: Tensor) -> Tensor:
        """The modified function of the first kind."""
        return self.scaled_i(x) * x.abs().exp()

    def _near_j(self, x: Tensor) -> Tensor:
        return self._with_power(self._j_near(x * x), x)

    def j(self, x: Tensor) -> Tensor:
        """The function of the first kind."""
        return torch.where(x.abs() < _FAR, self._near_j(x), self._by_parity(self.far_waves(x.abs())[0], x))

    def y(self, x: Tensor) -> Tensor:
        """The function of the second kind."""
        near = self._over_power(self._y_near(x * x), x) + 2 / math.pi * x.log() * self._near_j(x)
        return torch.where(x == 0, -math.inf, torch.where(x < _FAR, near, self.far_waves(x)[1]))

    def scaled_k(self, x: Tensor) -> Tensor:
        """K, times exp(x)."""
        i = self._with_power(self._i_near(x), x) * x.exp()
        near = self._over_power(self._k_near(x * x), x) - (-1) ** self._order * x.log() * i
        return torch.where(
            x == 0, math.inf, torch.where(x < _FAR_FOR_K, near * x.exp(), self.far_scaled_k(x))
        )

    def k(self, x: Tensor) -> Tensor:
        """The modified function of the second kind."""
        return self.scaled_k(x) * (-x).exp()


_ZEROTH, _FIRST, _THIRD = _Bessel(0), _Bessel(1), _Bessel(1 / 3)
_AIRY_NEAR = (-((1.5 * _FAR) ** (2 / 3)), (1.5 * _FAR_FOR_K) ** (2 / 3))
_AIRY = Fit(mpmath.airyai, *_AIRY_NEAR)


def _airy(x: Tensor) -> Tensor:
    """Airy's Ai, which away from zero is made of Bessel functions of order 1/3."""
    root = x.abs().sqrt()
    phase = x.abs() * root * (2 / 3)
    j, y = _THIRD.far_waves(phase)
    oscillating = root / 2 * (j - y / math.sqrt(3))
    decaying = root / (math.pi * math.sqrt(3)) * _THIRD.far_scaled_k(phase) * (-phase).exp()
    return torch.where(x < _AIRY_NEAR[0], oscillating, torch.where(x > _AIRY_NEAR[1], decaying, _AIRY(x)))


def _spherical_j0(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))


_FUNCTIONS: dict[tuple[Any, ...], Callable[[Tensor], Tensor]] = {
    (aten.i0, aten.special_modified_bessel_i0, prims.bessel_i0): _ZEROTH.i,
    (aten.special_i1, aten.special_modified_bessel_i1, prims.bessel_i1): _FIRST.i,
    (aten.special_i0e, prims.bessel_i0e): _ZEROTH.scaled_i,
    (aten.special_i1e, prims.bessel_i1e): _FIRST.scaled_i,
    (aten.special_bessel_j0, prims.bessel_j0): _ZEROTH.j,
    (aten.special_bessel_j1, prims.bessel_j1): _FIRST.j,
    (aten.special_bessel_y0,): _ZEROTH.y,
    (aten.special_bessel_y1,): _FIRST.y,
    (aten.special_modified_bessel_k0,): _ZEROTH.k,
    (aten.special_modified_bessel_k1,): _FIRST.k,
    (aten.special_scaled_modified_bessel_k0,): _ZEROTH.scaled_k,
    (aten.special_scaled_modified_bessel_k1,): _FIRST.scaled_k,
    (aten.special_spherical_bessel_j0, prims.spherical_bessel_j0): _spherical_j0,
    (aten.special_airy_ai,): _airy,
}
for _operators, _function in _FUNCTIONS.items():
    register_decomposition(*_operators)(special(_function))
