"""Views whose rank or count depends on a size."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from fx2onnx.capture.composites.registry import expands
from fx2onnx.capture.tracer import active_tracer

aten = torch.ops.aten


@expands(aten.squeeze)
def squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Any:
    """A graph has one rank, so a dynamic size is taken to be 1, or not to be, as in the example."""
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    candidates = [axis % x.ndim for axis in dims] if x.ndim else []
    if all(isinstance(x.shape[axis], int) for axis in candidates):
        return NotImplemented
    return x.view([size for axis, size in enumerate(x.shape) if axis not in candidates or not _is_one(size)])


def _is_one(size: Any) -> bool:
    if isinstance(size, int):
        return size == 1
    symbols = active_tracer().symbols
    condition = sympy.Eq(size.node.expr, 1)
    if (known := symbols.known(condition)) is not None:
        return known
    if symbols.bounds(size.node.expr).upper <= 1:
        return True  # if it is 0 instead, the view fails by itself
    is_one = symbols.guess(condition)
    symbols.listener.assume(condition if is_one else sympy.Not(condition))
    return is_one
