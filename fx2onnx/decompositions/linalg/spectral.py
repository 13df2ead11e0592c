"""Hermitian eigenvalues and singular values by Jacobi rotations, and what rests on them.

The sign of an eigenvector or of a pair of singular vectors is arbitrary, and may differ from LAPACK's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.core.errors import Refusal
from fx2onnx.decompositions.linalg.elimination import holds_vectors
from fx2onnx.decompositions.linalg.matrices import (
    as_in_example,
    batched_like,
    diagonal,
    hermitian,
    identity,
    nonzero_or_one,
    require,
    shorter_side,
    square,
    squared_length,
)
from fx2onnx.decompositions.linalg.orthogonal import geqrf, ormqr
from fx2onnx.decompositions.tensor.iteration import iterate, iterate_while
from fx2onnx.decompositions.tensor.precision import in_double, widened

aten = torch.ops.aten
Rotation = Callable[[Tensor], Tensor]

_MOST_SWEEPS = 60  # convergence is quadratic, and seldom takes 10
_TOLERANCE = 2e-15


def _rotation(norms: Tensor, couplings: Tensor, partners: Tensor) -> Rotation:
    """The rotation of each column towards its partner that makes their coupling vanish."""
    own = torch.arange(partners.shape[0])
    gap = norms.index_select(-1, partners) - norms
    couplings = torch.where(own == partners, 0, couplings)
    divisor = nonzero_or_one(gap.abs() + (gap * gap + 4 * squared_length(couplings)).sqrt())
    is_forward = (gap > 0) | ((gap == 0) & (own < partners))
    tangent = (couplings.conj() * 2 / torch.where(is_forward, divisor, -divisor)).unsqueeze(-2)
    cosine = (1 + squared_length(tangent)).rsqrt()
    return lambda x: (x - tangent * x.index_select(-1, partners)) * cosine


def _sweep(step: Callable[..., Sequence[Tensor]], is_coupled: Callable[[Tensor], Tensor], a: Tensor) -> Any:
    """Repeats `step(partners, a, vectors)` until no two columns are coupled.

    Pairing column i with column (r - i) mod n rotates all columns at once, and meets each pair in n rounds.
    """
    n = a.shape[-1]
    columns = torch.arange(n)

    def one_sweep(_: Any, *state: Tensor) -> tuple[Any, ...]:
        a, vectors = iterate(n, lambda r, *state: step((r + n - columns) % n, *state), *state)
        return (is_coupled(a) & (columns[:, None] != columns)).any(), a, vectors

    return iterate_while(_MOST_SWEEPS, one_sweep, a, identity(a, n, n))


def _normalised(a: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices scaled so that squares stay in range and tolerances can be absolute, and the scale."""
    scale = nonzero_or_one(a.abs().sum((-2, -1)).unsqueeze(-1))
    return a / scale.unsqueeze(-1), scale


def _columns_at(a: Tensor, order: Tensor) -> Tensor:
    return a.gather(-1, order.unsqueeze(-2).expand(a.shape))


