"""What each runtime supports, as data."""

from dataclasses import replace

import onnx_ir as ir

from fx2onnx.core.errors import InputError
from fx2onnx.targets.onnxruntime import ONNXRUNTIME, PORTABLE
from fx2onnx.targets.openvino import OPENVINO
from fx2onnx.targets.target import OPSETS, Target
from fx2onnx.targets.tensorrt import TENSORRT
from fx2onnx.targets.tract import TRACT
from fx2onnx.targets.web import WEB

__all__ = ["OPSETS", "PORTABLE", "TARGETS", "TARGET_KEY", "Target", "target_named", "target_of"]

TARGETS = {target.name: target for target in (PORTABLE, ONNXRUNTIME, OPENVINO, TENSORRT, WEB, TRACT)}
TARGET_KEY = "fx2onnx.target"  # in a model's metadata


def target_named(name: str, native_dtypes: bool = False) -> Target:
    """The target that the options `target` and `native_dtypes` ask for."""
    if not isinstance(name, (str, Target)) or name not in TARGETS:
        raise InputError(f"There is no target {name!r}. Use one of {', '.join(map(repr, TARGETS))}.")
    return replace(TARGETS[name], native_dtypes=native_dtypes)


def target_of(model: ir.Model) -> Target:
    """The target that a model was exported for. Another exporter's counts as portable."""
    return TARGETS.get(model.metadata_props.get(TARGET_KEY, ""), PORTABLE)
