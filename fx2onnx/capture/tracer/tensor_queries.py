"""Queries of a tensor's sizes, strides and address, for which ATen would give the example's values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from fx2onnx.capture.environment.signals import Abort
from fx2onnx.capture.shapes import layouts
from fx2onnx.capture.tracer.functionalize import storage_offset
from fx2onnx.capture.tracer.tensors import Storage, Traced
from fx2onnx.capture.tracer.tracer import Tracer, unknown_layout
from fx2onnx.core.op_schemas import overloads_of
from fx2onnx.core.symbolic import Size, equal, expr_of, from_expr, is_static

aten = torch.ops.aten

_ADDRESS_SPACE = 1 << 48  # of each traced tensor's storage. Real addresses lie in the first.


def _is_same_size(tracer: Tracer, input: Tensor, other: Tensor) -> Any:
    return _are_equal(tracer, *([tracer.shape_env.unwrap(n) for n in x.shape] for x in (input, other)))


def _are_equal(tracer: Tracer, a: Sequence[Size], b: Sequence[Size]) -> Any:
    return tracer.shape_env.wrap(from_expr(layouts.same_sizes_when(a, b)))


def _is_contiguous(
    tracer: Tracer, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Any:
    if not isinstance(x, Traced):
        return NotImplemented
    typed = x.storage_view.type
    if (order := layouts.order_of_format(memory_format, len(typed.shape))) is None:
        return False
    _require_known_layout(tracer, x, "is_contiguous()")
    condition = layouts.contiguous_when(layouts.permuted(typed, order))
    if memory_format not in (torch.channels_last, torch.channels_last_3d):
        condition = sympy.Or(condition, *(expr_of(equal(size, 0)) for size in typed.shape))
    return tracer.shape_env.wrap(from_expr(condition))


def _stride(tracer: Tracer, x: Tensor, dim: int | None = None) -> Any:
    """Notes a read of uncertain strides, which only `as_strided` may use. The trace's end checks that."""
    if not isinstance(x, Traced):
        return NotImplemented
    storage, shape = x.storage_view.storage, x.storage_view.type.shape
    # Where `contiguous` returns its argument, an axis of size 1 keeps whatever stride it had.
    may_be_kept = _may_be_a_view(storage) and not is_static(*(shape if dim is None else [shape[dim]]))
    if may_be_kept or not storage.is_layout_known:
        tracer.guessed_strides[storage] = tracer.locator.here()
    return NotImplemented


def _may_be_a_view(storage: Storage) -> bool:
    return any(link.copy() is storage for link in storage.links)


def _dim_order(tracer: Tracer, x: Tensor, **options: Any) -> Any:
    if isinstance(x, Traced):
        _require_known_layout(tracer, x, "dim_order()")
        if not is_static(*x.storage_view.type.shape) and not x.storage_view.type.is_contiguous:
            raise Abort(unknown_layout("dim_order()", tracer.locator.here()))
    return NotImplemented


def _require_known_layout(tracer: Tracer, x: Traced, query: str) -> None:
    if not x.storage_view.storage.is_layout_known:
        raise Abort(unknown_layout(query, tracer.locator.here()))


def _data_ptr(tracer: Tracer, x: Tensor) -> Any:
    """An address that is equal for two tensors when eager's is."""
    if not isinstance(x, Traced):
        return NotImplemented
    storage = x.storage_view.storage
    if storage.may_alias or _may_be_a_view(storage):
        tracer.abort(
            "The model asks where a tensor is stored, and it shares memory with another in some runs only.",
            "Pass a flag that tells whether the two are the same, or `.clone()` the tensor.",
        )
    real = next(
        (n.meta["weight"].tensor for n, w in tracer.weights.values() if w.storage_view.storage is storage),
        None,
    )
    made_up = _ADDRESS_SPACE * (len(tracer.addresses) + 1)
    start = tracer.addresses.setdefault(storage, made_up if real is None else real.data_ptr())
    offset = storage_offset(tracer, x)
    if not (isinstance(offset, int) and offset == 0):
        _require_known_layout(tracer, x, "data_ptr()")
    return start + offset * x.element_size()


def _is_set_to(tracer: Tracer, x: Tensor, tensor: Tensor) -> Any:
    if x is tensor:
        return True
    a, b = tracer.traced(x), tracer.traced(tensor)
    places = [
        [
            tracer.shape_env.unwrap(_data_ptr(tracer, t)),
            *t.storage_view.type.shape,
            *t.storage_view.type.strides,
        ]
        for t in (a, b)
    ]
    if a.storage_view.storage is not b.storage_view.storage:
        return False
    _require_known_layout(tracer, a, "is_set_to()")
    return _are_equal(tracer, *places)


def _refuse(query: str, tracer: Tracer, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if isinstance(x, Traced):
        tracer.abort(
            f"The model asks for a tensor's {query}, which ONNX does not have.",
            "Use its shape, or compare `data_ptr()`.",
        )
    return NotImplemented


QUERIES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.is_same_size, Tensor.is_same_size), _is_same_size),
    **dict.fromkeys((aten.is_same_size, *overloads_of(aten.is_same_size)), _is_same_size),
    **dict.fromkeys(
        (Tensor.is_contiguous, aten.is_contiguous, *overloads_of(aten.is_contiguous)), _is_contiguous
    ),
    Tensor.nbytes.__get__: lambda tracer, x: x.numel() * x.element_size(),  # type: ignore[attr-defined]
    Tensor.stride: _stride,
    Tensor.dim_order: _dim_order,
    Tensor.data_ptr: _data_ptr,
    Tensor.is_set_to: _is_set_to,
    Tensor.storage: functools.partial(_refuse, "storage"),
    Tensor.untyped_storage: functools.partial(_refuse, "storage"),
    Tensor._base.__get__: functools.partial(_refuse, "base"),  # type: ignore[union-attr]
    Tensor._is_view: functools.partial(_refuse, "base"),
    Tensor._version.__get__: functools.partial(_refuse, "version"),  # type: ignore[attr-defined]
}
