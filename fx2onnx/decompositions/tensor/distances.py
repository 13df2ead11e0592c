"""Distances between the rows of matrices."""

from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten

_MOST_ROWS_SUBTRACTED = 25  # with more, eager too multiplies matrices
_ALWAYS_MULTIPLY, _NEVER_MULTIPLY = 1, 2


def _lengths(differences: Tensor, p: float) -> Tensor:
    if p == torch.inf:
        return torch.nn.functional.pad(differences.abs(), [0, 1]).amax(-1)  # a row may be empty
    return torch.linalg.vector_norm(differences, p, -1)


@register_decomposition(aten._euclidean_dist)
def euclidean(a: Tensor, b: Tensor) -> Tensor:
    squares = (a * a).sum(-1, keepdim=True) + (b * b).sum(-1).unsqueeze(-2) - 2 * (a @ b.mT)
    return squares.clamp(min=0).sqrt()


@register_decomposition(aten.cdist, aten._cdist_forward)
def cdist(a: Tensor, b: Tensor, p: float = 2.0, mode: int | None = None) -> Tensor:
    rows: list[Any] = [a.shape[-2], b.shape[-2]]
    if p == 2 and mode != _NEVER_MULTIPLY:
        if mode == _ALWAYS_MULTIPLY or any(isinstance(n, int) and n > _MOST_ROWS_SUBTRACTED for n in rows):
            return euclidean(a, b)
        if not all(isinstance(n, int) for n in rows):
            # In float64 the product is as exact as eager is for few rows, and as frugal as it is for many.
            return euclidean(a.double(), b.double()).to(a.dtype)
    return _lengths(a.unsqueeze(-2) - b.unsqueeze(-3), p)


@register_decomposition(aten.pdist, aten._pdist_forward)
def pdist(x: Tensor, p: float = 2.0) -> Tensor:
    n = x.shape[0]
    rows = torch.arange(n)
    first, second = (rows[:, None] < rows).nonzero().narrow(0, 0, n * (n - 1) // 2).unbind(-1)
    return _lengths(x.index_select(0, first) - x.index_select(0, second), p)
