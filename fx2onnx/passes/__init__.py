"""Graph passes. They see only ONNX, and each leaves every value with its true type."""

import onnx_ir as ir

from fx2onnx.builder import Builder
from fx2onnx.passes import batch_norm, control_flow, elementwise, folding, layers, layout, slicing
from fx2onnx.passes.dead_code import remove_dead_code
from fx2onnx.passes.fusions import fuse
from fx2onnx.passes.hoisting import hoist_invariants
from fx2onnx.passes.nesting import check_nesting
from fx2onnx.passes.rewriting import Rules
from fx2onnx.passes.sharing import share_subexpressions
from fx2onnx.passes.widening import widen_dtypes

__all__ = ["check_nesting", "optimize", "remove_dead_code", "widen_dtypes"]

_simplify = Rules(
    folding.literal_rules, elementwise.rules, layout.rules, slicing.rules, layers.rules, control_flow.rules
)
_simplify_weights_too = Rules(_simplify, folding.weight_rules)


def optimize(model: ir.Model, target: str) -> None:
    """Makes the graph smaller and faster, without changing what it computes."""
    g = Builder(model, target)
    with g.active():
        remove_dead_code(model)
        _simplify(g)
        hoist_invariants(g)
        # Before weights are folded, so that a layer that is called twice reads its weight once.
        share_subexpressions(g)
        _simplify_weights_too(g)
        batch_norm.rules(g)
        layout.final_rules(g)
        share_subexpressions(g)
        slicing.join_slices(g)
        if fuse(g):
            # Each layer has prepared the same tables and masks for itself.
            share_subexpressions(g)
            _simplify_weights_too(g)
