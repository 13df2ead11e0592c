"""A workaround for a runtime that fuses per-channel constants into a reduction, wrongly at rank 3."""

import onnx_ir as ir

from fx2onnx.builder import Builder, Value, inputs_of
from fx2onnx.passes.expansions.table import works_around
from fx2onnx.passes.rewriter.matching import ELEMENTWISE, first_input, reduced_axes, result_of

_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_REDUCTIONS = [f"Reduce{kind}" for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")]
_BY_CHANNEL = ("BatchNormalization", "QuantizeLinear")
_FUSED_OR_FOLDED = (*ELEMENTWISE, *_BY_CHANNEL, "Flatten", "Reshape", "Squeeze", "Unsqueeze")


def _axes(node: ir.Node) -> list[int] | None:
    return [2] if node.op_type in _POOLS else reduced_axes(node)


def _is_affected(node: ir.Node) -> bool:
    keeps_channels = first_input(node).rank == 3 and 1 not in (_axes(node) or [1])
    return keeps_channels and _meets_a_constant(result_of(node))


def _meets_a_constant(x: Value) -> bool:
    """Whether a chain of operators that may be fused leads to one with a constant of several elements."""
    while len(readers := x.consumers()) == 1 and readers[0].op_type in _FUSED_OR_FOLDED:
        others = [v for v in inputs_of(readers[0]) if v is not x and v is not None and v.dtype == x.dtype]
        if any(v.const_value is not None and v.const_value.size > 1 for v in others):
            return True
        x = result_of(readers[0])
    return False


@works_around(*_POOLS, *_REDUCTIONS, feature="fused_at_rank_3", when=_is_affected)
def reduce_at_rank_4(g: Builder, node: ir.Node) -> Value:
    """Reduces over a further axis of size 1, which the runtime then cannot take out again."""
    axes = [*(_axes(node) or ()), 3]
    reduced = g.op(
        _POOLS.get(node.op_type, node.op_type), g.unsqueeze(first_input(node), 3), axes, keepdims=1
    )
    return g.squeeze(reduced, *(axes if result_of(node).rank < 3 else [3]))
