"""Operators defined in PyTorch, in terms of others, and expanded while the model is traced.

A composite takes its operator's arguments as torch passes them, with trailing defaults left out. It may
write in place, return views, and use `capture.control_flow`. It cannot branch on a dynamic size: that
raises a `Refusal`, so ask `statically_known_true`. Returning `NotImplemented` leaves the operator as it is.
"""

import importlib
import pkgutil

from fx2onnx.capture.composites.registry import COMPLEX_COMPOSITES, COMPOSITES

__all__ = ["COMPLEX_COMPOSITES", "COMPOSITES"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
