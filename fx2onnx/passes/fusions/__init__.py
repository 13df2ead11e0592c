"""Fusions: one operator for what a model spells out in many. They expect a graph that is cleaned up."""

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


def fuse(g: Builder) -> bool:
    """Applies the fusions that the opset and the target allow. Returns whether any applied."""
    first = [gelu.rules] if g.opset >= 20 else []
    if g.opset >= 23:
        first += [rms_norm.rules, rotary.rules, attention.rules, attention_inputs.rules]
    # These would hide what the first look for.
    second = [repeated_heads.rules]
    if g.opset >= 23 and g.target == "onnxruntime":
        second += [joined_heads.rules]
    # A fusion leaves transposes and reshapes that cancel, and the next can look through them only then.
    tidying = [layout.rules] if g.opset >= 23 else []
    return bool(Rules(*tidying, *first)(g) + Rules(*tidying, *second)(g))
