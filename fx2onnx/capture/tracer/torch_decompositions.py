"""PyTorch's own definitions of operators in terms of simpler ones."""

from collections.abc import Callable
from typing import Any

import torch._refs  # importing these fills the table
import torch.onnx.ops
from torch._decomp import decomposition_table
from torch._ops import OpOverload


def torch_decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """The first of torch's decompositions of the operator, or None."""
    return next(iter(decompositions_of(op)), None)


def decompositions_of(op: OpOverload) -> list[Callable[..., Any]]:
    """Torch's decompositions: first the one that eager runs, if any; then the compiler's."""
    found = [op.decompose] if op._can_decompose() else []
    table = torch.onnx.ops.aten_decompositions() if op.namespace == "onnx" else decomposition_table
    return found + ([table[op]] if op in table else [])
