"""Lets a decomposition keep its accuracy by computing in float64."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fx2onnx.core.pytree import map_nested


def widened(x: Tensor) -> Tensor:
    """The tensor in float64, or in complex128 if it is complex."""
    return x.to(torch.promote_types(x.dtype, torch.float64))


def in_double(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Widens the positional arguments, and rounds the results to the first one's precision."""

    @functools.wraps(decomposition)
    def wrapper(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        def narrowed(x: Tensor) -> Tensor:
            if x.is_complex():
                return x.to(first.dtype.to_complex())
            return x.to(first.dtype.to_real()) if x.is_floating_point() else x

        wide = (widened(x) if isinstance(x, Tensor) else x for x in (first, *args))
        return map_nested(narrowed, decomposition(*wide, **kwargs))

    return wrapper
