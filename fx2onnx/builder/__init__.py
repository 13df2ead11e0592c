"""Emits typed ONNX nodes. Knows nothing of fx."""

from fx2onnx.builder.builder import Builder
from fx2onnx.builder.emitter import Origin, empty_model, origin_of
from fx2onnx.builder.values import Operand, Type, Value, inputs_of, outputs_of
from fx2onnx.core.dtypes import DType

__all__ = [
    "Builder",
    "DType",
    "Operand",
    "Origin",
    "Type",
    "Value",
    "empty_model",
    "inputs_of",
    "origin_of",
    "outputs_of",
]
