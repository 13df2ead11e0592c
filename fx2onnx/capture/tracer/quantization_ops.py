"""Operators of our own for integer arithmetic, which aten lacks. Their bodies serve inference and replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("fx2onnx", "FRAGMENT")


def _operator(schema: str) -> Callable[[Callable[..., Tensor]], Any]:
    def define(body: Callable[..., Tensor]) -> Any:
        _LIBRARY.define(body.__name__ + schema)
        _LIBRARY.impl(body.__name__, body, "CompositeExplicitAutograd")
        return getattr(torch.ops.fx2onnx, body.__name__).default

    return define


def _along(values: Tensor, axis: int | None, like: Tensor) -> Tensor:
    return values if axis is None else values.view(-1, *[1] * (like.ndim - 1 - axis))


@_operator("(Tensor x, Tensor scale, Tensor zero, int? axis) -> Tensor")
def quantize_linear(x: Tensor, scale: Tensor, zero: Tensor, axis: int | None) -> Tensor:
    """The nearest levels, in the dtype of the zero point."""
    limits = torch.iinfo(zero.dtype)
    levels = (x * _along(1 / scale, axis, x)).round().double() + _along(zero, axis, x)
    return levels.clamp(limits.min, limits.max).to(zero.dtype)


@_operator("(Tensor levels, Tensor scale, Tensor zero, int? axis) -> Tensor")
def dequantize_linear(levels: Tensor, scale: Tensor, zero: Tensor, axis: int | None) -> Tensor:
    """What the levels stand for."""
    return (levels.to(scale.dtype) - _along(zero, axis, levels)) * _along(scale, axis, levels)


@_operator("(Tensor a, Tensor b, Tensor a_zero, Tensor b_zero) -> Tensor")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> Tensor:
    """The int32 product of two tensors of levels. `b_zero` may have an element for each column."""
    return (a.int() - a_zero.int()) @ (b.int() - b_zero.int())
