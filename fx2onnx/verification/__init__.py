"""Compares an exported graph with eager PyTorch, and finds where and why they part."""

from fx2onnx.verification.diagnosis import Diagnosis
from fx2onnx.verification.files import load_graph, verify_file
from fx2onnx.verification.verifier import CheckedCall, Report, verify

__all__ = ["CheckedCall", "Diagnosis", "Report", "load_graph", "verify", "verify_file"]
