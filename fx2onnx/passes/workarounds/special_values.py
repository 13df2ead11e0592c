"""Workarounds for a runtime whose kernels mistake NaN or infinity for a number."""

import math

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of
from fx2onnx.passes.expansions.table import works_around
from fx2onnx.passes.rewriter.driver import emit_like
from fx2onnx.passes.rewriter.matching import first_input, produced_by, result_of

_LAYERS = (
    *("Conv", "ConvTranspose", "DeformConv", "Gemm", "MatMul", "MatMulInteger", "DequantizeLinear"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
)
_BETWEEN_LAYER_AND_ACTIVATION = ("Add", "Cast", "Concat", "Mul", "Reshape", "Squeeze", "Transpose")
_MOST_STEPS_BETWEEN = 4


def _is_on_floats(node: ir.Node) -> bool:
    return first_input(node).dtype.is_floating_point()


@works_around("Greater", "GreaterOrEqual", feature="nan", when=_is_on_floats)
def compare_from_the_right(g: Builder, node: ir.Node) -> Value:
    """`b < a`, where `a > b` would be computed as `not a <= b`."""
    return g.op(node.op_type.replace("Greater", "Less"), *reversed(inputs_of(node)))


@works_around("Cast", feature="nan", when=lambda n: _is_on_floats(n) and result_of(n).dtype == DType.BOOL)
def compare_with_zero(g: Builder, node: ir.Node) -> Value:
    """`x != 0`."""
    return ~g.Equal(first_input(node), 0)


def _follows_layer(node: ir.Node, steps: int = _MOST_STEPS_BETWEEN) -> bool:
    return any(
        produced_by(x, *_LAYERS)
        or (
            steps
            and (step := produced_by(x, *_BETWEEN_LAYER_AND_ACTIVATION))
            and _follows_layer(step, steps - 1)
        )
        for x in inputs_of(node)[:2]
    )


def _stands_alone(node: ir.Node) -> bool:
    """A layer's activation is left as it is, since a network's speed rests on the runtime fusing them."""
    return _is_on_floats(node) and not _follows_layer(node)


@works_around("Celu", "Exp", "Max", "Min", feature="nan", when=_is_on_floats)
@works_around("Clip", "HardSigmoid", "Relu", feature="nan", when=_stands_alone)
def pass_nan_on(g: Builder, node: ir.Node) -> Value:
    """The operator's result, or its operand where that is NaN."""
    result = emit_like(g, node, *inputs_of(node))
    for x in inputs_of(node) if node.op_type in ("Max", "Min") else [first_input(node)]:
        if x.literal is None or (x.literal != x.literal).any():
            result = g.Where(g.IsNaN(x), x, result)
    return result


@works_around("ReduceMax", "ReduceMin", feature="infinity", when=_is_on_floats)
def reduce_to_infinity(g: Builder, node: ir.Node) -> Value:
    """The extreme, or infinity where there is nothing else, for a kernel that starts from a finite number."""
    (x, *axes), limit = inputs_of(node), -math.inf if node.op_type == "ReduceMax" else math.inf
    is_other = g.cast(~g.Equal(x, limit), x.dtype)
    marks = emit_like(g, node, is_other if limit < 0 else -is_other, *axes)
    return g.Where(g.Equal(g.Abs(marks), 1), emit_like(g, node, x, *axes), limit)
