"""The libraries that only some pretrained models need, each an extra of the same name."""

import importlib
from types import ModuleType

from fx2onnx.core.errors import ExportError, Problem


def import_extra(name: str) -> ModuleType:
    """The library. Raises an error with a remedy if it cannot be imported."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        what = f"This needs {name}, which cannot be imported: {error}"
        raise ExportError.of(
            Problem(what, None, f"Install it with `pip install 'fx2onnx[{name}]'`.")
        ) from None
