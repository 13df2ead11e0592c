"""Between torch's dtypes and ONNX's."""

import functools
from typing import TypeAlias

import torch
from onnx_ir import DataType
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype

from fx2onnx.core.errors import Refusal

DType: TypeAlias = DataType

__all__ = ["FLOAT8_DTYPES", "DType", "name_of_dtype", "onnx_dtype", "to_torch_dtype"]

FLOAT8_DTYPES = frozenset(dtype for dtype in DType if dtype.name.startswith("FLOAT8"))


def name_of_dtype(dtype: DType) -> str:
    """The name that messages use, which is torch's for the usual dtypes."""
    return {DType.FLOAT: "float32", DType.DOUBLE: "float64"}.get(dtype, dtype.name.lower())


@functools.cache
def onnx_dtype(dtype: torch.dtype) -> DataType:
    """The ONNX dtype for torch's. For a complex dtype, that of its parts."""
    try:
        return from_torch_dtype(dtype.to_real() if dtype.is_complex else dtype)
    except TypeError:
        raise Refusal(f"ONNX has no {dtype}. Use another dtype.") from None
