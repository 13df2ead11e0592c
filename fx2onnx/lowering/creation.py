"""Operators that make tensors from sizes and numbers."""

import torch

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.lowering.registry import lowers
from fx2onnx.symbolic import Number

aten = torch.ops.aten


@lowers(aten.scalar_tensor)
def scalar_tensor(g: Builder, number: Number, *, dtype: DType | None) -> Value:
    return g.value(number, g.result.dtype)
