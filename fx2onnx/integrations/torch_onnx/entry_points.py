"""Where `torch.onnx.export` and its two exporters can be reached from."""

import importlib
from types import ModuleType
from typing import NamedTuple

import torch


class EntryPoint(NamedTuple):
    """A module attribute through which an export can start."""

    module: ModuleType
    name: str
    dynamo: bool | None  # which exporter it is; None if the call says


def entry_points() -> list[EntryPoint]:
    """The functions to patch.

    The inner ones catch a caller that did `from torch.onnx import export` before the patch.
    """
    inner = "torch.onnx._internal"
    script_exporter = importlib.import_module(f"{inner}.torchscript_exporter.utils")
    return [
        EntryPoint(torch.onnx, "export", None),
        EntryPoint(importlib.import_module(f"{inner}.exporter._compat"), "export_compat", True),
        EntryPoint(script_exporter, "export", False),
        # Until someone imports this module, `torch.onnx.utils` is the one above.
        EntryPoint(_public_utilities(), "export", False),
    ]


def _public_utilities() -> ModuleType:
    attribute = torch.onnx.utils
    try:
        return importlib.import_module("torch.onnx.utils")
    finally:
        torch.onnx.utils = attribute
