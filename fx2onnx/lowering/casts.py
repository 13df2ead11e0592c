"""Conversions between dtypes."""

import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.core.errors import Refusal
from fx2onnx.core.symbolic import Number
from fx2onnx.lowering.registry import lowers

aten, prims = torch.ops.aten, torch.ops.prims

# Whether PyTorch turns a number that is too large for the dtype into the largest.
_SATURATES = {
    DType.FLOAT8E4M3FN: True,
    DType.FLOAT8E4M3FNUZ: False,
    DType.FLOAT8E5M2: False,
    DType.FLOAT8E5M2FNUZ: False,
}


@lowers(aten.to, aten._to_copy, aten.type_as, prims.convert_element_type, prims.device_put)
def convert(g: Builder, x: Value, *target: object, **options: object) -> Value:
    """However the target is spelt, the traced result has its dtype, and nothing else exists in ONNX."""
    dtype = g.result.dtype
    if dtype == x.dtype or dtype not in _SATURATES:
        return g.cast(x, dtype)
    if not g.supports("Cast", version=19):
        raise Refusal("ONNX has float8 from opset 19. Pass opset_version=19.")
    return g.Cast(x, to=dtype, saturate=_SATURATES[dtype], outputs=Type(dtype, x.dims))


@lowers(aten.copy.default)
def copy(g: Builder, x: Value, source: Value | Number) -> Value:
    return g.expand(convert(g, source) if isinstance(source, Value) else g.value(source, x.dtype), x.dims)
