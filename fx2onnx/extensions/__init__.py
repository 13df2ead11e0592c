"""What users add to an export: lowerings, ONNX Script translations, bodies to trace through, and passes."""

from fx2onnx.extensions.registry import Extensions, registered

__all__ = ["Extensions", "registered"]
