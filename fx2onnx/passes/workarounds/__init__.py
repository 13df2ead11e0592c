"""Workarounds: an operator that a runtime computes wrongly on some inputs, with what sets it right around it.

They are expansions that keep their operator. Each file adds its family to the table of `passes/expansions`.
"""

from fx2onnx.passes.workarounds import (  # noqa: F401
    bounds,
    fused_reductions,
    integers,
    layouts,
    ordering,
    rounding,
    special_values,
)
