"""LDL factors of symmetric matrices, with Bunch and Kaufman's pivoting, in LAPACK's packed form.

D has blocks of one or two rows. Both pivots of a block of two are negative.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.linalg.matrices import (
    batched_like,
    column,
    diagonal,
    exchanged,
    first_failure,
    nonzero_or_one,
    pivot_sizes,
    positions,
    row,
    rows_at,
    square,
    unpermuted,
)
from fx2onnx.decompositions.tensor.iteration import iterate

aten = torch.ops.aten

_GROWTH_BOUND = (1 + math.sqrt(17)) / 8


def _mirrored(a: Tensor, hermitian: bool) -> Tensor:
    return a.mH if hermitian else a.mT


def _whole(lower: Tensor, hermitian: bool) -> Tensor:
    rows, columns = positions(lower)
    return torch.where(rows >= columns, lower, _mirrored(lower, hermitian))


def _choose_pivot(rest: Tensor, k: Any) -> tuple[Tensor, Tensor]:
    """The row to bring up, and whether it makes a block of two with row k."""
    sizes, (rows, columns) = pivot_sizes(rest), positions(rest)
    own = row(column(sizes, k), k)
    largest, best = torch.where(rows > k, column(sizes, k), 0).max(-2, keepdim=True)
    rival = sizes.gather(-2, best.expand(row(sizes, k).shape))
    largest_of_rival = torch.where((columns >= k) & (columns != best), rival, 0).amax(-1, keepdim=True)
    stays = (own >= _GROWTH_BOUND * largest) | (own * largest_of_rival >= _GROWTH_BOUND * largest * largest)
    return torch.where(stays, k, best), ~stays & (rival.gather(-1, best) < _GROWTH_BOUND * largest_of_rival)


@register_decomposition(aten.linalg_ldl_factor_ex)
def ldl_factor_ex(a: Tensor, hermitian: bool = False, check_errors: bool = False) -> tuple[Tensor, ...]:
    n, (rows, columns) = square(a).shape[-1], positions(a)

    def eliminate(k: Any, rest: Tensor, packed: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        is_due = row(pivots, k) == 0  # not so in the second row of a block
        chosen, is_pair = _choose_pivot(rest, k)
        last = is_pair.long() + k
        exchange = exchanged(rows, last, chosen)
        moved = rows_at(rows_at(rest, exchange).mT, exchange).mT

        # A block of one is taken as one of two, with a 1 added on the diagonal.
        following = torch.sym_min(k + 1, n - 1)
        x, y = column(moved, k), torch.where(is_pair, column(moved, following), 0)
        d00, d01, d10, d11 = row(x, k), row(y, k), is_pair * row(x, following), row(y, following) + ~is_pair
        determinant = nonzero_or_one(d00 * d11 - d01 * d10)
        u, v = (x * d11 - y * d10) / determinant, (y * d00 - x * d01) / determinant
        stored = torch.where(rows > last, torch.where(columns == k, u, v), moved)
        update = u * _mirrored(x, hermitian) + v * _mirrored(y, hermitian)

        in_block = is_due & (rows >= k) & (rows <= last)
        return (
            torch.where(is_due, moved - update, rest),
            torch.where(in_block.mT & (rows >= columns), stored, packed),
            torch.where(in_block, torch.where(is_pair, -1 - chosen, 1 + chosen), pivots),
        )

    _, packed, pivots = iterate(n, eliminate, _whole(a, hermitian), torch.zeros_like(a), unpermuted(a) * 0)
    pivots = pivots.squeeze(-1)
    return packed, pivots.int(), first_failure((diagonal(packed) == 0) & (pivots > 0))


register_decomposition(aten.linalg_ldl_factor)(lambda a, hermitian=False: ldl_factor_ex(a, hermitian)[:2])


@register_decomposition(aten.linalg_ldl_solve)
def ldl_solve(packed: Tensor, pivots: Tensor, b: Tensor, hermitian: bool = False) -> Tensor:
    """Each exchange is carried into the earlier columns, which leaves one order of rows and a product."""
    (rows, columns), pivots = positions(packed), pivots.long().unsqueeze(-1)
    is_second = (pivots < 0) & ((pivots < 0).cumsum(-2) % 2 == 0)
    targets = torch.where((pivots > 0) | is_second, pivots.abs() - 1, rows)
    starts = rows - is_second.long()

    def exchange(k: Any, lower: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
        moves = exchanged(rows, k, row(targets, k))
        return torch.where(columns < row(starts, k), rows_at(lower, moves), lower), rows_at(order, moves)

    lower, order = iterate(packed.shape[-1], exchange, packed, unpermuted(packed))
    blocks = _whole(torch.where(columns >= starts, packed, 0), hermitian)
    lower = torch.where(columns < starts, lower, (rows == columns).to(lower.dtype))
    b = batched_like(b, packed)
    x = torch.linalg.solve(lower @ blocks @ _mirrored(lower, hermitian), rows_at(b, order))
    return x.scatter(-2, order.expand(x.shape), x)
