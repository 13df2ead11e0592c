"""Tensors made from Python data that holds symbolic numbers or other tensors."""

import functools
from typing import Any

import torch
from torch import Tensor

from fx2onnx.core.pytree import flattened
from fx2onnx.core.symbolic import SYMBOLIC_TYPES

aten = torch.ops.aten


def is_traced_data(data: Any) -> bool:
    """Whether Python data holds a tensor, a symbolic number or a list of dynamic length."""
    return hasattr(data, "is_traced") or any(
        isinstance(x, (Tensor, *SYMBOLIC_TYPES)) for x in flattened(data)
    )


def tensor_of(data: Any, dtype: torch.dtype | None = None) -> Tensor:
    """As `torch.tensor`, which would specialize every symbolic number."""
    data = getattr(data, "traced_tensor", data)  # of a `TracedArray`
    if isinstance(data, Tensor):
        return data.to(dtype or data.dtype, copy=True)
    if hasattr(data, "is_traced"):  # a list of varying length
        return data.as_tensor(dtype)
    if not is_traced_data(data):
        return torch.tensor(data, dtype=dtype)
    dtype = dtype or functools.reduce(torch.promote_types, map(_dtype_of, flattened(data)))
    if isinstance(data, SYMBOLIC_TYPES):
        return aten.scalar_tensor(data, dtype=dtype)
    return torch.stack(
        [x.to(dtype).reshape(()) if isinstance(x, Tensor) else tensor_of(x, dtype) for x in data]
    )


def legacy_tensor(dtype: torch.dtype, *args: Any) -> Any:
    """As `torch.FloatTensor` and `Tensor.new`, which take either sizes or data."""
    if not args or isinstance(args[0], Tensor) or not any(map(is_traced_data, args)):
        return NotImplemented
    if isinstance(args[0], (list, tuple)) and not isinstance(args[0], torch.Size):
        return tensor_of(args[0], dtype)
    return torch.empty(*args, dtype=dtype)


def _dtype_of(item: Any) -> torch.dtype:
    if isinstance(item, Tensor):
        return item.dtype
    return torch.tensor(item.node.pytype() if isinstance(item, SYMBOLIC_TYPES) else item).dtype
