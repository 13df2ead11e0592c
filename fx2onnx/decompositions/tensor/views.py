"""Views and rearrangements that are made of simpler ones."""

import functools
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import sympy
import torch
from torch import Tensor

from fx2onnx.capture.function_mode import overrides
from fx2onnx.capture.shapes.meta_registry import broadcast, register_meta
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import Tracer, active_tracer
from fx2onnx.core.op_schemas import overloads_of
from fx2onnx.core.pytree import flattened
from fx2onnx.core.symbolic import ceil_div

aten = torch.ops.aten


@register_decomposition(aten.squeeze)
def squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Any:
    """A graph has one rank, so a dynamic size is taken to be 1, or not to be, as in the example."""
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    candidates = [axis % x.ndim for axis in dims] if x.ndim else []
    if all(isinstance(x.shape[axis], int) for axis in candidates):
        return NotImplemented
    return x.view([size for axis, size in enumerate(x.shape) if axis not in candidates or not _is_one(size)])


@overrides(torch.squeeze, Tensor.squeeze)
def _squeeze_on_both_paths(tracer: Tracer, input: Tensor, *dims: Any, dim: Any = None) -> Any:
    """Guards on the sizes, if following the example would fix one at 1 that must stay dynamic."""
    axes = list(flattened(dims if dim is None else dim)) or range(input.ndim)
    sizes: list[Any] = [
        input.shape[axis] for axis in axes if isinstance(axis, int) and -input.ndim <= axis < input.ndim
    ]
    shape_env, handler = tracer.shape_env, cast(Any, tracer.shape_env.guard_handler)
    exprs = (size.node.expr for size in sizes if isinstance(size, torch.SymInt))
    if any(shape_env.hint(expr) == 1 and not handler.may_specialize(expr) for expr in exprs):
        for size in sizes:
            bool(size == 1)  # which leaves a fact for the decomposition
    return NotImplemented


def _is_one(size: Any) -> bool:
    if isinstance(size, int):
        return size == 1
    shape_env = active_tracer().shape_env
    condition = sympy.Eq(size.node.expr, 1)
    if (known := shape_env.known(condition)) is not None:
        return known
    if shape_env.bounds(size.node.expr).upper <= 1:
        return True  # if it is 0 instead, the view fails by itself
    is_one = shape_env.guess(condition)
    shape_env.guard_handler.assume_with_check(condition if is_one else sympy.Not(condition))
    return is_one


@register_decomposition(aten.broadcast_tensors)
def broadcast_tensors(tensors: Sequence[Tensor]) -> Any:
    """Inference, unlike ATen's definition, finds the dynamic sizes that the example needs to be 1."""
    tracer = active_tracer()
    tracer.infer(
        aten.broadcast_tensors.default, (tuple(tracer.traced(x).storage_view.type for x in tensors),), {}
    )
    return NotImplemented


@register_meta(aten.broadcast_tensors)
def _broadcast(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.new_empty(broadcast(*(y.shape for y in tensors))) for x in tensors]


register_decomposition(aten.view_as)(lambda x, other: x.view(other.shape))
register_decomposition(aten.reshape_as)(lambda x, other: x.reshape(other.shape))
register_decomposition(aten.expand_as)(lambda x, other: x.expand(other.shape))


@register_decomposition(aten.einsum)
def einsum_view(equation: str, operands: Sequence[Tensor], path: Any = None) -> Any:
    """With one operand and nothing to sum, einsum returns a view: diagonals, permuted."""
    if len(operands) != 1:
        return NotImplemented
    x, (term, arrow, output) = operands[0], equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in term if c.isalpha() and term.count(c) == 1))
    unnamed = list(range(x.ndim - len(term.replace("...", "")))) if "..." in term else []

    def labels_of(text: str) -> list[Any]:
        before, dots, after = text.partition("...")
        return [*before, *(unnamed if dots else ()), *after]

    labels, wanted = labels_of(term), labels_of(output)
    if len(labels) != x.ndim or set(labels) != set(wanted) or len(wanted) != len(set(wanted)):
        return NotImplemented
    for label in wanted:
        while len(axes := [axis for axis, own in enumerate(labels) if own == label]) > 1:
            torch._check(x.shape[axes[0]] == x.shape[axes[1]], lambda: "a repeated subscript has two sizes")
            x = x.diagonal(0, *axes[:2])
            labels = [*(own for axis, own in enumerate(labels) if axis not in axes[:2]), label]
    return x.permute([labels.index(label) for label in wanted])


@register_decomposition(aten.cartesian_prod)
def product_of_one(tensors: Sequence[Tensor]) -> Any:
    """Eager returns a lone tensor itself."""
    return tensors[0] if len(tensors) == 1 and tensors[0].ndim == 1 else NotImplemented


@register_decomposition(aten.narrow.Tensor)
def narrow_from(x: Tensor, dim: int, start: Tensor, length: Any) -> Tensor:
    return aten.narrow.default(x, dim, start.item(), length)


@register_decomposition(aten.tensor_split.indices, aten.tensor_split.tensor_indices_or_sections)
def split_at(x: Tensor, cuts: Any, dim: int = 0) -> Sequence[Tensor]:
    """The pieces are slices, which overlap if the cuts are out of order."""
    if isinstance(cuts, Tensor):
        if not cuts.ndim:
            return aten.tensor_split.sections(x, int(cuts.item()), dim)
        cuts = [cuts[index].item() for index in range(cuts.shape[0])]
    return [aten.slice(x, dim, start, end) for start, end in pairwise([0, *cuts, None])]


