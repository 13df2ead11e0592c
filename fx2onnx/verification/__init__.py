"""Compares an exported graph with eager PyTorch, and finds where and why they diverge."""

from fx2onnx.verification.by_default import verify_briefly, verify_loading
from fx2onnx.verification.checker import CannotLoad
from fx2onnx.verification.diagnosis.records import Diagnosis
from fx2onnx.verification.files import load_graph, verify_file
from fx2onnx.verification.report import CheckedCall, Report
from fx2onnx.verification.verifier import verify

__all__ = [
    "CannotLoad",
    "CheckedCall",
    "Diagnosis",
    "Report",
    "load_graph",
    "verify",
    "verify_briefly",
    "verify_file",
    "verify_loading",
]
