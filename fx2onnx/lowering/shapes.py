"""Operators that rearrange elements."""

from collections.abc import Sequence

import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.builder.builder import END
from fx2onnx.lowering.registry import lowers
from fx2onnx.symbolic import Size

aten = torch.ops.aten


@lowers(
    aten.alias,
    aten.clone,
    aten.contiguous,
    aten.detach,
    aten.item,
    aten.view_as_real,
    aten.view_as_complex,
    complex=True,
)
def same(g: Builder, x: Value) -> Value:
    return x


@lowers(aten.view.default, aten._unsafe_view, aten.reshape, aten.flatten.using_ints, complex=True)
def reshape(g: Builder, x: Value, *sizes: object) -> Value:
    return g.reshape(x, g.result.dims)


@lowers(aten.permute)
def permute(g: Builder, x: Value, dims: Sequence[int]) -> Value:
    return g.permute(x, dims)


@lowers(aten.slice.Tensor)
def slice_(g: Builder, x: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    return g.slice(x, dim, 0 if start is None else start, END if end is None else end, step)


@lowers(aten.select.int)
def select(g: Builder, x: Value, dim: int, index: Size) -> Value:
    return g.Gather(x, index, axis=dim)
