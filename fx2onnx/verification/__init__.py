"""Compares an exported graph with eager PyTorch, on the examples and at other sizes."""

from fx2onnx.verification.verifier import CheckedCall, Report, verify

__all__ = ["CheckedCall", "Report", "verify"]
