"""The `_foreach_` operators, which apply another operator to each tensor of a list."""

import functools
from typing import Any

import torch

from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten

_NAMES = (
    "abs add clamp_max clamp_min div exp lerp log maximum minimum mul neg reciprocal sigmoid sqrt sub tanh"
)


def _each(name: str, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    function = getattr(torch, {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name))
    columns = [arg if isinstance(arg, (list, tuple)) else [arg] * len(tensors) for arg in args]
    return [function(*row, **kwargs) for row in zip(tensors, *columns)]


for _name in _NAMES.split():
    register_decomposition(getattr(aten, f"_foreach_{_name}"))(functools.partial(_each, _name))
