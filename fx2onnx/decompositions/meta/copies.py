"""Fast meta functions for operators whose results have the sizes of their arguments.

The results are contiguous. Where eager's may not be, `tracer/aliasing.py` takes the layout for unknown.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.core.op_schemas import overloads_of
from fx2onnx.core.pytree import flattened, map_nested
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, is_static
from fx2onnx.decompositions.meta.elementwise import is_contiguous
from fx2onnx.decompositions.meta.nn import plain

aten = torch.ops.aten

# Given one tensor, each gives tensors whose every size is one of that tensor's, or 1.
_KEEPING_SIZES = (
    *(aten.sum, aten.mean, aten.prod, aten.amax, aten.amin, aten.argmax, aten.argmin, aten.any, aten.all),
    *(aten.max.dim, aten.min.dim, aten.var, aten.std, aten.logsumexp, aten.linalg_vector_norm),
    *(aten.cumsum, aten.cumprod, aten.softmax, aten.log_softmax, aten.flip, aten.tril, aten.triu),
)


def _by_static_sample(op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs torch's meta function with a distinct plain number for each dynamic size, and maps those back."""
    others = flattened((args, tuple(kwargs.values())))
    if is_static(*plain(x.shape)) or any(isinstance(arg, (Tensor, *SYMBOLIC_TYPES)) for arg in others):
        return op(x, *args, **kwargs)
    unused = (n for n in itertools.count(2) if n not in plain(x.shape))
    sample = [size if isinstance(size, int) else next(unused) for size in plain(x.shape)]
    sizes = dict(zip(sample, x.shape))
    results = op(x.new_empty(sample), *args, **kwargs)
    return map_nested(lambda y: y.new_empty([sizes.get(n, n) for n in y.shape]), results)


for _op in overloads_of(*_KEEPING_SIZES):
    register_meta(_op)(functools.partial(_by_static_sample, _op))


@register_meta(aten.fill.Tensor, aten.fill.Scalar)
def _fill(x: Tensor, value: Any) -> Tensor:
    torch._check(not isinstance(value, Tensor) or not value.ndim, lambda: "fill takes a 0-d tensor")
    return x.new_empty(x.shape)


@register_meta(aten.roll.default)
def _roll(x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Tensor:
    torch._check(len(shifts) == max(len(dims), 1), lambda: "each shift needs a dimension")
    torch._check_index(all(-x.ndim <= dim < x.ndim for dim in dims), lambda: f"{dims} are out of range")
    return x.new_empty(x.shape)


@register_meta(aten.contiguous.default)
def _contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    if is_static(*plain(x.shape)) or memory_format != torch.contiguous_format:
        return aten.contiguous(x, memory_format=memory_format)
    return x if is_contiguous(x) else x.new_empty(x.shape)


@register_meta(aten.to.dtype)
def _to(x: Tensor, dtype: torch.dtype, *options: Any) -> Tensor:
    if any(options) or (dtype != x.dtype and not is_contiguous(x)):
        return aten.to.dtype(x, dtype, *options)
    return x if dtype == x.dtype else x.new_empty(x.shape, dtype=dtype)


@register_meta(aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not _are_alike(tensors) or not -tensors[0].ndim <= dim < tensors[0].ndim:
        return aten.cat(tensors, dim)
    dim %= tensors[0].ndim
    shape = _common_shape([x.shape[:dim] + x.shape[dim + 1 :] for x in tensors])
    return tensors[0].new_empty([*shape[:dim], sum(x.shape[dim] for x in tensors), *shape[dim:]])


@register_meta(aten.stack.default)
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not _are_alike(tensors) or not -tensors[0].ndim - 1 <= dim <= tensors[0].ndim:
        return aten.stack(tensors, dim)
    shape, dim = _common_shape([x.shape for x in tensors]), dim % (tensors[0].ndim + 1)
    return tensors[0].new_empty([*shape[:dim], len(tensors), *shape[dim:]])


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors have one dtype and rank, and eager joins them into a contiguous tensor."""
    has_one_form = len({(x.dtype, x.ndim) for x in tensors}) == 1
    return has_one_form and (tensors[0].ndim < 3 or any(map(is_contiguous, tensors)))


def _common_shape(shapes: Sequence[Sequence[Any]]) -> Sequence[Any]:
    for shape in shapes[1:]:
        for size, first in zip(shape, shapes[0]):
            torch._check(size == first, lambda: f"the sizes {list(map(list, shapes))} do not match")
    return shapes[0]
