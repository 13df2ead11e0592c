"""Indexing by symbolic integers and by 0-d tensors, which torch would specialize."""

from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.python_data import is_traced_data, tensor_of
from fx2onnx.core.symbolic import SYMBOLIC_TYPES


def getitem(x: Tensor, index: Any) -> Tensor:
    """As `x[index]`."""
    parts = index if isinstance(index, tuple) else (index,)
    if all(isinstance(part, Tensor) for part in parts) and any(map(_is_mapped_scalar, parts)):
        return torch.ops.aten.index(x, list(parts))
    return Tensor.__getitem__(*_prepared(x, index))


def setitem(x: Tensor, index: Any, value: Any) -> None:
    """As `x[index] = value`."""
    Tensor.__setitem__(
        *_prepared(x, index), tensor_of(value, x.dtype) if isinstance(value, SYMBOLIC_TYPES) else value
    )


def _prepared(x: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Applies the integers that are symbolic or index a dynamic axis, and returns what is left to do."""
    if type(index) is list and any(isinstance(part, (slice, type(...))) for part in index):
        index = tuple(index)
    if not isinstance(index, tuple) and type(index := _plain(index)) not in (int, torch.SymInt):
        return x, index
    parts = [_plain(part) for part in index] if isinstance(index, tuple) else [index]
    skipped = x.ndim - sum(map(_axes_taken, parts))
    rest, axis = [], 0
    for part in parts:
        size = x.shape[axis] if type(part) in (int, torch.SymInt) and axis < x.ndim else None
        symbol: Any = next((n for n in (part, size) if type(n) is torch.SymInt), None)
        if symbol is not None:
            if size is not None and hasattr(shape_env := symbol.node.shape_env, "require_index"):
                shape_env.require_index(part, size)
            x = x.select(axis, part)
        else:
            rest.append(part)
            axis += skipped if part is ... else _axes_taken(part)
    return x, tuple(rest)


def _plain(part: Any) -> Any:
    part = getattr(part, "traced_tensor", part)  # of a `TracedArray`
    if isinstance(part, slice):
        return slice(*(n.item() if isinstance(n, Tensor) else n for n in (part.start, part.stop, part.step)))
    if isinstance(part, Tensor) and not part.ndim and part.dtype in (torch.int32, torch.int64):
        return part.item()
    if hasattr(part, "is_traced"):  # a list of varying length
        return tensor_of(part) if part.typed.dtype == torch.bool else tensor_of(part, torch.int64)
    is_list_of_numbers = isinstance(part, (list, tuple)) and not any(
        isinstance(n, Tensor) and n.ndim for n in part
    )
    return tensor_of(part) if is_list_of_numbers and is_traced_data(part) else part


def _is_mapped_scalar(part: Tensor) -> bool:
    """Whether it is a 0-d tensor under vmap, which stands for many numbers and so has no `item`."""
    return not part.ndim and torch._C._functorch.is_batchedtensor(part)


def _axes_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return int(part is not None and part is not ... and not isinstance(part, bool))
