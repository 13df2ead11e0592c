"""Operators that make tensors from sizes and numbers."""

import torch

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.symbolic import Number, Symbolic
from fx2onnx.lowering.numerics import widest_for
from fx2onnx.lowering.registry import lowers

aten, prims = torch.ops.aten, torch.ops.prims


def _filled(g: Builder, fill: Number | Value) -> Value:
    """The result, with one number throughout."""
    return g.full(g.result.dims, fill, g.result.dtype)


@lowers(
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor),
    *(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided),
    *(aten.empty_permuted, prims.empty, prims.empty_strided, prims.empty_permuted),
)
def zeros(g: Builder, *shape: object, dtype: DType | None = None, requires_grad: bool = False) -> Value:
    return _filled(g, 0)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(g: Builder, *shape: object, dtype: DType | None) -> Value:
    return _filled(g, 1)


@lowers(aten.full, aten.full_like, aten.fill.Scalar, prims.fill)
def full(g: Builder, shape: object, fill: Number, *, dtype: DType | None = None) -> Value:
    return _filled(g, fill)


@lowers(aten.new_full)
def new_full(g: Builder, like: Value, size: object, fill: Number, *, dtype: DType | None) -> Value:
    return _filled(g, fill)


@lowers(aten.fill.Tensor)
def fill(g: Builder, x: Value, content: Value) -> Value:
    return _filled(g, g.reshape(content, ()))


@lowers(aten.scalar_tensor)
def scalar_tensor(g: Builder, number: Number, *, dtype: DType | None) -> Value:
    return _filled(g, number)


@lowers(aten.arange.default)
def arange_to(g: Builder, end: Number, *, dtype: DType | None) -> Value:
    return g.arange(0, g.result.dims[0])


@lowers(aten.arange.start, aten.arange.start_step)
def arange(g: Builder, start: Number, end: Number, step: Number = 1, *, dtype: DType | None) -> Value:
    if all(_is_integer(number) for number in (start, end, step)):
        return g.arange(start, end, step)  # type: ignore[arg-type]
    # Eager multiplies in the widest dtype of the kind, where ONNX's Range would add up rounding errors.
    wide = widest_for(g, g.result.dtype)
    return g.cast(g.arange(0, g.result.dims[0]), wide) * g.value(step, wide) + g.value(start, wide)


@lowers(prims.iota)
def iota(g: Builder, length: int, *, start: int, step: int, dtype: DType, requires_grad: bool) -> Value:
    return g.arange(start, start + length * step, step)


@lowers(aten.eye)
def eye(g: Builder, *sizes: object, dtype: DType | None) -> Value:
    rows, columns = (g.arange(0, size) for size in g.result.dims)
    return g.Equal(g.unsqueeze(rows, 1), columns)


def _is_integer(number: Number) -> bool:
    return (number.kind if isinstance(number, Symbolic) else type(number)) is int
