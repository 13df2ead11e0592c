"""Writing by masks and positions, in terms of `where`, `index_put` and the scatter operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.tensor.indexing import check_mask, clamped, is_mask, without_masks

aten = torch.ops.aten


@register_decomposition(aten.index_put)
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    if not any(map(is_mask, indices)):
        return NotImplemented
    (axis, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    trailing = x.ndim - axis - mask.ndim
    leading = values.shape[: max(values.ndim - trailing, 0)]
    if others or not all(isinstance(size, int) and size == 1 for size in leading):
        return aten.index_put(x, without_masks(x, indices), values, accumulate)
    # Every selected place gets the same values, so nothing needs counting.
    check_mask(x, mask, axis)
    values = values.reshape(values.shape[len(leading) :]).to(x.dtype)
    chosen = mask.bool().reshape([*mask.shape, *[1] * trailing])
    return torch.where(chosen, x + values if accumulate else values, x)


@register_decomposition(aten._index_put_impl, aten._unsafe_index_put)
def unchecked_index_put(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor:
    return aten.index_put(x, indices, values, accumulate)


@register_decomposition(aten._unsafe_masked_index_put_accumulate)
def masked_accumulate(x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], values: Tensor) -> Tensor:
    if statically_known_true(x.numel() == 0):
        return x.clone()
    return aten.index_put(x, clamped(x, indices), values.masked_fill(~mask, 0), True)


@register_meta(aten.slice_scatter, aten.select_scatter, aten.index_put)
def _like_the_first(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.new_empty(x.shape)


@register_decomposition(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    # Each place takes the element whose number is how many are selected before it.
    # The filler in front is there so that an empty source can be read from too.
    taken = mask.reshape(-1).cumsum(0).view(x.shape)
    supply = aten.constant_pad_nd(source.reshape(-1), [1, 0])
    return torch.where(mask, aten.index(supply, [taken]), x)


@register_decomposition(aten.put)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return aten.index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).view(x.shape)


@register_decomposition(aten.index_copy, aten.index_fill)
def put_slices(x: Tensor, dim: int, index: Tensor, source: Any, accumulate: bool = False) -> Tensor:
    source = source.to(x.dtype) if isinstance(source, Tensor) else x.new_full((), source)
    target = torch.atleast_1d(x)
    indices = [*[None] * range(target.ndim)[dim], index.reshape(-1)]
    return aten.index_put(target, indices, source, accumulate).view(x.shape)


@register_decomposition(aten.index_add)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    is_plain = isinstance(alpha, int) and alpha == 1
    return put_slices(x, dim, index, source if is_plain else source * x.new_full((), alpha), accumulate=True)


@register_decomposition(aten.index_reduce)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    source = torch.atleast_1d(source)
    trailing = source.ndim - 1 - range(source.ndim)[dim]
    spread = index.reshape(-1, *[1] * trailing).expand_as(source)
    return x.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


@register_decomposition(aten.scatter_reduce)
def scatter_mean(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce != "mean":
        return NotImplemented
    sums = x.scatter_reduce(dim, index, src, "sum", include_self=include_self)
    counts = torch.full_like(x, include_self).scatter_add(dim, index, x.new_ones(index.shape)).clamp(min=1)
    return sums / counts if x.is_floating_point() else sums // counts


@register_decomposition(aten.fill_diagonal_.default)
def fill_diagonal_(x: Tensor, value: Any, wrap: bool = False) -> Tensor:
    """With `wrap`, the diagonal of a tall matrix starts again after one row."""
    torch._check(x.ndim > 1, lambda: "dimensions must larger than 1")
    rows = torch.arange(x.shape[0])
    rows = rows % (x.shape[1] + 1) if wrap and x.ndim == 2 else rows
    on_diagonal = rows[:, None] == torch.arange(x.shape[1])
    for size in x.shape[2:]:
        torch._check((size == x.shape[0]) & (size == x.shape[1]), lambda: "all dimensions must be equal")
        on_diagonal = on_diagonal.unsqueeze(-1) & (rows[:, None] == rows)
    return x.masked_fill_(on_diagonal, value)


@register_decomposition(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))
    steps = torch.arange(src.shape[-1])
    positions = (steps + max(-offset, 0)) * matrices.shape[-1] + steps + max(offset, 0)
    flat = put_slices(matrices.flatten(-2), -1, positions, src)
    return flat.view(matrices.shape).movedim((-2, -1), (dim1, dim2))


@register_decomposition(aten.segment_reduce.default)
def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    """Each element goes to its segment's slot. Those outside every segment go to a spare at each end."""
    if lengths is not None:
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    if offsets is None or indices is not None:
        raise RuntimeError("segment_reduce needs lengths or offsets, and takes no indices")
    axis, trailing = axis % data.ndim, [1] * (data.ndim - offsets.ndim)
    # Looked up, so that the run fails on an offset beyond the data, where eager reads other memory.
    offsets = torch.arange(data.shape[axis] + 1)[offsets.long()]
    slots = (torch.arange(data.shape[axis])[:, None] >= offsets.unsqueeze(-2)).sum(-1)
    count = offsets.shape[-1] - 1
    start = _NEUTRAL[reduce] if initial is None else initial
    totals = data.new_full([*data.shape[:axis], count + 2, *data.shape[axis + 1 :]], start)
    how = {"max": "amax", "min": "amin", "mean": "sum"}.get(reduce, reduce)
    slots = slots.view(*slots.shape, *trailing).expand(data.shape)
    totals = totals.scatter_reduce(axis, slots, data, how).narrow(axis, 1, count)
    if reduce != "mean":
        return totals
    sizes = offsets.diff().view(*offsets.shape[:-1], count, *trailing)
    return totals / (sizes if initial is None else sizes.clamp(min=1))


_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "max": -torch.inf, "min": torch.inf}
