"""Fusions: one operator for what a model spells out in many. They expect a simplified graph."""

from typing import NamedTuple

from fx2onnx.builder import Builder
from fx2onnx.passes.fusions import (
    attention,
    attention_inputs,
    gelu,
    joined_heads,
    repeated_heads,
    rms_norm,
    rotary,
)
from fx2onnx.passes.rewriter.driver import Rules
from fx2onnx.passes.simplify import layout


class _Fusion(NamedTuple):
    name: str  # as targets list it
    op_type: str  # the operator that it emits
    rules: Rules


# The second round would hide what the first looks for.
_ROUNDS = (
    (
        _Fusion("gelu", "Gelu", gelu.rules),
        _Fusion("rms_norm", "RMSNormalization", rms_norm.rules),
        _Fusion("rotary", "RotaryEmbedding", rotary.rules),
        _Fusion("attention", "Attention", Rules(attention.rules, attention_inputs.rules)),
    ),
    (
        _Fusion("repeated_heads", "MatMul", repeated_heads.rules),
        _Fusion("joined_heads", "Attention", joined_heads.rules),
    ),
)
FUSION_NAMES = frozenset(fusion.name for fusions in _ROUNDS for fusion in fusions)


def apply_fusions(g: Builder) -> bool:
    """Applies the fusions that the opset and the target allow. Returns whether any applied."""
    # A fusion leaves transposes and reshapes that cancel, and the next can look through them only then.
    tidying = [layout.rules] if g.supports("Attention") else []
    applied = [
        Rules(*tidying, *(f.rules for f in fusions if f.name in g.target.fusions and g.supports(f.op_type)))(
            g
        )
        for fusions in _ROUNDS
    ]
    return any(applied)
