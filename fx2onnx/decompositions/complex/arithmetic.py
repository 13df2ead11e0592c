"""Elementwise mathematics and products of complex tensors, in terms of their parts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.complex.parts import call, is_complex, parts, promoted_dtype, register_complex

aten, prims = torch.ops.aten, torch.ops.prims

_LARGEST_POWER_MULTIPLIED_OUT = 4


def _promoted(*operands: Any) -> list[Tensor]:
    """All as tensors of the result's precision. A real operand stays real."""
    dtype = promoted_dtype(*operands)

    def converted(x: Any) -> Tensor:
        own = dtype if is_complex(x) else dtype.to_real()
        return x.to(own) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=own)

    return [converted(operand) for operand in operands]


@register_decomposition(aten.add.Tensor, aten.add.Scalar, prims.add, complex=True)
def add(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    x, y = _promoted(x, y)
    (a, b), (c, d) = parts(x), parts(y if alpha == 1 else y * alpha)
    return torch.complex(a + c, b + d)


@register_decomposition(aten.sub.Tensor, aten.sub.Scalar, prims.sub, complex=True)
def sub(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    x, y = _promoted(x, y)
    (a, b), (c, d) = parts(x), parts(y if alpha == 1 else y * alpha)
    return torch.complex(a - c, b - d)


register_decomposition(aten.rsub, complex=True)(lambda x, y, alpha=1: sub(y, x, alpha))


def _product(times: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """The complex product under any `times` that is linear in both operands."""
    if not x.is_complex():
        return torch.complex(*(times(x, part) for part in parts(y)))
    if not y.is_complex():
        return torch.complex(*(times(part, y) for part in parts(x)))
    (a, b), (c, d) = parts(x), parts(y)
    return torch.complex(times(a, c) - times(b, d), times(a, d) + times(b, c))


@register_decomposition(aten.mul.Tensor, aten.mul.Scalar, prims.mul, complex=True)
def mul(x: Any, y: Any) -> Tensor:
    return _product(torch.mul, *_promoted(x, y))


@register_decomposition(aten.div.Tensor, aten.div.Scalar, aten.true_divide, prims.div, complex=True)
def div(x: Any, y: Any) -> Tensor:
    x, y = _promoted(x, y)
    if not y.is_complex():
        return torch.complex(*(part / y for part in parts(x)))
    # The divisor is scaled so that its square stays in range. Zero divides each part on its own.
    c, d = parts(y)
    scale = torch.maximum(c.abs(), d.abs())
    c, d = torch.where(scale == 0, 1, c / scale), torch.where(scale == 0, 0, d / scale)
    return x * torch.complex(c, -d) / ((c * c + d * d) * scale)


@register_decomposition(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot, complex=True)
def matmul(x: Tensor, y: Tensor) -> Tensor:
    return _product(torch.matmul, x, y)


register_decomposition(aten.vdot, complex=True)(lambda x, y: matmul(x.conj(), y))


@register_decomposition(aten.addmm.default, aten.baddbmm.default, aten.addmv, complex=True)
def add_product(addend: Tensor, x: Tensor, y: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = x @ y if alpha == 1 else x @ y * alpha
    return product if beta == 0 else product.add(addend, alpha=beta)


@register_decomposition(aten.addbmm, complex=True)
def add_products(addend: Tensor, x: Tensor, y: Tensor, **factors: Any) -> Tensor:
    return add_product(addend, x.transpose(0, 1).flatten(1), y.flatten(0, 1), **factors)


@register_decomposition(aten.einsum, complex=True)
def einsum(equation: str, operands: list[Tensor], path: Any = None) -> Tensor:
    if len(operands) == 2:
        return _product(functools.partial(torch.einsum, equation), *operands)
    return aten.einsum.default.decompose(equation, operands, path=path)


@register_complex(
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)
def convolution(op: OpOverload, given: dict[str, Any]) -> Tensor:
    x, weight, bias = given["input"], given["weight"], given["bias"]
    z = _product(lambda x, weight: call(op, given | {"input": x, "weight": weight, "bias": None}), x, weight)
    return z if bias is None else z + bias.view(-1, *[1] * (weight.ndim - 2))


@register_decomposition(
    aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar, prims.pow, complex=True
)
def power(base: Any, exponent: Any) -> Tensor:
    dtype = promoted_dtype(base, exponent)
    if isinstance(exponent, (int, float)) and exponent in range(1, _LARGEST_POWER_MULTIPLIED_OUT + 1):
        return functools.reduce(mul, [base] * int(exponent)).clone()
    base, exponent = (x.to(dtype) for x in _promoted(base, exponent))
    result = torch.where((base == 0) & (exponent.real > 0), 0, (base.log() * exponent).exp())
    return torch.where(exponent == 0, 1, result)


@register_decomposition(aten.eq.Tensor, aten.eq.Scalar, prims.eq, complex=True)
def equal(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = map(parts, _promoted(x, y))
    return (a == c) & (b == d)


register_decomposition(aten.ne.Tensor, aten.ne.Scalar, prims.ne, complex=True)(lambda x, y: ~equal(x, y))


@register_decomposition(
    aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther, complex=True
)
def where(condition: Tensor, x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = map(parts, _promoted(x, y))
    return torch.complex(torch.where(condition, a, c), torch.where(condition, b, d))


register_decomposition(prims.where, complex=True)(where)


@register_complex(
    *(aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not),
    *(aten.all, aten.any, aten.nonzero, aten.count_nonzero),
)
def on_truth(op: OpOverload, given: dict[str, Any]) -> Tensor:
    return call(op, {name: x != 0 if is_complex(x) else x for name, x in given.items()})


@register_decomposition(aten.angle)
def angle(z: Tensor) -> Tensor:
    if z.is_complex():
        return torch.atan2(*reversed(parts(z)))
    x = z * 1.0
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


def _exp(z: Tensor) -> Tensor:
    a, b = parts(z)
    length = a.exp()
    return torch.complex(length * b.cos(), torch.where(b == 0, b, length * b.sin()))


def _expm1(z: Tensor) -> Tensor:
    a, b = parts(z)
    return torch.complex(a.expm1() * b.cos() - 2 * (b / 2).sin().square(), a.exp() * b.sin())


def _log1p(z: Tensor) -> Tensor:
    a, b = parts(z)
    near_zero = (a * (a + 2) + b * b).log1p() / 2
    return torch.complex(torch.where(z.abs() < 0.5, near_zero, (z + 1).abs().log()), torch.atan2(b, a + 1))


def _sqrt(z: Tensor) -> Tensor:
    a, b = parts(z)
    larger = (z.abs() / 2 + a.abs() / 2).sqrt()
    smaller = torch.where(larger == 0, 0, b.abs() / (2 * larger))
    return torch.complex(torch.where(a < 0, smaller, larger), torch.where(a < 0, larger, smaller).copysign(b))


def _sinh(z: Tensor) -> Tensor:
    a, b = parts(z)
    return torch.complex(a.sinh() * b.cos(), a.cosh() * b.sin())


def _cosh(z: Tensor) -> Tensor:
    a, b = parts(z)
    return torch.complex(a.cosh() * b.cos(), a.sinh() * b.sin())


def _tanh(z: Tensor) -> Tensor:
    a, b = parts(z)
    real, imag = a.tanh(), b.tan()
    return torch.complex(real, imag) / torch.complex(torch.ones_like(real), real * imag)


def _times_i(z: Tensor) -> Tensor:
    a, b = parts(z)
    return torch.complex(-b, a)


def _rotated(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The circular function that goes with an odd hyperbolic one, or the reverse."""
    return lambda z: -_times_i(function(_times_i(z)))


def _shifted(z: Tensor, shift: float) -> Tensor:
    """As `z + shift`, but keeps the sign of a zero imaginary part, which picks the side of a branch cut."""
    a, b = parts(z)
    return torch.complex(a + shift, b)


def _acosh(z: Tensor) -> Tensor:
    return 2 * ((_shifted(z, 1).sqrt() + _shifted(z, -1).sqrt()) / math.sqrt(2)).log()


def _asin(z: Tensor) -> Tensor:
    (a, b), (c, d) = parts(_shifted(-z, 1).sqrt()), parts(_shifted(z, 1).sqrt())
    return torch.complex(torch.atan2(parts(z)[0], a * c - b * d), (a * d - b * c).asinh())


def _acos(z: Tensor) -> Tensor:
    (a, b), (c, d) = parts(_shifted(-z, 1).sqrt()), parts(_shifted(z, 1).sqrt())
    return torch.complex(2 * torch.atan2(a, c), (b * c - a * d).asinh())


def _atanh(z: Tensor) -> Tensor:
    return (z.log1p() - (-z).log1p()) / 2


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "neg": lambda z: torch.complex(*(-part for part in parts(z))),
    "abs": lambda z: torch.hypot(*parts(z)),
    "sgn": lambda z: z / torch.where(z == 0, 1, z.abs()),
    "reciprocal": lambda z: div(1, z),
    "square": lambda z: z * z,
    "sqrt": _sqrt,
    "rsqrt": lambda z: div(1, z.sqrt()),
    "exp": _exp,
    "exp2": lambda z: (z * math.log(2)).exp(),
    "expm1": _expm1,
    "sigmoid": lambda z: div(1, 1 + (-z).exp()),
    "log": lambda z: torch.complex(z.abs().log(), z.angle()),
    "log2": lambda z: z.log() / math.log(2),
    "log10": lambda z: z.log() / math.log(10),
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _rotated(_sinh),
    "cos": lambda z: _cosh(_times_i(z)),
    "tan": _rotated(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _rotated(_atanh),
    "asinh": _rotated(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
    "isnan": lambda z: torch.view_as_real(z).isnan().any(-1),
    "isinf": lambda z: torch.view_as_real(z).isinf().any(-1),
    "isfinite": lambda z: torch.view_as_real(z).isfinite().all(-1),
}
for _name, _function in _FUNCTIONS.items():
    _overloads = [getattr(space, _name).default for space in (aten, prims) if hasattr(space, _name)]
    register_decomposition(*_overloads, complex=True)(_function)
