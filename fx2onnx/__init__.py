"""A PyTorch-to-ONNX exporter that is never silently wrong."""

import importlib
from typing import TYPE_CHECKING, Any

from fx2onnx.core.errors import (
    CaptureError,
    ExportError,
    ExportWarning,
    InputError,
    SaveError,
    UnsupportedError,
    VerificationError,
)
from fx2onnx.core.plugins import register_plugin as _register_plugin
from fx2onnx.core.version import __version__ as __version__

if TYPE_CHECKING:
    from fx2onnx.api.export import export
    from fx2onnx.api.program import Program
    from fx2onnx.explanation import explain
    from fx2onnx.integrations.pretrained import export_pretrained
    from fx2onnx.integrations.torch_onnx import torch_onnx_backend
    from fx2onnx.passes.quantization.settings import Quantization

__all__ = [
    "CaptureError",
    "ExportError",
    "ExportWarning",
    "InputError",
    "Program",
    "Quantization",
    "SaveError",
    "UnsupportedError",
    "VerificationError",
    "explain",
    "export",
    "export_pretrained",
    "torch_onnx_backend",
]

_register_plugin("fx2onnx.integrations.transformers.plugin", once_imported="transformers.cache_utils")
_register_plugin("fx2onnx.integrations.einx.plugin", once_imported="einx._src.frontend.ops")

# Loaded on first use, so that `fx2onnx --help` does not wait for torch.
_HOME_OF = {
    "Program": "fx2onnx.api.program",
    "Quantization": "fx2onnx.passes.quantization.settings",
    "explain": "fx2onnx.explanation",
    "export": "fx2onnx.api.export",
    "export_pretrained": "fx2onnx.integrations.pretrained",
    "torch_onnx_backend": "fx2onnx.integrations.torch_onnx",
}


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'fx2onnx' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOME_OF[name]), name)
