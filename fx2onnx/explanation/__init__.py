"""What a model computes, from its source lines down to kernels and ONNX nodes, and what that costs."""

from fx2onnx.explanation.explainer import explain
from fx2onnx.explanation.result import Explanation

__all__ = ["Explanation", "explain"]
