"""Order statistics, distinct elements and membership, all by way of sorting."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx2onnx.capture.shapes.meta_registry import data_dependent_size, register_meta
from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten
Pair = tuple[Tensor, Tensor]

_MOST_COMPARED_ONE_BY_ONE = 32


def _sorted_rows(x: Tensor, dim: int) -> Pair:
    """The values and indices with `dim` last, and sorted. NaN comes after every number."""
    return torch.sort(x.movedim(dim, -1) if x.ndim else x[None], stable=True)


def _picked(x: Tensor, dim: int, keepdim: bool, rows: Pair, position: Tensor) -> Pair:
    """One value and index from each of the sorted rows, shaped as a reduction of x."""
    values, indices = (row.gather(-1, position) for row in rows)
    if keepdim and x.ndim:
        return values.movedim(-1, dim), indices.movedim(-1, dim)
    return values.squeeze(-1), indices.squeeze(-1)


def _count_of_numbers(rows: Tensor) -> Tensor:
    if rows.is_floating_point():
        return (~rows.isnan()).sum(-1, keepdim=True)
    return rows.new_full((*rows.shape[:-1], 1), rows.shape[-1], dtype=torch.int64)


def _middle(rows: Tensor, skips_nan: bool) -> Tensor:
    """The lower middle of sorted rows, or else the first NaN."""
    count = _count_of_numbers(rows)
    middle = torch.div(count - 1, 2, rounding_mode="trunc")
    return middle if skips_nan else torch.where(count < rows.shape[-1], count, middle)


@register_decomposition(aten.kthvalue.default)
def kthvalue(x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Pair:
    if x.ndim == 0:
        return torch.topk(x, k)
    values, indices = (part.narrow(dim, k - 1, 1) for part in torch.topk(x, k, dim, largest=False))
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@register_decomposition(aten.median.dim)
def median_along(x: Tensor, dim: int, keepdim: bool = False, skips_nan: bool = False) -> Pair:
    rows = _sorted_rows(x, dim)
    return _picked(x, dim, keepdim, rows, _middle(rows[0], skips_nan))


@register_decomposition(aten.nanmedian.dim)
def nanmedian_along(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    return median_along(x, dim, keepdim, skips_nan=True)


@register_decomposition(aten.median.default)
def median(x: Tensor, skips_nan: bool = False) -> Tensor:
    row = x.flatten().sort().values
    position = _middle(row, skips_nan)
    if x.is_floating_point():  # the median of nothing is NaN
        row = torch.cat([row, row.new_full((1,), torch.nan)])
    return row.gather(0, position).squeeze(0)


@register_decomposition(aten.nanmedian.default)
def nanmedian(x: Tensor) -> Tensor:
    return median(x, skips_nan=True)


@register_decomposition(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    """The smallest of the most frequent values, where it occurs last."""
    values, indices = _sorted_rows(x, dim)
    positions = torch.arange(values.shape[-1])
    run_starts = torch.where(values != _previous(values, -1), positions, 0).cummax(-1).values
    return _picked(x, dim, keepdim, (values, indices), (positions - run_starts).argmax(-1, keepdim=True))


@register_decomposition(aten.quantile.default, aten.quantile.scalar)
def quantile(
    x: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    skips_nan: bool = False,
) -> Tensor:
    if isinstance(q, float) and not 0 <= q <= 1:
        raise RuntimeError(f"quantile() q must be in the range [0, 1] but got {q}")
    q = q if isinstance(q, Tensor) else x.new_full((), q)
    rows, _ = _sorted_rows(x.flatten(), 0) if dim is None else _sorted_rows(x, dim)
    count = _count_of_numbers(rows)
    ranks = q * (count - 1).clamp(min=0).to(x.dtype)
    if not skips_nan:
        ranks = torch.where(count < rows.shape[-1], count.to(x.dtype), ranks)

    def at(whole_ranks: Tensor) -> Tensor:
        return rows.gather(-1, whole_ranks.long())

    if interpolation in _ROUNDINGS:
        found = at(_ROUNDINGS[interpolation](ranks))
    else:
        weight = {"linear": ranks - ranks.floor(), "midpoint": 0.5}[interpolation]
        found = torch.lerp(at(ranks.floor()), at(ranks.ceil()), weight)
    found = found.movedim(-1, 0)
    if keepdim and x.ndim:
        found = found.view(-1, *[1] * x.ndim) if dim is None else found.unsqueeze(dim % x.ndim + 1)
    return found if q.ndim else found.squeeze(0)


_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


@register_decomposition(aten.nanquantile.default, aten.nanquantile.scalar)
def nanquantile(*args: Any, **options: Any) -> Tensor:
    return quantile(*args, **options, skips_nan=True)


def _previous(x: Tensor, dim: int) -> Tensor:
    """Each element's predecessor. The first stands for its own."""
    return x.index_select(dim, (torch.arange(x.shape[dim]) - 1).clamp(min=0))


