"""Expansions: an operator, or a feature of one, spelt out in others where the opset or the target lacks it.

Each file adds its family to the one table.
"""

from fx2onnx.passes.expansions import (  # noqa: F401
    elementwise,
    empty,
    exactness,
    float_functions,
    fourier,
    limits,
    lists,
    loops,
    nn,
    quantization,
    recurrent,
    resizing,
    sampling,
    scatter,
    shapes,
)
from fx2onnx.passes.expansions.table import EXPANSIONS, Expansion, apply_expansions, unsupported_nodes

__all__ = ["EXPANSIONS", "Expansion", "apply_expansions", "unsupported_nodes"]
