"""Runs an ONNX model."""
