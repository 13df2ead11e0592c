"""The lowerings from aten to ONNX, one file for each family of operators."""

import importlib
import pkgutil

from fx2onnx.lowering.registry import LOWERINGS, Lowering, Promote

__all__ = ["LOWERINGS", "Lowering", "Promote"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
