"""Legalization for tract, which works out every size symbolically as it loads a file.

Where two sizes must agree, tract has to prove that they do, and its algebra is weak. So each size gets one
spelling (`forms`), operators that take sizes are rebuilt from those (`shapes`, `subgraphs`), and all other
arithmetic on sizes is hidden from tract as plain data (`walk`).
"""

from fx2onnx.passes.tract.declarations import declare_for_tract
from fx2onnx.passes.tract.walk import respell_sizes_for_tract

__all__ = ["declare_for_tract", "respell_sizes_for_tract"]
