"""PyTorch's own definitions of operators in terms of simpler ones."""

from collections.abc import Callable
from typing import Any

import torch._refs  # importing these fills the table
import torch.onnx.ops
from torch._decomp import decomposition_table
from torch._ops import OpOverload


def torch_decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    return next(iter(decompositions_of(op)), None)


def decompositions_of(op: OpOverload) -> list[Callable[..., Any]]:
    """First what eager itself runs, where the operator is made of others; then the compiler's version."""
    found = [op.decompose] if op._can_decompose() else []
    table = torch.onnx.ops.aten_decompositions() if op.namespace == "onnx" else decomposition_table
    return found + ([table[op]] if op in table else [])
