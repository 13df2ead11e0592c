"""Features that a target may lack, and that nothing here can stand in for."""

import onnx_ir as ir

from fx2onnx.builder import inputs_of, outputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.expansions.table import limit
from fx2onnx.passes.rewriter.matching import first_input, integers, is_used, operand, produced_by, result_of
from fx2onnx.passes.simplify.control_flow import FIRST_CARRY_IN, FIRST_CARRY_OUT


def _changes_sizes(loop: ir.Node) -> bool:
    """A size that changes has a symbol of its own in the body."""
    carries = inputs_of(attribute(loop, "body"))[FIRST_CARRY_IN:]
    nexts = outputs_of(attribute(loop, "body"))[FIRST_CARRY_OUT:]
    return any(
        size != first and size != following
        for carry, start, after in zip(carries, inputs_of(loop)[FIRST_CARRY_IN:], nexts)
        for size, first, following in zip(carry.dims, start.dims, after.dims)
    )


def _stacks_until_a_condition(loop: ir.Node) -> bool:
    body, start = attribute(loop, "body"), operand(loop, 1)
    if len(loop.outputs) <= len(loop.inputs) - FIRST_CARRY_IN:
        return False
    condition = outputs_of(body)[0]
    while identity := produced_by(condition, "Identity"):
        condition = inputs_of(identity)[0]
    goes_on = condition is body.inputs[1] or integers(condition) == [True]
    return operand(loop, 0) is None or not (start is None or (integers(start) == [True] and goes_on))


def _has_one_scale_for_bytes(node: ir.Node) -> bool:
    levels, scale = inputs_of(node)[:2]
    return levels.dtype.bitwidth == 8 and scale.dims in ((), (1,))


def _counts_without_a_count(loop: ir.Node) -> bool:
    return operand(loop, 0) is None and is_used(inputs_of(attribute(loop, "body"))[0])


limit("Loop", feature="carries_that_change_size", when=_changes_sizes)
limit("Loop", feature="stacking_until_a_condition", when=_stacks_until_a_condition)
limit("Loop", feature="index_without_a_count", when=_counts_without_a_count)
limit("Reshape", "Unsqueeze", feature="more_than_8_axes", when=lambda node: result_of(node).rank > 8)
limit("TopK", feature="3840_or_more", when=lambda node: max(integers(operand(node, 1)) or [0]) >= 3840)
limit(
    "Conv",
    "ConvTranspose",
    feature="weights_of_varying_size",
    when=lambda node: not is_static(*inputs_of(node)[1].dims),
)
limit("DequantizeLinear", feature="int4", when=lambda node: first_input(node).dtype.bitwidth == 4)
limit("DequantizeLinear", feature="one_scale", when=_has_one_scale_for_bytes)

# Lowerings do without these where the target lacks them, so only the user's own nodes are refused.
limit(
    "AveragePool",
    "MaxPool",
    feature="dilations",
    when=lambda node: max(attribute(node, "dilations", [1])) > 1,
)
limit("MaxPool", feature="indices", when=lambda node: len(node.outputs) > 1)
limit("BatchNormalization", feature="training", when=lambda node: attribute(node, "training_mode"))
limit("ScatterND", feature="reduction", when=lambda node: attribute(node, "reduction", "none") != "none")
