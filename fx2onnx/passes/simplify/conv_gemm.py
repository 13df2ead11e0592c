"""Lets Conv, Gemm and MatMul do the work of their neighbours."""

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, Value, inputs_of, origin_of
from fx2onnx.builder.shape_inference import broadcast_dims
from fx2onnx.core.onnx_graph import attribute, attributes_of
from fx2onnx.passes.rewriter.driver import Rules, emit_like
from fx2onnx.passes.rewriter.matching import (
    first_input,
    integers,
    is_filled_with,
    is_used_once,
    operand,
    produced_by,
    result_of,
)
from fx2onnx.passes.simplify.layout import perm_of

rules = Rules()


@rules.rewrites("Conv")
def pad_in_conv(g: Builder, node: ir.Node) -> Value | None:
    """Moves zero padding into Conv's `pads`."""
    x, *parameters = inputs_of(node)
    pad = produced_by(x, "Pad")
    if (
        pad is None
        or attribute(pad, "mode", "constant") != "constant"
        or attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    ):
        return None
    amounts, fill, axes = integers(operand(pad, 1)), operand(pad, 2), operand(pad, 3)
    padded = list(range(x.rank)) if axes is None else integers(axes)
    if not amounts or not padded or min(amounts) < 0 or not (fill is None or is_filled_with(fill, 0)):
        return None
    before, after = [0] * x.rank, [0] * x.rank
    for axis, first, last in zip(padded, amounts, amounts[len(padded) :]):
        before[axis], after[axis] = first, last
    if any(before[:2] + after[:2]) or _has_non_finite_elements(parameters[0]):
        return None
    added = before[2:] + after[2:]
    pads = [a + b for a, b in zip(added, attribute(node, "pads", [0] * len(added)))]
    return emit_like(g, node, first_input(pad), *parameters, pads=pads)


@rules.rewrites("Gemm", "MatMul")
def transpose_in_gemm(g: Builder, node: ir.Node) -> Value | None:
    """Moves the transpose of a matrix into Gemm's `transA` or `transB`."""
    if not _is_matrix_product(node):
        return None
    inputs, flags = list(inputs_of(node)), {}
    for index, flag in enumerate(("transA", "transB")):
        transpose = produced_by(inputs[index], "Transpose")
        if transpose is not None and perm_of(transpose) == [1, 0]:
            inputs[index], flags[flag] = first_input(transpose), int(not attribute(node, flag))
    return _gemm(g, node, inputs, **flags) if flags else None


@rules.rewrites("Add")
def bias_in_gemm(g: Builder, node: ir.Node) -> Value | None:
    """Moves a weight that is added to a matrix product into Gemm's bias."""
    a, b = inputs_of(node)
    for product, bias in (a, b), (b, a):
        layer = produced_by(product, "Gemm", "MatMul")
        if (
            layer is None
            or len(layer.inputs) > 2
            or not _is_matrix_product(layer)
            or not is_used_once(product)
        ):
            continue
        # Gemm may start its sum from the bias, which would absorb a tiny literal.
        if (
            bias.is_weight
            and tuple(broadcast_dims(product.dims, bias.dims)) == product.dims == result_of(node).dims
        ):
            g.origin = origin_of(layer)
            return _gemm(g, layer, [*inputs_of(layer), bias], beta=None)
    return None


@rules.rewrites("MatMul")
def broadcast_in_matmul(g: Builder, node: ir.Node) -> Value | None:
    """Drops an Expand of leading axes, which MatMul broadcasts by itself."""
    for index, value in enumerate(inputs_of(node)):
        if (expand := produced_by(value, "Expand")) is None:
            continue
        inputs = list(inputs_of(node))
        inputs[index] = small = first_input(expand)
        if min(x.rank for x in inputs) < 2 or small.dims[-2:] != value.dims[-2:]:
            continue
        if tuple(broadcast_dims(*(x.dims[:-2] for x in inputs))) == result_of(node).dims[:-2]:
            return emit_like(g, node, *inputs)
    return None


def _has_non_finite_elements(weight: Value) -> bool:
    """Whether the weight has inf or NaN. Times a padded zero that is NaN, but Conv may skip its padding."""
    try:
        return weight.const_value is not None and not np.isfinite(weight.const_value.numpy()).all()
    except ValueError:  # a weight on the meta device
        return False


def _is_matrix_product(node: ir.Node) -> bool:
    a, b = inputs_of(node)[:2]
    return a.rank == b.rank == 2 and a.dtype.is_floating_point()


def _gemm(g: Builder, like: ir.Node, inputs: list[Value], **changes: int | None) -> Value:
    return g.Gemm(*inputs, outputs=result_of(like).typed, **(attributes_of(like) | changes))
