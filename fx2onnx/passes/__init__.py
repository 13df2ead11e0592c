"""Graph passes. They see only ONNX, and each leaves every value with its true type."""

from collections.abc import Callable
from typing import TypeAlias

from fx2onnx.builder import Builder
from fx2onnx.builder.fragments import inline_opaque_subgraphs
from fx2onnx.passes.expansions import apply_expansions
from fx2onnx.passes.fusions import apply_fusions
from fx2onnx.passes.legalize.absent_dtypes import replace_absent_dtypes
from fx2onnx.passes.legalize.dtypes import legalize_dtypes
from fx2onnx.passes.legalize.lists import pack_lists
from fx2onnx.passes.legalize.loading import check_interface, check_weight_sizes, warn_of_caveats
from fx2onnx.passes.legalize.opsets import legalize_opset
from fx2onnx.passes.quantization import given_blocks
from fx2onnx.passes.rewriter.driver import Rules
from fx2onnx.passes.simplify import (
    batch_norm,
    constant_folding,
    control_flow,
    conv_gemm,
    elementwise,
    layout,
    quantized_weights,
    slicing,
)
from fx2onnx.passes.simplify.cse import eliminate_common_subexpressions
from fx2onnx.passes.simplify.dead_code import remove_dead_code
from fx2onnx.passes.simplify.factoring import factor_branches
from fx2onnx.passes.simplify.licm import hoist_invariants
from fx2onnx.passes.tract import declare_for_tract, respell_sizes_for_tract

__all__ = ["LEGALIZATIONS", "OPTIMIZATIONS", "Pass", "remove_dead_code"]

# A pass edits `g.model` in place, and adds to `g.warnings` what the user should know.
Pass: TypeAlias = Callable[[Builder], None]

_simplify = Rules(
    constant_folding.literal_rules,
    elementwise.rules,
    layout.rules,
    slicing.rules,
    conv_gemm.rules,
    control_flow.rules,
)
_simplify_weights_too = Rules(_simplify, constant_folding.weight_rules)


def simplify(g: Builder) -> None:
    """Folds constants, removes what is redundant, and merges operators into their neighbours."""
    _simplify(g)
    hoist_invariants(g)
    # Before weights are folded, so that a layer that is called twice reads its weight once.
    eliminate_common_subexpressions(g)
    quantized_weights.fold_fake_quantization(g)
    _simplify_weights_too(g)
    quantized_weights.rules(g)
    batch_norm.rules(g)
    layout.final_rules(g)
    eliminate_common_subexpressions(g)
    slicing.join_slices(g)


def fuse(g: Builder) -> None:
    """Replaces spelt-out attention, norms and activations by the operators that the target has for them."""
    given_blocks.rules(g)
    if apply_fusions(g):
        # Each layer has prepared the same tables and masks for itself.
        eliminate_common_subexpressions(g)
        _simplify_weights_too(g)


def expand(g: Builder) -> None:
    """Spells out what the opset or the target lacks ahead of legalization, so that it is simplified too."""
    if apply_expansions(g, with_workarounds=False):
        _simplify_weights_too(g)
        eliminate_common_subexpressions(g)


def narrow_branches(g: Builder) -> None:
    """Leaves in each If only what differs. It is last, since the sizes that it joins are then unknown."""
    if factor_branches(g):
        _simplify_weights_too(g)
        eliminate_common_subexpressions(g)


# In the order in which they run. The first make the graph smaller and faster, and `optimize=False` skips
# them. The second make it a graph that the standard and the target accept.
OPTIMIZATIONS: tuple[Pass, ...] = (simplify, fuse, expand, narrow_branches)
LEGALIZATIONS: tuple[Pass, ...] = (
    check_interface,
    pack_lists,
    respell_sizes_for_tract,
    legalize_opset,
    legalize_dtypes,
    replace_absent_dtypes,
    declare_for_tract,
    inline_opaque_subgraphs,
    check_weight_sizes,
    warn_of_caveats,
)
