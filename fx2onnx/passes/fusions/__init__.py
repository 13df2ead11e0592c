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
    first_opset: int
    rules: Rules


# The second round would hide what the first looks for.
_ROUNDS = (
    (
        _Fusion("gelu", 20, gelu.rules),
        _Fusion("rms_norm", 23, rms_norm.rules),
        _Fusion("rotary", 23, rotary.rules),
        _Fusion("attention", 23, Rules(attention.rules, attention_inputs.rules)),
    ),
    (_Fusion("repeated_heads", 0, repeated_heads.rules), _Fusion("joined_heads", 23, joined_heads.rules)),
)


def apply_fusions(g: Builder) -> bool:
    """Applies the fusions that the opset and the target allow. Returns whether any applied."""
    # A fusion leaves transposes and reshapes that cancel, and the next can look through them only then.
    tidying = [layout.rules] if g.opset >= 23 else []
    applied = [
        Rules(
            *tidying, *(f.rules for f in fusions if f.name in g.target.fusions and g.opset >= f.first_opset)
        )(g)
        for fusions in _ROUNDS
    ]
    return any(applied)
