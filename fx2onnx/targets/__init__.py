"""What each runtime supports, as data."""

from dataclasses import replace

from fx2onnx.core.errors import InputError
from fx2onnx.targets.onnxruntime import ONNXRUNTIME, PORTABLE
from fx2onnx.targets.target import OPSETS, Target

__all__ = ["OPSETS", "PORTABLE", "TARGETS", "Target", "target_named"]

TARGETS = {target.name: target for target in (PORTABLE, ONNXRUNTIME)}


def target_named(name: str, native_dtypes: bool = False) -> Target:
    """The target that the options `target` and `native_dtypes` ask for."""
    if not isinstance(name, (str, Target)) or name not in TARGETS:
        raise InputError(f"There is no target {name!r}. Use {' or '.join(map(repr, TARGETS))}.")
    return replace(TARGETS[name], native_dtypes=native_dtypes)
