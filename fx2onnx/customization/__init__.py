"""What users add to an export: lowerings, ONNX Script translations, bodies to trace through, and passes."""

from fx2onnx.customization.extensions import Extensions, registered

__all__ = ["Extensions", "registered"]