@register_decomposition(aten.linalg_eigh)
@in_double
def eigh(a: Tensor, triangle: str = "L") -> tuple[Tensor, Tensor]:
    def step(partners: Tensor, a: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        rotated = _rotation(diagonal(a).real, diagonal(a.index_select(-1, partners)), partners)
        return hermitian(rotated(rotated(a).mH)), rotated(vectors)

    a, scale = _normalised(hermitian(square(a) if triangle.upper() == "L" else square(a).mH))
    a, vectors = _sweep(step, lambda a: a.abs() > _TOLERANCE / 10, a)
    values, order = diagonal(a).real.sort(-1)
    return values * scale, _columns_at(vectors, order)


@register_decomposition(aten._linalg_eigh)
def eigh_or_values(a: Tensor, triangle: str = "L", compute_v: bool = True) -> tuple[Tensor, Tensor]:
    values, vectors = eigh(a, triangle)
    return values, vectors if compute_v else a.new_empty(0)


register_decomposition(aten.linalg_eigvalsh)(lambda *args: eigh(*args)[0])


@register_decomposition(aten.linalg_eig, aten.linalg_eigvals, aten._linalg_eigvals)
def eig(a: Tensor) -> None:
    raise Refusal(
        "ONNX has no general eigendecomposition. "
        "Use torch.linalg.eigh if the matrix is symmetric, or move the call out of the model."
    )


def _columns_are_coupled(w: Tensor) -> Tensor:
    lengths = squared_length(w).sum(-2, keepdim=True).sqrt() + _TOLERANCE
    return (w.mH @ w).abs() > _TOLERANCE * (lengths.mT * lengths)


@register_decomposition(aten.linalg_svd)
@in_double
def svd(a: Tensor, full_matrices: bool = True, driver: str | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """One-sided Jacobi SVD. It is right for any shape, but cheaper with the shorter side last."""
    m, n = a.shape[-2:]
    if isinstance(m, int) and not statically_known_true(n <= m):
        u, values, vh = svd(a.mH, full_matrices)
        return vh.mH, values, u.mH

    def step(partners: Tensor, w: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        couplings = (w.conj() * w.index_select(-1, partners)).sum(-2)
        rotated = _rotation(squared_length(w).sum(-2), couplings, partners)
        return rotated(w), rotated(v)

    k, (w, scale) = shorter_side(a), _normalised(a)
    w, v = _sweep(step, _columns_are_coupled, w)
    values, order = squared_length(w).sum(-2).sqrt().sort(-1, descending=True)
    # Unlike dividing by the singular values, QR also finds the vectors for those that are zero.
    packed, scales = geqrf(_columns_at(w, order).narrow(-1, 0, k))
    width = m if full_matrices else k
    is_flipped = torch.nn.functional.pad(diagonal(packed).real, [0, width - k]).unsqueeze(-2) < 0
    u = ormqr(packed, scales, identity(a, m, width))
    vh = _columns_at(v, order).narrow(-1, 0, n if full_matrices else k).mH
    return torch.where(is_flipped, -u, u), values.narrow(-1, 0, k) * scale, vh


register_decomposition(aten.linalg_svdvals)(lambda a, driver=None: svd(a, False)[1])


@register_decomposition(aten._linalg_svd)
def svd_or_values(a: Tensor, full_matrices: bool = False, compute_uv: bool = True, driver: Any = None) -> Any:
    u, values, vh = svd(a, full_matrices)
    return (u, values, vh) if compute_uv else (a.new_empty(0), values, a.new_empty(0))


@register_decomposition(aten.svd)
def legacy_svd(a: Tensor, some: bool = True, compute_uv: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    u, values, vh = svd(a, not (some and compute_uv))
    return (u, values, vh.mH) if compute_uv else (torch.zeros_like(u), values, torch.zeros_like(vh))


def _significant(a: Tensor, values: Tensor, atol: Any, rtol: Any) -> Tensor:
    """Which singular values or eigenvalues count as other than zero."""

    def per_matrix(tolerance: Any) -> Tensor:
        is_tensor = isinstance(tolerance, Tensor)
        return (widened(tolerance) if is_tensor else torch.scalar_tensor(tolerance, dtype=torch.float64))[
            ..., None
        ]

    atol = per_matrix(0.0 if atol is None else atol)
    if rtol is None:
        rounding = per_matrix(torch.sym_max(*a.shape[-2:])) * torch.finfo(a.dtype).eps
        rtol = torch.where(atol > 0, 0, rounding)
    else:
        rtol = per_matrix(rtol)
    sizes = widened(values.abs())
    return sizes > torch.maximum(atol, rtol * torch.nn.functional.pad(sizes, [0, 1]).amax(-1, keepdim=True))


def _inverse_within(u: Tensor, values: Tensor, vh: Tensor, kept: Tensor) -> Tensor:
    return (vh.mH * torch.where(kept, 1 / values, 0).unsqueeze(-2)) @ u.mH


@register_decomposition(aten.linalg_pinv.atol_rtol_tensor, aten.linalg_pinv.atol_rtol_float)
def pinv(a: Tensor, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    if hermitian:
        values, u = eigh(a)
        vh = u.mH
    else:
        u, values, vh = svd(a, False)
    return _inverse_within(u, values, vh, _significant(a, values, atol, rtol))


@register_decomposition(aten.linalg_pinv.default, aten.linalg_pinv.rcond_tensor, aten.pinverse)
def pinv_by_rcond(a: Tensor, rcond: Any = 1e-15, hermitian: bool = False) -> Tensor:
    return pinv(a, 0.0, rcond, hermitian)


@register_decomposition(aten.linalg_matrix_rank.atol_rtol_tensor, aten.linalg_matrix_rank.atol_rtol_float)
def matrix_rank(a: Tensor, atol: Any = None, rtol: Any = None, hermitian: bool = False) -> Tensor:
    return _significant(a, eigh(a)[0] if hermitian else svd(a, False)[1], atol, rtol).sum(-1)


@register_decomposition(aten.linalg_matrix_rank.default, aten.linalg_matrix_rank.tol_tensor)
def matrix_rank_by_tol(a: Tensor, tol: Any, hermitian: bool = False) -> Tensor:
    return matrix_rank(a, tol, 0.0, hermitian)


@register_decomposition(aten.linalg_lstsq)
def lstsq(a: Tensor, b: Tensor, rcond: float | None = None, driver: str | None = None) -> tuple[Tensor, ...]:
    """Which of the results are empty depends on the driver, and on whether the system is overdetermined."""
    driver, is_vector = (driver or "gelsy").lower(), holds_vectors(a, b)
    b = b.unsqueeze(-1) if is_vector else b
    a = batched_like(a, b)
    u, values, vh = svd(a, False)
    kept = _significant(
        a, values, 0.0, 0.0 if driver == "gels" else None if rcond is None or rcond < 0 else rcond
    )
    x = _inverse_within(u, values, vh, kept) @ b
    residuals = values.new_empty(0)
    if driver != "gelsy" and as_in_example(a.shape[-2] > a.shape[-1]):
        residuals = squared_length(a @ x - b).sum(-2)
        if driver != "gels":
            require(kept.all(), "lstsq has residuals only for matrices of full rank: use the driver gelsy")
    rank = values.new_empty(0, dtype=torch.int64) if driver == "gels" else kept.sum(-1)
    singular_values = values if driver in ("gelsd", "gelss") else values.new_empty(0)
    return x.squeeze(-1) if is_vector else x, residuals, rank, singular_values


@register_decomposition(aten.linalg_cond)
def cond(a: Tensor, p: Any = None) -> Tensor:
    if p in (None, 2, -2):
        values = svd(a, False)[1]
        if statically_known_true(shorter_side(a) == 0):
            return values.sum(-1)
        largest, smallest = values.select(-1, 0), values.select(-1, -1)
        return smallest / largest if p == -2 else largest / smallest
    product = torch.linalg.matrix_norm(a, p) * torch.linalg.matrix_norm(torch.linalg.inv(a), p)
    return torch.where(product.isnan(), torch.inf, product)


def polar(a: Tensor) -> tuple[Tensor, Tensor]:
    """The polar decomposition: a unitary factor and a positive semidefinite one."""
    u, values, vh = svd(a, False)
    return u @ vh, (vh.mH * values.unsqueeze(-2)) @ vh


def hermitian_root(a: Tensor) -> Tensor:
    """The square root of a positive semidefinite matrix."""
    values, vectors = eigh(a)
    return (vectors * values.clamp(min=0).sqrt().unsqueeze(-2)) @ vectors.mH


for _name, _decomposition in (("linalg_polar", polar), ("linalg_matrix_sqrth", hermitian_root)):
    if hasattr(aten, _name):  # new in torch 2.14
        register_decomposition(getattr(aten, _name))(_decomposition)
