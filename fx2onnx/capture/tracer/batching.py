"""Joins under `torch.vmap`, whose own batching rule would specialize the size of the batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter

_functorch = torch._C._functorch
BATCHED_JOINS = (torch.cat, torch.concat, torch.concatenate, torch.stack)


def join_batched(function: Callable[..., Tensor], tensors: Any, dim: Any = 0, axis: Any = 0) -> Any:
    """`torch.cat` or `torch.stack` of tensors that the innermost transform maps, or else NotImplemented."""
    is_list = isinstance(tensors, (list, tuple)) and all(isinstance(x, Tensor) for x in tensors)
    if not is_list or not any(map(_is_mapped, tensors)):
        return NotImplemented
    rank, dim = tensors[0].ndim + (function is torch.stack), dim or axis
    if len({x.ndim for x in tensors}) > 1 or not -rank <= dim < rank:
        return NotImplemented  # eager's error, or its exception for empty vectors
    level = _functorch.current_level()
    unwrapped = [_functorch._unwrap_batched(x, level) for x in tensors]
    size = next(x.shape[at] for x, at in unwrapped if at is not None)
    with retrieve_current_functorch_interpreter().lower():
        whole = [x.expand(size, *x.shape) if at is None else x.movedim(at, 0) for x, at in unwrapped]
        if (joined := join_batched(function, whole, dim % rank + 1)) is NotImplemented:
            joined = function(whole, dim % rank + 1)
    return _functorch._add_batch_dim(joined, 0, level)


def _is_mapped(x: Tensor) -> bool:
    return (
        _functorch.is_batchedtensor(x) and _functorch.maybe_get_level(x) == _functorch.maybe_current_level()
    )
