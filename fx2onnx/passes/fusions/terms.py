"""Reads arithmetic whichever way round it was written."""

import onnx_ir as ir

from fx2onnx.builder import Value, inputs_of
from fx2onnx.passes.rewriter.matching import is_used_once, produced_by, result_of


def scalar_of(value: Value) -> float | None:
    """The number that a floating-point literal of one element holds."""
    data = value.literal if value.dtype.is_floating_point() else None
    return float(data.ravel()[0]) if data is not None and data.size == 1 else None


def either_way(node: ir.Node | None) -> list[tuple[Value, Value]]:
    """The two operands of a commutative operator, in both orders."""
    if node is None:
        return []
    a, b = inputs_of(node)
    return [(a, b), (b, a)]


def inner_step(value: Value, *op_types: str) -> ir.Node | None:
    """Like `produced_by`, for a value that would go with its only consumer."""
    return produced_by(value, *op_types) if is_used_once(value) else None


def scaling_of(node: ir.Node | None) -> tuple[Value, float] | None:
    """What the node multiplies or divides by a positive number, and the factor that this comes to."""
    if node is None or node.op_type not in ("Mul", "Div"):
        return None
    for x, other in either_way(node)[: 2 if node.op_type == "Mul" else 1]:
        number = scalar_of(other)
        if number is not None and 0 < number < float("inf") and x.dims == result_of(node).dims:
            return x, number if node.op_type == "Mul" else 1 / number
    return None
