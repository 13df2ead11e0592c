"""Passes that make a graph acceptable to ONNX and to the target."""
