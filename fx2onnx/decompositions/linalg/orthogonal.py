"""QR by Householder reflections, with LAPACK's signs and its packed form."""

from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.linalg.matrices import (
    column,
    identity,
    nonzero_or_one,
    positions,
    row,
    shorter_side,
    squared_length,
)
from fx2onnx.decompositions.tensor.iteration import iterate
from fx2onnx.decompositions.tensor.precision import in_double

aten = torch.ops.aten


def _reflector(tail: Tensor, k: Any) -> Tensor:
    rows = positions(tail)[0]
    return torch.where(rows > k, tail, (rows == k).to(tail.dtype))


@register_decomposition(aten.geqrf)
@in_double
def geqrf(a: Tensor) -> Any:
    rows, columns = positions(a)
    steps = torch.arange(shorter_side(a))

    def reflect(k: Any, packed: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        x = column(packed, k)
        head, rest = row(x, k), torch.where(rows > k, squared_length(x), 0).sum(-2, keepdim=True)
        length = (squared_length(head) + rest).sqrt()
        is_done = (rest == 0) & (head == head.real)
        target = torch.where(is_done, head.real, -length.copysign(head.real))
        scale = (target - head) / nonzero_or_one(target)
        v = _reflector(x / nonzero_or_one(head - target), k)
        stored = torch.where(rows > k, v, torch.where(rows == k, target, x))
        reflected = packed - v * scale.conj() * (v.mH @ packed)
        packed = torch.where(columns > k, reflected, torch.where(columns == k, stored, packed))
        return packed, torch.where(steps == k, scale.squeeze(-1), scales)

    return iterate(steps.shape[0], reflect, a, a.new_zeros(*a.shape[:-2], steps.shape[0]))


@register_decomposition(aten.ormqr)
def ormqr(
    packed: Tensor, scales: Tensor, other: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if not left:
        return ormqr(packed, scales, other.mH, transpose=not transpose).mH
    count, factors = scales.shape[-1], (scales.conj() if transpose else scales).unsqueeze(-1)

    def reflect(step: Any, x: Tensor) -> tuple[Tensor]:
        k = step if transpose else count - 1 - step
        v = _reflector(column(packed, k), k)
        return (x - v * row(factors, k) * (v.mH @ x),)

    return iterate(count, reflect, other)[0]


@register_decomposition(aten.linalg_householder_product, aten.orgqr)
def householder_product(packed: Tensor, scales: Tensor) -> Tensor:
    return ormqr(packed, scales, identity(packed, *packed.shape[-2:]))


@register_decomposition(aten.linalg_qr)
def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    packed, scales = geqrf(a)
    width = a.shape[-2] if mode == "complete" else shorter_side(a)
    q = a.new_empty(0) if mode == "r" else ormqr(packed, scales, identity(a, a.shape[-2], width))
    return q, packed.narrow(-2, 0, width).triu()
