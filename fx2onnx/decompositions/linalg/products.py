"""Powers, exponentials, norms and other products of matrices, at any size."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.function_mode import overrides
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.decompositions.linalg.matrices import identity, square
from fx2onnx.decompositions.tensor.iteration import iterate, iterate_while
from fx2onnx.decompositions.tensor.precision import in_double

aten = torch.ops.aten

_TAYLOR_TERMS = 18  # 1 / 19! is below float64's rounding
_MOST_SQUARINGS = 1024


@register_decomposition(aten.linalg_matrix_power, aten.matrix_power)
def matrix_power(a: Tensor, n: int) -> Tensor:
    if n < 0:
        return matrix_power(torch.linalg.inv(a), -n)
    if n < 2:
        return (square(a) if n else identity(a, *a.shape[-2:])).clone()
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@register_decomposition(aten.linalg_matrix_exp, aten.matrix_exp)
@in_double
def matrix_exp(a: Tensor) -> Tensor:
    """Halves each matrix until its norm is at most 1, sums Taylor's series, and squares as often."""
    norm = square(a).abs().sum((-2, -1), keepdim=True)
    halvings = norm.log2().ceil().clamp(0, _MOST_SQUARINGS)
    small, one = a / halvings.exp2(), identity(a, *a.shape[-2:])
    (series,) = iterate(_TAYLOR_TERMS, lambda k, total: [one + small @ total / (_TAYLOR_TERMS - k)], one)

    def squaring(k: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return (halvings > k + 1).any(), torch.where(halvings > k, x @ x, x)

    return iterate_while(_MOST_SQUARINGS, squaring, series)[0]


@register_decomposition(aten.linalg_multi_dot, aten.chain_matmul)
def multi_dot(matrices: Sequence[Tensor]) -> Any:
    if len(matrices) == 1:
        return matrices[0].clone()
    if all(isinstance(size, int) for matrix in matrices for size in matrix.shape):
        return NotImplemented  # torch finds the cheapest order
    return functools.reduce(torch.matmul, matrices)


@register_decomposition(aten.linalg_cross)
def cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    def rolled(x: Tensor, by: int) -> Tensor:
        torch._check(x.shape[dim] == 3, lambda: f"a cross product needs size 3 in dimension {dim}")
        return x.index_select(dim, (torch.arange(3) + by) % 3)

    return rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1)


@register_decomposition(aten.cross.default)
def cross_along_first_of_three(a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """By default along the first axis of size 3, which a dynamic axis is in some runs."""
    axes = [axis for axis, size in enumerate(a.shape) if not isinstance(size, int) or size == 3]
    if dim is not None or len(axes) == 1 or (axes and isinstance(a.shape[axes[0]], int)):
        return torch.linalg.cross(a, b, dim=axes[0] if dim is None else dim)
    torch._check(bool(axes), lambda: "no dimension of size 3 in input")
    sizes, (a, b) = a.shape, torch.broadcast_tensors(a, b)

    def along(axis: int) -> Tensor:
        count = a.shape[axis]
        first, second = ((torch.arange(count) + by).remainder(torch.sym_max(count, 1)) for by in (1, 2))
        forward = a.index_select(axis, first) * b.index_select(axis, second)
        return forward - a.index_select(axis, second) * b.index_select(axis, first)

    last = next((axis for axis in axes if isinstance(sizes[axis], int)), axes[-1])
    result = along(last)
    for axis in reversed(axes[: axes.index(last)]):
        result = torch.where(aten.scalar_tensor(sizes[axis] == 3, dtype=torch.bool), along(axis), result)
    return result


@overrides(torch.cross, Tensor.cross)
def _cross(tracer: Tracer, input: Tensor, other: Tensor, dim: int | None = None, *, out: Any = None) -> Any:
    """Under autograd, ATen would choose the axis before the decomposition is reached."""
    if dim is not None or out is not None:
        return NotImplemented
    return cross_along_first_of_three(input, other)


@register_decomposition(aten.trace)
def trace(a: Tensor) -> Tensor:
    return a.diagonal().sum()


@register_decomposition(aten.kron)
def kron(a: Tensor, b: Tensor) -> Tensor:
    rank = max(a.ndim, b.ndim)
    outer, inner = ([*[1] * (rank - x.ndim), *x.shape] for x in (a, b))
    blocks = a.reshape([n for size in outer for n in (size, 1)]) * b.reshape(
        [n for size in inner for n in (1, size)]
    )
    return blocks.reshape([m * n for m, n in zip(outer, inner)])


@register_decomposition(aten.linalg_vander)
def increasing_powers(x: Tensor, N: Any = None) -> Tensor:
    x = x if x.ndim else x.unsqueeze(0)
    count = x.shape[-1] if N is None else N
    return torch.where(torch.arange(count) == 0, 1, x.unsqueeze(-1)).cumprod(-1)


@register_decomposition(aten.vander)
def vander(x: Tensor, count: Any = None, increasing: bool = False) -> Tensor:
    powers = increasing_powers(x, count)
    return powers if increasing else powers.flip(-1)


@register_decomposition(aten.linalg_matrix_norm)
def matrix_norm(
    a: Tensor, order: Any = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False, dtype: Any = None
) -> Tensor:
    a = a.to(dtype or a.dtype)
    if order == "fro":
        return torch.linalg.vector_norm(a, 2, dim, keepdim)
    matrices = a.movedim(tuple(dim), (-2, -1))
    if order in ("nuc", 2, -2):
        sizes = torch.linalg.svdvals(matrices)
    elif order in (1, -1, torch.inf, -torch.inf):
        sizes = matrices.abs().sum(-2 if abs(order) == 1 else -1)
    else:
        raise RuntimeError(f"a matrix has no norm of order {order!r}")
    if order == "nuc":
        norms = sizes.sum(-1)
    else:
        norms = torch.nn.functional.pad(sizes, [0, 1]).amax(-1) if order > 0 else sizes.amin(-1)
    first, second = sorted(axis % a.ndim for axis in dim)
    return norms.unsqueeze(first).unsqueeze(second) if keepdim else norms


@register_decomposition(aten.linalg_norm)
def norm(a: Tensor, order: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if order is not None and (a.ndim if dim is None else len(dim)) == 2:
        return matrix_norm(a, order, dim or (0, 1), keepdim, dtype)
    return torch.linalg.vector_norm(a, 2 if order is None else order, dim, keepdim, dtype=dtype)


register_decomposition(aten.nuclear_norm.default)(
    lambda a, keepdim=False: matrix_norm(a, "nuc", keepdim=keepdim)
)
register_decomposition(aten.nuclear_norm.dim)(lambda a, *options: matrix_norm(a, "nuc", *options))
