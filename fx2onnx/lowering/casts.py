"""Conversions between dtypes."""

import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.lowering.registry import lowers

aten, prims = torch.ops.aten, torch.ops.prims


@lowers(aten.to, aten._to_copy, aten.type_as, prims.convert_element_type, prims.device_put)
def convert(g: Builder, x: Value, *target: object, **options: object) -> Value:
    """However the target is spelt, the traced result has its dtype, and nothing else exists in ONNX."""
    return g.cast(x, g.result.dtype)


@lowers(aten.copy.default)
def copy(g: Builder, x: Value, source: Value) -> Value:
    return g.expand(g.value(source, x.dtype), x.dims)
