"""Graph passes. They see only ONNX, and each leaves every value with its true type."""

import onnx_ir as ir

from fx2onnx.passes.dead_code import remove_dead_code
from fx2onnx.passes.widening import widen_dtypes

__all__ = ["optimize", "remove_dead_code", "widen_dtypes"]


def optimize(model: ir.Model, target: str) -> None:
    """Makes the graph smaller and faster, without changing what it computes."""
    remove_dead_code(model)
