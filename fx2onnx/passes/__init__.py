"""Graph passes. They see only ONNX, and each leaves every value with its true type."""

import onnx_ir as ir

from fx2onnx.builder import Builder
from fx2onnx.passes.fusions import fuse
from fx2onnx.passes.legalize.dtypes import legalize_dtypes
from fx2onnx.passes.legalize.nesting import check_nesting
from fx2onnx.passes.rewriter.driver import Rules
from fx2onnx.passes.simplify import (
    batch_norm,
    constant_folding,
    control_flow,
    conv_gemm,
    elementwise,
    layout,
    slicing,
)
from fx2onnx.passes.simplify.cse import share_subexpressions
from fx2onnx.passes.simplify.dead_code import remove_dead_code
from fx2onnx.passes.simplify.licm import hoist_invariants

__all__ = ["check_nesting", "legalize_dtypes", "optimize", "remove_dead_code"]

_simplify = Rules(
    constant_folding.literal_rules,
    elementwise.rules,
    layout.rules,
    slicing.rules,
    conv_gemm.rules,
    control_flow.rules,
)
_simplify_weights_too = Rules(_simplify, constant_folding.weight_rules)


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