def _runs(x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal slices, the run that each slice is in, and the runs' lengths."""
    length, others = x.shape[dim], [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    is_first = (x != _previous(x, dim)).any(others) | (torch.arange(length) == 0)
    starts = is_first.nonzero().squeeze(1)
    ends = torch.cat([starts, starts.new_full((1,), length)]).narrow(0, 1, starts.shape[0])
    return x.index_select(dim, starts), is_first.cumsum(0) - 1, ends - starts


def _if_asked(result: Tensor, is_asked: bool) -> Tensor:
    return result if is_asked else result.new_empty(0)


@register_decomposition(aten.unique_consecutive.default)
def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if dim is not None:
        return _runs(x, dim)
    values, inverse, counts = _runs(x.flatten(), 0)
    return values, _if_asked(inverse.view(x.shape), return_inverse), _if_asked(counts, return_counts)


@register_decomposition(aten.unique_dim_consecutive.default)
def unique_dim_consecutive(x: Tensor, dim: int, *wanted: bool) -> tuple[Tensor, Tensor, Tensor]:
    return _runs(x, dim)


@register_decomposition(aten._unique2.default)
def unique(
    x: Tensor, is_sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Not ONNX's Unique, in which the runtime takes NaN to equal everything. The CPU always sorts."""
    row, order = x.flatten().sort()
    values, runs, counts = _runs(row, 0)
    inverse = runs.scatter(0, order, runs).view(x.shape)
    return values, _if_asked(inverse, return_inverse), _if_asked(counts, return_counts)


@register_decomposition(aten._unique.default)
def unique_without_counts(x: Tensor, *options: bool) -> tuple[Tensor, ...]:
    return unique(x, *options)[:2]


@register_meta(aten.unique_dim.default)
def _unique_dim(x: Tensor, dim: int, *wanted: bool) -> tuple[Tensor, ...]:
    shape: list[Any] = list(x.shape)
    length = shape[dim]
    shape[dim] = data_dependent_size(x)
    return x.new_empty(shape), *(x.new_empty(n, dtype=torch.int64) for n in (length, shape[dim]))


@register_decomposition(aten.isin)
def isin(elements: Any, members: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    dtype = torch.result_type(elements, members)
    elements, members = (
        x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype) for x in (elements, members)
    )
    members = members.flatten()
    if statically_known_true(members.shape[0] <= _MOST_COMPARED_ONE_BY_ONE):
        found = (elements[..., None] == members).any(-1)
    else:
        members = members.sort().values
        knots = members.nan_to_num(torch.inf, torch.inf, -torch.inf) if dtype.is_floating_point else members
        position = torch.searchsorted(knots, elements)
        padded = torch.cat([members, members.new_zeros(1)])
        found = (position < members.shape[0]) & (padded[position] == elements)
    return ~found if invert else found
