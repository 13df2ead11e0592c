"""Reading by masks and positions, in terms of `nonzero`, integer indexing and `gather`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from fx2onnx.capture.function_mode import overrides
from fx2onnx.capture.shapes.meta_registry import data_dependent_size, register_meta
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import Tracer

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


def is_mask(index: Tensor | None) -> bool:
    """Whether an index selects by truth values."""
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def check_mask(x: Tensor, mask: Tensor, axis: int) -> None:
    """Raises IndexError unless the mask has x's sizes from this axis on."""
    message = f"a mask of shape {list(mask.shape)} does not fit {list(x.shape)} at dimension {axis}"
    torch._check_index(axis + mask.ndim <= x.ndim, lambda: message)
    for own, masked in zip(x.shape[axis:], mask.shape):
        torch._check_index(own == masked, lambda: message)


def without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The indices with each mask as the positions where it is true. One mask gives one symbolic count."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            plain.append(index)
        else:
            check_mask(x, index, len(plain))
            plain += index.nonzero().unbind(1)
    return plain


@register_decomposition(aten.index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index(x, without_masks(x, indices)) if any(map(is_mask, indices)) else NotImplemented


register_decomposition(aten._unsafe_index.Tensor)(lambda x, indices: aten.index(x, indices))


def clamped(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The indices, clamped to the sizes of x."""
    return [i if i is None else i.clamp(-size, size - 1) for i, size in zip(indices, x.shape)]


@register_decomposition(aten._unsafe_masked_index)
def masked_index(x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], fill: Any) -> Tensor:
    if statically_known_true(x.numel() == 0):
        return x.new_full(_index(x, indices).shape, fill)
    return aten.index(x, clamped(x, indices)).masked_fill(~mask, fill)


@register_meta(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    torch._check_index(len(indices) <= x.ndim, lambda: f"too many indices for {x.ndim} dimensions")
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    torch._check_index(
        bool(given) and all(index.dtype in (torch.int32, torch.int64) for index in given.values()),
        lambda: "tensors used as indices must be long, int, byte or bool tensors",
    )
    points = torch.broadcast_shapes(*(index.shape for index in given.values()))
    rest = [size for axis, size in enumerate(x.shape) if axis not in given]
    place = min(given) if max(given) - min(given) < len(given) else 0
    return x.new_empty([*rest[:place], *points, *rest[place:]])


@register_meta(aten.nonzero, aten.argwhere)
def _nonzero(x: Tensor) -> Tensor:
    return x.new_empty([data_dependent_size(x), x.ndim], dtype=torch.int64)


register_decomposition(aten.nonzero_numpy, aten.where.default)(
    lambda x: torch.atleast_1d(x).nonzero().unbind(1)
)


@register_decomposition(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(condition: Tensor, a: Any, b: Any) -> Any:
    """Eager still takes bytes for a condition."""
    return torch.where(condition != 0, a, b) if condition.dtype == torch.uint8 else NotImplemented


@register_decomposition(aten.nonzero_static)
def nonzero_static(x: Tensor, *, size: Any, fill_value: int = -1) -> Tensor:
    filler = x.new_full([size, x.ndim], fill_value, dtype=torch.int64)
    return torch.cat([x.nonzero(), filler]).narrow(0, 0, size) if x.ndim else filler


@register_decomposition(aten.masked_select)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return aten.index(x, [mask])


@register_decomposition(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    return aten.index(x.reshape(-1), [index])


@register_decomposition(aten.take_along_dim)
def take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None or not x.ndim:
        return take(x, indices if dim is not None else indices.reshape(-1))
    dim %= x.ndim
    others = torch.broadcast_shapes(*(t.shape[:dim] + t.shape[dim + 1 :] for t in (x, indices)))
    x, indices = (t.expand(*others[:dim], -1, *others[dim:]) for t in (x, indices))
    length: Any = torch.sym_max(x.shape[dim], 1)
    return x.gather(dim, indices % length)  # eager wraps any index


@register_decomposition(aten.one_hot)
def one_hot(labels: Tensor, num_classes: Any = -1) -> Tensor:
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = labels.max().item() + 1
    return (labels.unsqueeze(-1) == torch.arange(num_classes)).long()


@overrides(functional.one_hot)
def _one_hot(tracer: Tracer, tensor: Tensor, num_classes: Any = -1) -> Any:
    return one_hot(tensor, num_classes) if isinstance(num_classes, torch.SymInt) else NotImplemented


@register_decomposition(aten.combinations)
def combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Any:
    """In torch 2.13, ATen's own definition specializes the length."""
    if x.ndim != 1 or r < 1:
        return NotImplemented
    grids = torch.meshgrid([torch.arange(x.shape[0])] * r, indexing="ij")
    is_ascending = torch.ones_like(grids[0], dtype=torch.bool)
    for left, right in itertools.pairwise(grids):
        is_ascending = is_ascending & (left <= right if with_replacement else left < right)
    return x[is_ascending.nonzero()]


# Repetition and bags


def _segments(ends: Tensor, total: Any) -> Tensor:
    """For each of `total` positions, how many of the ascending `ends` lie at or before it."""
    marks = ends.new_zeros([total + 1]).scatter_add(0, ends.long(), torch.ones_like(ends))
    return marks.narrow(0, 0, total).cumsum(0, dtype=ends.dtype)


@register_decomposition(aten.repeat_interleave.Tensor)
def repeated_positions(repeats: Tensor, *, output_size: Any = None) -> Tensor:
    total = repeats.sum().item() if output_size is None else output_size
    return _segments(repeats.cumsum(0, dtype=repeats.dtype), torch.sym_max(total, 0))


def _for_each(counts: Tensor, length: Any) -> Tensor:
    """One count, or `length` of them, as `length` counts. Expanding would fix a dynamic size at 1."""
    size = counts.numel()
    if isinstance(size, torch.SymInt) and size.node.hint == 1 and not statically_known_true(size == length):
        return counts.index_select(0, torch.arange(length).clamp(max=size - 1))
    return counts.expand(length)


@register_decomposition(aten.repeat_interleave.self_int, aten.repeat_interleave.self_Tensor)
def repeat_interleave(x: Tensor, repeats: Any, dim: int | None = None, *, output_size: Any = None) -> Tensor:
    x, dim = (x.reshape(-1), 0) if dim is None else (x, range(x.ndim)[dim])
    if isinstance(repeats, Tensor):
        counts = _for_each(repeats, x.shape[dim])
        return x.index_select(dim, repeated_positions(counts, output_size=output_size))
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    copies = x.unsqueeze(dim + 1).expand(*before, -1, repeats, *after)
    return copies.clone(memory_format=torch.contiguous_format).view(*before, x.shape[dim] * repeats, *after)


@register_decomposition(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag_kernel(*args: Any) -> tuple[Tensor, ...]:
    """To the kernels, a negative padding index means that there is none."""
    return embedding_bag(*args[:8], *(index for index in args[8:] if index >= 0))


@register_decomposition(aten.embedding_bag)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """The three results after the first serve only the backward pass, and differ among torch's kernels."""
    count = offsets.shape[0] - include_last_offset
    bags = targets = _segments(offsets[1:count].long(), indices.shape[0])
    if padding_idx is not None:
        is_padding = indices == padding_idx % weight.shape[0]
        bags = targets = bags.masked_fill(is_padding, count)  # a spare bag, which is dropped
    elif include_last_offset and mode != _MAX and weight.dtype != torch.float64:
        targets = _segments(offsets[1:].long(), indices.shape[0])  # only this kernel stops at the last offset
    rows = functional.embedding(indices, weight)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(1)
    sizes = bags.new_zeros([count + 1]).index_add(0, bags, torch.ones_like(bags))
    empty, spread = weight.new_zeros([count + 1, weight.shape[1]]), targets.unsqueeze(1).expand_as(rows)
    if mode == _MAX:
        pooled = empty.scatter_reduce(0, spread, rows, "amax", include_self=False)
    else:
        pooled = empty.scatter_add(0, spread, rows)
    if mode == _MEAN:
        pooled = pooled / sizes.clamp(min=1).unsqueeze(1)
    sizes = sizes.narrow(0, 0, count).to(indices.dtype)
    return pooled.narrow(0, 0, count), bags.to(indices.dtype), sizes, torch.zeros_like(sizes)


@register_decomposition(aten.embedding_renorm)
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = aten.index(weight, [indices.reshape(-1)])
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    scaled = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return weight.index_put([indices.reshape(-1)], scaled)
