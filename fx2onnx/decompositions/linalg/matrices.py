"""The building blocks of the linear algebra algorithms.

Each works on whole batches of matrices. A step picks rows and columns with masks, so sizes never change.
"""

from typing import Any

import sympy
import torch
from torch import Tensor

from fx2onnx.capture.control_flow.structured import condition_of
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.primitives import Primitive


def square(a: Tensor) -> Tensor:
    """The matrices, after checking that they are square."""
    torch._check(a.ndim >= 2 and a.shape[-1] == a.shape[-2], lambda: "expected batches of square matrices")
    return a


def positions(a: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of the rows, as a column, and of the columns."""
    return torch.arange(a.shape[-2])[:, None], torch.arange(a.shape[-1])


def row(a: Tensor, k: Any) -> Tensor:
    """Row k of each matrix, as a matrix of one row."""
    return a.select(-2, k).unsqueeze(-2)


def column(a: Tensor, k: Any) -> Tensor:
    """Column k of each matrix, as a matrix of one column."""
    return a.select(-1, k).unsqueeze(-1)


def diagonal(a: Tensor) -> Tensor:
    """The main diagonal of each matrix."""
    return a.diagonal(dim1=-2, dim2=-1)


def shorter_side(a: Tensor) -> Any:
    """The lesser of the numbers of rows and columns."""
    return torch.sym_min(a.shape[-2], a.shape[-1])


def identity(like: Tensor, rows: Any, columns: Any) -> Tensor:
    """An identity matrix for each matrix in the batch of `like`."""
    ones = (torch.arange(rows)[:, None] == torch.arange(columns)).to(like.dtype)
    return ones.expand(*like.shape[:-2], rows, columns)


def batched_like(b: Tensor, a: Tensor) -> Tensor:
    """The matrices b, broadcast against the batch of a."""
    return b.expand((b.new_empty(*a.shape[:-2], 1, 1) + b).shape)


def rows_at(a: Tensor, order: Tensor) -> Tensor:
    """The rows of each matrix in this order, which is a column of row numbers."""
    return a.gather(-2, order.expand(a.shape))


def unpermuted(a: Tensor) -> Tensor:
    """The order of rows that moves none, for each matrix."""
    return positions(a)[0].expand(*a.shape[:-1], 1)


def exchanged(rows: Tensor, first: Any, second: Any) -> Tensor:
    """The row numbers with two of them swapped."""
    return torch.where(rows == first, second, torch.where(rows == second, first, rows))


def pivot_sizes(x: Tensor) -> Tensor:
    """What LAPACK compares when it looks for a pivot."""
    return x.real.abs() + x.imag.abs() if x.is_complex() else x.abs()


def hermitian(lower: Tensor) -> Tensor:
    """The matrix of which only the lower triangle is given."""
    rows, columns = positions(lower)
    whole = torch.where(rows > columns, lower, lower.mH)
    return torch.where(rows == columns, whole.real, whole) if whole.is_complex() else whole


def squared_length(x: Tensor) -> Tensor:
    """The squared absolute value of each element, as a real tensor."""
    return (x * x.conj()).real


def nonzero_or_one(x: Tensor) -> Tensor:
    """The tensor with 1 in place of each 0, so that it is safe to divide by."""
    return torch.where(x == 0, 1, x)


def first_failure(failed: Tensor) -> Tensor:
    """LAPACK's `info`: where the last axis is first true, counted from 1, or 0."""
    is_first = failed & (failed.cumsum(-1) == 1)
    return (is_first * (torch.arange(failed.shape[-1]) + 1)).sum(-1).int()


def as_in_example(condition: Any) -> bool:
    """Decides a condition on sizes that a result's rank depends on. The graph then checks it."""
    if isinstance(condition, bool):
        return condition
    shape_env, expr = active_tracer().shape_env, condition.node.expr
    if (known := shape_env.known(expr)) is not None:
        return known
    holds = bool(shape_env.guess(expr))
    shape_env.guard_handler.assume_with_check(expr if holds else sympy.Not(expr))
    return holds


def require(holds: Tensor, message: str) -> None:
    """Makes the run fail with the message unless the one-element tensor is true."""
    tracer = active_tracer()
    tracer.primitive(Primitive.CHECK, (condition_of(tracer, holds), message), None)
