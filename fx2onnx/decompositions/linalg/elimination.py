"""LU and Cholesky factors, and what they give: solutions, inverses and determinants.

Where eager raises for a singular or indefinite matrix, the graph gives infinities or NaN.
"""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.linalg.matrices import (
    as_in_example,
    batched_like,
    column,
    diagonal,
    exchanged,
    first_failure,
    identity,
    nonzero_or_one,
    pivot_sizes,
    positions,
    row,
    rows_at,
    shorter_side,
    square,
    unpermuted,
)
from fx2onnx.decompositions.tensor.iteration import iterate

aten = torch.ops.aten


def _factor(a: Tensor, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """L and U in one matrix, LAPACK's pivots, and the order of rows that those amount to."""
    rows, columns = positions(a)
    steps = torch.arange(shorter_side(a))

    def eliminate(k: Any, lu: Tensor, pivots: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if pivot:
            best = torch.where(rows >= k, pivot_sizes(column(lu, k)), -1).argmax(-2, keepdim=True)
            exchange = exchanged(rows, k, best)
            lu, order = rows_at(lu, exchange), rows_at(order, exchange)
            pivots = torch.where(steps == k, best.squeeze(-1), pivots)
        top = row(lu, k)
        factors = column(lu, k) / nonzero_or_one(column(top, k))
        below = torch.where(columns == k, factors, lu - factors * top)
        return torch.where((rows > k) & (columns >= k), below, lu), pivots, order

    unmoved = steps.expand(*a.shape[:-2], steps.shape[0])
    lu, pivots, order = iterate(steps.shape[0], eliminate, a, unmoved, unpermuted(a))
    return lu, (pivots + 1).int(), order


def _order_of(lu: Tensor, pivots: Tensor) -> Tensor:
    rows, targets = positions(lu)[0], pivots.long().unsqueeze(-1) - 1

    def exchange(k: Any, order: Tensor) -> tuple[Tensor]:
        return (rows_at(order, exchanged(rows, k, row(targets, k))),)

    return iterate(pivots.shape[-1], exchange, unpermuted(lu))[0]


def _info(lu: Tensor) -> Tensor:
    return first_failure(diagonal(lu) == 0)


@register_decomposition(aten.linalg_lu_factor_ex)
def lu_factor_ex(a: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    lu, pivots, _ = _factor(a, pivot)
    return lu, pivots, _info(lu)


register_decomposition(aten.linalg_lu_factor)(lambda a, pivot=True: _factor(a, pivot)[:2])
register_decomposition(aten._lu_with_info)(lambda a, pivot=True, check_errors=True: lu_factor_ex(a, pivot))


def _triangles(lu: Tensor) -> tuple[Tensor, Tensor]:
    k = shorter_side(lu)
    return lu.narrow(-1, 0, k).tril(-1) + identity(lu, lu.shape[-2], k), lu.narrow(-2, 0, k).triu()


def _permutation(order: Tensor, dtype: torch.dtype) -> Tensor:
    return (positions(order)[0] == order.mT).to(dtype)


@register_decomposition(aten.linalg_lu)
def lu(a: Tensor, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    packed, _, order = _factor(a, pivot)
    return _permutation(order, a.dtype) if pivot else a.new_empty(0), *_triangles(packed)


@register_decomposition(aten.lu_unpack)
def lu_unpack(
    lu: Tensor, pivots: Tensor, data: bool = True, unpack_pivots: bool = True
) -> tuple[Tensor, ...]:
    permutation = _permutation(_order_of(lu, pivots), lu.dtype) if unpack_pivots else lu.new_empty(0)
    return permutation, *(_triangles(lu) if data else (lu.new_empty(0), lu.new_empty(0)))


@register_decomposition(aten.linalg_solve_triangular)
def solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, not upper, unitriangular=unitriangular).mT
    n, rows = square(a).shape[-1], positions(b)[0]
    torch._check(b.shape[-2] == n, lambda: "the matrix and the right-hand side differ in their rows")

    def substitute(step: Any, x: Tensor) -> tuple[Tensor]:
        k = n - 1 - step if upper else step
        weights = column(a, k)
        known = row(x, k) if unitriangular else row(x, k) / row(weights, k)
        waiting = rows < k if upper else rows > k
        return (torch.where(waiting, x - weights * known, torch.where(rows == k, known, x)),)

    return iterate(n, substitute, batched_like(b, a))[0]


@register_decomposition(aten.triangular_solve)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = solve_triangular(a.mT if transpose else a, b, upper != transpose, unitriangular=unitriangular)
    return x, batched_like(a, b).clone()


def _solve(lu: Tensor, order: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _solve(lu, order, b.mH, adjoint=not adjoint).mH
    b = batched_like(b, lu)
    if not adjoint:
        return solve_triangular(lu, solve_triangular(lu, rows_at(b, order), False, unitriangular=True), True)
    x = solve_triangular(lu.mH, solve_triangular(lu.mH, b, False), True, unitriangular=True)
    return x.scatter(-2, order.expand(x.shape), x)


@register_decomposition(aten.linalg_lu_solve)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    return _solve(lu, _order_of(lu, pivots), b, left, adjoint)


register_decomposition(aten.lu_solve)(lambda b, lu, pivots: lu_solve(lu, pivots, b))


def holds_vectors(a: Tensor, b: Tensor) -> bool:
    """Whether b is one vector for each matrix. Eager goes by the sizes, so the example's decide."""
    if b.ndim == 1 or b.ndim != a.ndim - 1:
        return b.ndim == 1
    return as_in_example(functools.reduce(operator.and_, (m == n for m, n in zip(a.shape, b.shape))))


@register_decomposition(aten._linalg_solve_ex)
def solve_and_factor(
    a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    lu, pivots, order = _factor(square(a))
    x = (
        _solve(lu, order, b.unsqueeze(-1), left).squeeze(-1)
        if holds_vectors(a, b)
        else _solve(lu, order, b, left)
    )
    return x, lu, pivots, _info(lu)


register_decomposition(aten.linalg_solve_ex)(lambda a, b, **options: solve_and_factor(a, b, **options)[::3])
register_decomposition(aten.linalg_solve)(lambda a, b, **options: solve_and_factor(a, b, **options)[0])


@register_decomposition(aten.linalg_inv_ex)
def inv_ex(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu, _, order = _factor(square(a))
    return _solve(lu, order, identity(a, *a.shape[-2:])), _info(lu)


register_decomposition(aten.linalg_inv, aten.inverse)(lambda a: inv_ex(a)[0])


@register_decomposition(aten.linalg_tensorinv)
def tensorinv(a: Tensor, ind: int = 2) -> Tensor:
    n = math.prod(a.shape[ind:])
    return inv_ex(a.reshape(n, n))[0].reshape(*a.shape[ind:], *a.shape[:ind])


@register_decomposition(aten.linalg_tensorsolve)
def tensorsolve(a: Tensor, b: Tensor, dims: list[int] | None = None) -> Tensor:
    if dims:
        a = a.movedim(dims, list(range(-len(dims), 0)))
    n = b.numel()
    return torch.linalg.solve(a.reshape(n, n), b.reshape(n)).reshape(a.shape[b.ndim :])


def _signed_product(factors: Tensor, pivots: Tensor) -> Tensor:
    return torch.where(pivots == torch.arange(pivots.shape[-1]) + 1, factors, -factors).prod(-1)


@register_decomposition(aten._linalg_det)
def det_and_factor(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    lu, pivots, _ = _factor(square(a))
    return _signed_product(diagonal(lu), pivots), lu, pivots


@register_decomposition(aten.linalg_det)
def det(a: Tensor) -> Any:
    """Leaves to the lowering only what ONNX Runtime's Det takes: float32 matrices that are not empty."""
    n = square(a).shape[-1]
    return NotImplemented if a.dtype == torch.float32 and isinstance(n, int) and n else det_and_factor(a)[0]


register_meta(aten.linalg_det)(lambda a: a.new_empty(a.shape[:-2]))
register_decomposition(aten.det)(torch.linalg.det)


@register_decomposition(aten._linalg_slogdet)
def slogdet_and_factor(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    lu, pivots, _ = _factor(square(a))
    return _signed_product(diagonal(lu).sgn(), pivots), diagonal(lu).abs().log().sum(-1), lu, pivots


register_decomposition(aten.linalg_slogdet, aten.slogdet)(lambda a: slogdet_and_factor(a)[:2])


@register_decomposition(aten.logdet)
def logdet(a: Tensor) -> Tensor:
    sign, logarithm, *_ = slogdet_and_factor(a)
    return sign.log() + logarithm


@register_decomposition(aten.linalg_cholesky_ex)
def cholesky_ex(a: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    rows, columns = positions(square(a))

    def eliminate(k: Any, rest: Tensor) -> tuple[Tensor]:
        heads = column(rest, k)
        factors = heads / row(heads, k).real.sqrt()
        return (
            torch.where(columns > k, rest - factors * factors.mH, torch.where(columns == k, factors, rest)),
        )

    lower = torch.where(rows >= columns, iterate(a.shape[-1], eliminate, a.mH if upper else a)[0], 0)
    return lower.mH if upper else lower, first_failure(~(diagonal(lower).real > 0))


register_decomposition(aten.linalg_cholesky)(lambda a, upper=False: cholesky_ex(a, upper)[0])


@register_decomposition(aten.cholesky_solve, aten._cholesky_solve_helper)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    return solve_triangular(lower.mH, solve_triangular(lower, b, upper=False), upper=True)


@register_decomposition(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    root = solve_triangular(factor.mH if upper else factor, identity(factor, *factor.shape[-2:]), upper=False)
    return root.mH @ root
