"""Operators that move or add up complex numbers, and so treat both parts alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.core.pytree import flattened, map_nested
from fx2onnx.decompositions.complex.parts import call, parts, promoted_dtype, register_complex

aten, prims = torch.ops.aten, torch.ops.prims

_AXES = ("dim", "dims", "dim0", "dim1", "dim2", "dimension")
_DATA = ("self", "a", "input", "tensors", "src", "source", "values", "value", "weight", "grad")
_ADDING_AN_AXIS = (aten.unsqueeze, aten.stack)
_APPENDING_AN_AXIS = (aten.diagonal, aten.unfold)


def _data_of(given: dict[str, Any]) -> tuple[dict[str, Any], torch.dtype]:
    """The arguments that hold the elements, in the result's dtype."""
    data = {name: given[name] for name in _DATA if given.get(name) is not None}
    first = next(iter(data.values()))
    dtype = given.get("dtype") or promoted_dtype(*flattened(first))
    return {
        name: map_nested(lambda x: x.to(dtype) if torch.is_tensor(x) else x, x) for name, x in data.items()
    }, dtype


@register_complex(
    *(aten.alias, aten.detach, aten.clone, aten.contiguous, aten.unsqueeze, aten.squeeze.dim),
    *(aten.squeeze.dims, aten.transpose, aten.select, aten.slice.Tensor, aten.narrow.default),
    *(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.chunk),
    *(aten.unbind, aten.diagonal, aten.unfold, aten.flip, aten.index_select, aten.stack),
    *(aten.slice_scatter, aten.select_scatter, aten.cumsum),
)
def along_axes(op: OpOverload, given: dict[str, Any]) -> Any:
    """Runs the operator on the real view, whose last axis it leaves alone. A view stays a view."""
    data, dtype = _data_of(given)
    rank = next(flattened(list(data.values()))).ndim + (op.overloadpacket in _ADDING_AN_AXIS)
    axes = {name: given[name] for name in _AXES if name in given}
    if (axes and not rank) or not dtype.is_complex:
        return by_parts(op, given)
    changed = {name: map_nested(torch.view_as_real, x) for name, x in data.items()}
    changed |= {name: map_nested(lambda axis: axis - (axis < 0), axis) for name, axis in axes.items()}
    changed |= {name: None for name in ("dtype",) if name in given}
    if "memory_format" in given:
        changed["memory_format"] = torch.contiguous_format
    result = call(op, given | changed)
    return map_nested(torch.view_as_complex, result.mT if op.overloadpacket in _APPENDING_AN_AXIS else result)


@register_complex(
    *(aten.index.Tensor, aten._unsafe_index, aten.index_put, aten._unsafe_index_put, aten.gather, aten.take),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add, aten.index_copy, aten.index_fill, aten.put),
    *(aten.masked_fill, aten.masked_select, aten.masked_scatter, aten.embedding, aten.diagonal_scatter),
    *(aten.tril, aten.triu, aten.diag_embed, aten.roll, aten.repeat, aten.as_strided_scatter),
    *(aten.repeat_interleave.self_int, aten.repeat_interleave.self_Tensor, aten.im2col, aten.col2im),
    *(aten.pad, aten.constant_pad_nd, aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d),
    *(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d, aten.sum, aten.mean),
    *(aten.pixel_shuffle, aten.pixel_unshuffle, aten.channel_shuffle, prims.sum, prims.rev, prims.cat),
)
def by_parts(op: OpOverload, given: dict[str, Any]) -> Tensor:
    """Runs the operator on the real parts, and again on the imaginary ones."""
    data, dtype = _data_of(given)
    plain = given | {name: dtype.to_real() for name in ("dtype",) if name in given}

    def part(index: int) -> Tensor:
        return call(op, plain | {name: map_nested(lambda z: parts(z)[index], z) for name, z in data.items()})

    return torch.complex(part(0), part(1)) if dtype.is_complex else part(0)


@register_decomposition(aten.cat.default, complex=True)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype, rank = promoted_dtype(*tensors), max(x.ndim for x in tensors)
    pairs = [torch.view_as_real(x.to(dtype)) for x in tensors if x.ndim == rank]  # any others are empty
    return torch.view_as_complex(torch.cat(pairs, dim % rank))


@register_decomposition(aten.permute, complex=True)
def permute(z: Tensor, dims: Sequence[int]) -> Tensor:
    return torch.view_as_complex(torch.view_as_real(z).permute([*(axis % z.ndim for axis in dims), z.ndim]))


@register_decomposition(aten.expand, complex=True)
def expand(z: Tensor, size: Sequence[Any], implicit: bool = False) -> Tensor:
    return torch.view_as_complex(torch.view_as_real(z).expand([*size, 2]))


@register_decomposition(aten.index_add.default, complex=True)
def index_add(z: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    pairs = zip(parts(z), parts(source * alpha))
    return torch.complex(*(part.index_add(dim, index, addend) for part, addend in pairs))


@register_complex(aten.var.correction, aten.std.correction)
def spread(op: OpOverload, given: dict[str, Any]) -> Tensor:
    real, imag = (call(op, given | {"self": part}) for part in parts(given["self"]))
    return real + imag if op is aten.var.correction else torch.hypot(real, imag)


@register_decomposition(aten.linalg_vector_norm, complex=True)
def vector_norm(z: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
    return aten.linalg_vector_norm(z.to(dtype or z.dtype).abs(), *args)


@register_complex(aten.var_mean.correction, aten.std_mean.correction)
def spread_and_mean(op: OpOverload, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    alone = aten.var.correction if op is aten.var_mean.correction else aten.std.correction
    return spread(alone, given), given["self"].mean(given["dim"], given["keepdim"])


@register_complex(aten.prod, aten.cumprod)
def product(op: OpOverload, given: dict[str, Any]) -> Tensor:
    """Lengths multiply, and angles add up."""
    z = given["self"].to(given["dtype"] or given["self"].dtype)
    if not z.is_complex():
        return call(op, given | {"self": z})
    lengths = call(op, given | {"self": z.abs(), "dtype": None})
    axes = [given[name] for name in ("dim", "keepdim") if name in given]
    angles = (torch.cumsum if op is aten.cumprod.default else torch.sum)(z.angle().double(), *axes)
    return torch.polar(lengths.double(), angles).to(z.dtype)
