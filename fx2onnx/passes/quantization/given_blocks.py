"""Gives ONNX Runtime's MatMulNBits the 4-bit weights that a model came with."""

import functools

import numpy as np
import onnx_ir as ir
import torch

from fx2onnx.builder import Builder, DType, Value, inputs_of
from fx2onnx.builder.metadata import WEIGHT_NAME
from fx2onnx.core.onnx_graph import attribute, attributes_of
from fx2onnx.passes.quantization.block_operators import CONTRIB, ContribMatrix, StoredMatrix
from fx2onnx.passes.rewriter.driver import Rules
from fx2onnx.passes.rewriter.matching import is_used_once, operand, produced_by
from fx2onnx.targets.quantized_forms import BLOCK_SIZES

rules = Rules()


class _ExactMatrix(ContribMatrix):
    accuracy_level = 1  # the input stays float32, as in PyTorch


@rules.rewrites("Gemm")
def multiply_blocks(g: Builder, node: ir.Node) -> Value | None:
    """Spares dequantizing the whole weight in every run."""
    x, weight, bias = *inputs_of(node)[:2], operand(node, 2)
    dequantize = produced_by(weight, "DequantizeLinear") if CONTRIB in g.target.domains else None
    if dequantize is None or not is_used_once(weight) or attributes_of(node) != {"transB": 1}:
        return None
    (levels, scale), block = inputs_of(dequantize)[:2], attribute(dequantize, "block_size")
    if levels.dtype not in (DType.INT4, DType.UINT4) or block not in BLOCK_SIZES or x.dtype != DType.FLOAT:
        return None
    if attribute(dequantize, "axis", 1) != 1 or any(
        part.const_value is None for part in inputs_of(dequantize)
    ):
        return None
    shift, zero, scales = 8 * (levels.dtype == DType.INT4), operand(dequantize, 2), scale.const_value
    assert scales is not None
    zeros = np.zeros(scales.shape.numpy(), np.int8) if zero is None else zero.const_value
    rows, columns = map(int, levels.dims)
    stored = StoredMatrix(
        *(rows, columns, 4, block, DType.FLOAT),
        codes=functools.partial(_unsigned, levels.const_value, shift),
        scales=lambda: torch.tensor(scales.numpy()),
        zeros=functools.partial(_unsigned, zeros, shift),
    )
    product = _ExactMatrix(g, stored, WEIGHT_NAME.of(levels), x.dtype).product(x)
    return product if bias is None else product + bias


def _unsigned(numbers: np.ndarray | ir.TensorProtocol | None, shift: int) -> torch.Tensor:
    return torch.from_numpy(np.asarray(numbers).astype(np.int8) + np.int8(shift)).byte()