def _split_along(dim: int, x: Tensor, cuts: int | Sequence[int]) -> Sequence[Tensor]:
    dim = 0 if dim == x.ndim == 1 else dim
    if not isinstance(cuts, int):
        return split_at(x, cuts, dim)
    torch._check(x.shape[dim] % cuts == 0, lambda: f"{x.shape[dim]} cannot be split evenly in {cuts}")
    return aten.tensor_split.sections(x, cuts, dim)


for _dim, _split in enumerate((aten.vsplit, aten.hsplit, aten.dsplit)):
    register_decomposition(_split)(functools.partial(_split_along, _dim))


def _copy_of_view(view: Any, *args: Any, **kwargs: Any) -> Any:
    result = view(*args, **kwargs)
    copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return copy(result) if isinstance(result, Tensor) else list(map(copy, result))


_COPIED_VIEWS = (
    "alias as_strided detach diagonal expand narrow permute select slice split split_with_sizes squeeze t "
    "transpose unbind unfold unsqueeze view view_as_complex view_as_real _reshape_alias"
)
for _name in _COPIED_VIEWS.split():
    for _op in overloads_of(getattr(aten, f"{_name}_copy")):
        _view = getattr(getattr(aten, _name), _op._overloadname)
        register_decomposition(_op)(functools.partial(_copy_of_view, _view))


@register_decomposition(aten._chunk_cat)
def chunk_cat(tensors: Sequence[Tensor], dim: int, chunks: int) -> Tensor:
    dim %= tensors[0].ndim

    def in_chunks(x: Tensor) -> Tensor:
        length, inner = ceil_div(x.shape[dim], chunks), x.shape[dim + 1 :]
        padded = aten.constant_pad_nd(x, [0, 0] * len(inner) + [0, length * chunks - x.shape[dim]])
        return padded.reshape(*x.shape[:dim], chunks, length * math.prod(inner))

    return torch.cat(list(map(in_chunks, tensors)), dim + 1)


@register_decomposition(aten.diag_embed)
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side = x.shape[-1] + abs(offset)
    matrices = aten.diagonal_scatter(x.new_zeros([*x.shape[:-1], side, side]), x, offset, -2, -1)
    return matrices.movedim((-2, -1), (dim1, dim2))


@register_decomposition(aten.diag)
def diag(x: Tensor, diagonal: int = 0) -> Tensor:
    torch._check(x.ndim in (1, 2), lambda: "diag takes a vector or a matrix")
    return diag_embed(x, diagonal) if x.ndim == 1 else x.diagonal(diagonal).clone()


@register_decomposition(aten.block_diag)
def block_diag(tensors: Sequence[Tensor]) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    blocks = [torch.atleast_2d(tensor).to(dtype) for tensor in tensors]
    widths = [block.shape[1] for block in blocks]
    margins = [(sum(widths[:index]), sum(widths[index + 1 :])) for index in range(len(blocks))]
    return torch.cat(list(map(aten.constant_pad_nd, blocks, margins)))


@register_decomposition(aten.pixel_shuffle)
def pixel_shuffle(x: Tensor, factor: int) -> Any:
    if x.ndim == 4 and x.is_floating_point():
        return NotImplemented  # ONNX's DepthToSpace
    *batch, channels, height, width = x.shape
    cells = x.reshape(*batch, channels // factor**2, factor, factor, height, width)
    cells = cells.movedim((-4, -3), (-3, -1)).clone(memory_format=torch.contiguous_format)
    return cells.view(*batch, channels // factor**2, height * factor, width * factor)


@register_decomposition(aten.pixel_unshuffle)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    cells = x.reshape(*batch, channels, height // factor, factor, width // factor, factor)
    cells = cells.movedim((-3, -1), (-4, -3)).clone(memory_format=torch.contiguous_format)
    return cells.view(*batch, channels * factor**2, height // factor, width // factor)


@register_decomposition(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(x: Tensor, groups: Any) -> Tensor:
    grouped = x.unflatten(1, (groups, x.shape[1] // groups))
    return grouped.transpose(1, 2).clone(memory_format=torch.contiguous_format).view(x.shape)


@register_decomposition(aten.im2col)
def im2col(x: Tensor, *geometry: Sequence[int]) -> Tensor:
    kernel, dilation, padding, stride = map(_pair, geometry)
    x = aten.constant_pad_nd(x, [padding[1], padding[1], padding[0], padding[0]])
    rows, columns = map(_taps, x.shape[-2:], kernel, dilation, stride)
    patches = x[..., rows, :][..., columns].transpose(-3, -2)
    return patches.flatten(-2).flatten(-4, -2)


@register_decomposition(aten.col2im)
def col2im(x: Tensor, size: Sequence[Any], *geometry: Sequence[int]) -> Tensor:
    kernel, dilation, padding, stride = map(_pair, geometry)
    padded = [length + 2 * margin for length, margin in zip(_pair(size), padding)]
    rows, columns = map(_taps, padded, kernel, dilation, stride)
    positions = (rows[:, None, :, None] * padded[1] + columns[:, None, :]).flatten()
    leading = [*x.shape[:-2], x.shape[-2] // (kernel[0] * kernel[1])]
    patches = x.reshape(*leading, positions.shape[0])
    image = x.new_zeros([*leading, padded[0] * padded[1]]).index_add(-1, positions, patches)
    return aten.constant_pad_nd(image.unflatten(-1, padded), [-padding[1]] * 2 + [-padding[0]] * 2)


def _pair(numbers: Sequence[Any]) -> Sequence[Any]:
    return [numbers[0], numbers[-1]]


def _taps(length: Any, kernel: int, dilation: int, stride: int) -> Tensor:
    """Along one axis, the position that each of the kernel's taps reads in each window."""
    count = (length - dilation * (kernel - 1) - 1) // stride + 1
    return torch.arange(kernel)[:, None] * dilation + torch.arange(count) * stride
