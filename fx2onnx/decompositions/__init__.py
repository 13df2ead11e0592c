"""Our decompositions and meta functions. Importing this package registers them.

A decomposition takes its operator's arguments as torch passes them, with trailing defaults left out. It may
write in place, return views, and use `capture.control_flow`. It cannot branch on a dynamic size: that
raises a `Refusal`, so use `statically_known_true`. Returning `NotImplemented` leaves the operator as it is.
`capture/tracer/dispatch.py` gives the order in which an operator's definitions are tried.
"""

import importlib
import pkgutil

from fx2onnx.capture.tracer.registry import COMPLEX_DECOMPOSITIONS, DECOMPOSITIONS

__all__ = ["COMPLEX_DECOMPOSITIONS", "DECOMPOSITIONS"]

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)
