"""RMSNorm: `x / sqrt(mean(x ** 2) + eps)`, and then the weight that scales it."""

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.fusions.terms import either_way, inner_step, scalar_of
from fx2onnx.passes.rewriter.driver import Rules, emit_like
from fx2onnx.passes.rewriter.matching import first_input, integers, is_filled_with, operand, result_of

rules = Rules()


@rules.rewrites("Div")
def fuse_rms_norm(g: Builder, node: ir.Node) -> Value | None:
    """Replaces `x / sqrt(mean(x ** 2) + eps)` by RMSNormalization with a scale of ones."""
    x, divisor = inputs_of(node)
    root = inner_step(divisor, "Sqrt")
    if root is None or x.dtype != DType.FLOAT or x.dims != result_of(node).dims:
        return None
    for mean, addend in either_way(inner_step(first_input(root), "Add")):
        epsilon, count = scalar_of(addend), _last_axes_of_mean_square(mean, x)
        if epsilon is not None and count and is_static(*x.dims[-count:]) and 0 not in x.dims:
            ones = np.ones([int(size) for size in x.dims[-count:]], np.float32)
            return g.RMSNormalization(x, ones, axis=-count, epsilon=epsilon, outputs=x.typed)
    return None


@rules.rewrites("Mul")
def scale_in_rms_norm(g: Builder, node: ir.Node) -> Value | None:
    """Moves the weight that multiplies an unscaled RMSNormalization into it."""
    for normalised, weight in either_way(node):
        if norm := inner_step(normalised, "RMSNormalization"):
            x, scale = inputs_of(norm)
            if weight.typed == scale.typed and is_filled_with(scale, 1):
                return emit_like(g, norm, x, weight)
    return None


def _last_axes_of_mean_square(mean: Value, x: Value) -> int:
    """Over how many of the last axes this is the mean square of `x`. 0 if it is something else."""
    reduction = inner_step(mean, "ReduceMean")
    square = None if reduction is None else inner_step(first_input(reduction), "Pow", "Mul")
    if reduction is None or square is None or not attribute(reduction, "keepdims", 1):
        return 0
    base, other = inputs_of(square)
    if base is not x or not (other is x if square.op_type == "Mul" else scalar_of(other) == 2):
        return 0
    axes = sorted(axis % x.rank for axis in integers(operand(reduction, 1)) or ())
    return len(axes) if axes == list(range(x.rank - len(axes), x.rank)) else 0
