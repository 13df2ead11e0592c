"""Keeps the weights of a model that came quantized as integers, behind a DequantizeLinear."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of
from fx2onnx.builder.metadata import WEIGHT_NAME
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.passes.rewriter.driver import Rules, emitting_before, replace_node
from fx2onnx.passes.rewriter.matching import first_input, is_used_once, produced_by, result_of
from fx2onnx.passes.simplify.constant_folding import can_evaluate, evaluator_of, lazy_weight

rules = Rules()

BLOCKS_SINCE = 21  # the opset that gave DequantizeLinear blocks and 4-bit types
_MOST_STEPS = 64  # from a weight to its levels
_BYTES = (DType.INT8, DType.UINT8)


def fold_fake_quantization(g: Builder) -> None:
    """Stores the levels of each weight that the model rounds in every call, as fake quantizers do."""
    for node in [node for node in g.model.graph.all_nodes() if _rounds(node)]:
        steps = _steps_from_weights(node) if node.graph is not None else []
        weights = [x for step in [*steps, node] for x in inputs_of(step) if x is not None and x.is_weight]
        if not weights or not all(x is None or _is_constant(x, steps) for x in inputs_of(node)):
            continue
        weight = max(weights, key=lambda x: math.prod(x.dims))
        name, size = WEIGHT_NAME.of(weight), math.prod(weight.dims)
        for step in steps:  # each by itself, since others may read it too
            evaluate, typed = evaluator_of(step), result_of(step).typed
            is_small = math.prod(typed.dims) < size
            read = functools.partial(lambda results: results()[0], evaluate)
            folded = lazy_weight(g, functools.cache(read) if is_small else read, typed, f"{name}_scale")
            with emitting_before(g, step):
                replace_node(g, step, [folded], "fold_fake_quantization")
        with emitting_before(g, node):
            levels = (_quantized if node.op_type == "QuantizeLinear" else _clipped)(g, node, name)
            if levels is not None:
                replace_node(g, node, [levels], "fold_fake_quantization")


def _rounds(node: ir.Node) -> bool:
    """Whether this is a QuantizeLinear, or the Clip that ends one spelt out."""
    if node.domain or node.op_type not in ("QuantizeLinear", "Clip") or len(node.inputs) < 3:
        return False
    if node.op_type == "QuantizeLinear":
        return result_of(node).dtype in _BYTES and not attribute(node, "block_size")
    shift = produced_by(first_input(node), "Add")
    return produced_by(first_input(shift or node), "Round") is not None


def _steps_from_weights(node: ir.Node) -> list[ir.Node]:
    """The nodes that compute the node's inputs from constants, in order. None, if anything else goes in."""
    steps: dict[ir.Node, None] = {}
    waiting, visits = [node], 0
    while waiting:
        sources = (x.producer() for x in inputs_of(waiting[-1]) if x is not None and x.const_value is None)
        if not (missing := [source for source in sources if source not in steps]):
            steps[waiting.pop()] = None
            continue
        source, visits = missing[0], visits + 1
        if source is None or len(source.outputs) > 1 or visits > _MOST_STEPS or not can_evaluate(source):
            return []
        waiting.append(source)
    return list(steps)[:-1]


def _is_constant(x: Value, steps: list[ir.Node]) -> bool:
    return x.const_value is not None or x.producer() in steps


def _quantized(g: Builder, node: ir.Node, name: str) -> Value:
    x, scale, zero = (value.const_value for value in inputs_of(node))
    typed, axis = result_of(node).typed, attribute(node, "axis", 1)
    limits, shape = (
        np.iinfo(typed.dtype.numpy()),
        [-1 if i == axis % max(typed.rank, 1) else 1 for i in range(typed.rank)],
    )

    def compute() -> np.ndarray:
        assert x is not None and scale is not None and zero is not None
        # Torch multiplies, and a symmetric grid puts the largest weight halfway between two levels.
        levels = np.rint(x.numpy() * (1 / scale.numpy().reshape(shape))) + zero.numpy().reshape(shape)
        return np.asarray(levels.clip(limits.min, limits.max), limits.dtype)

    return lazy_weight(g, compute, typed, name)


def _clipped(g: Builder, node: ir.Node, name: str) -> Value | None:
    evaluate, typed = evaluator_of(node), result_of(node).typed
    levels = _read(lazy_weight(g, lambda: evaluate()[0], typed, name))
    dtype = next((d for d in _BYTES if _fits(levels, np.iinfo(d.numpy()).min, np.iinfo(d.numpy()).max)), None)
    if dtype is None or not typed.dtype.is_floating_point():
        return None
    stored = lazy_weight(g, lambda: evaluate()[0].astype(dtype.numpy()), replace(typed, dtype=dtype), name)
    return g.cast(stored, typed.dtype)


def _read(constant: Value | None) -> np.ndarray | None:
    try:
        return None if constant is None or constant.const_value is None else constant.const_value.numpy()
    except ValueError:  # a weight on the meta device
        return None


def _fits(numbers: np.ndarray | None, low: int, high: int) -> bool:
    """Whether all are whole, and within these bounds."""
    return numbers is not None and bool(((low <= numbers) & (numbers <= high) & (numbers % 1 == 0)).all())


class _Affine(NamedTuple):
    """`(levels - zero) * scale`, of constants."""

    levels: Value
    scale: Value
    zero: Value | None


def _widened(x: Value) -> Value | None:
    """The 8-bit weight that x is as float32."""
    cast = produced_by(x, "Cast")
    is_match = (
        cast and x.dtype == DType.FLOAT and first_input(cast).is_weight and first_input(cast).dtype in _BYTES
    )
    return first_input(cast) if cast and is_match else None


def _affine(product: Value) -> _Affine | None:
    if (mul := produced_by(product, "Mul")) is None:
        return None
    (x, scale), zero = inputs_of(mul), None
    if sub := produced_by(x, "Sub"):
        x, zero = inputs_of(sub)
        zero = _widened(zero) or zero
    levels = _widened(x)
    if levels is None or scale.const_value is None or levels.dims != product.dims:
        return None
    limits = np.iinfo(levels.dtype.numpy())
    if zero is not None and not (zero.dims == scale.dims and _fits(_read(zero), limits.min, limits.max)):
        return None
    return _Affine(levels, scale, zero)


@rules.rewrites("Mul")
def dequantize_channels(g: Builder, node: ir.Node) -> Value | None:
    """Replaces the arithmetic that scales each channel of an integer weight, before a product or after it."""
    x, scale = inputs_of(node)
    layer = produced_by(x, "MatMul") if is_used_once(x) else None
    if layer and (levels := _widened(inputs_of(layer)[1])) and levels.rank == 2 and scale.is_weight:
        if levels.use_count > 1:  # a second layout would be a second copy
            return None
        if scale.dims not in ((), (1,), levels.dims[1:]):
            return None
        return _product(g, first_input(layer), levels, scale, result_of(node).typed)
    return _per_axis(g, affine) if (affine := _affine(result_of(node))) else None


def _product(g: Builder, x: Value, levels: Value, scale: Value, typed: Type) -> Value | None:
    if not g.supports("DequantizeLinear", version=13):
        return None
    stored = levels.const_value
    assert stored is not None
    transposed = Type(levels.dtype, levels.dims[::-1])
    levels = lazy_weight(g, lambda: stored.numpy().T, transposed, WEIGHT_NAME.of(levels))
    weight = _per_axis(g, _Affine(levels, converted(g, scale, DType.FLOAT, [math.prod(scale.dims), 1]), None))
    return weight and _gemm(g, x, weight, typed)


@rules.rewrites("MatMul")
def dequantized_gemm(g: Builder, node: ir.Node) -> Value | None:
    """Spares a transpose of the dequantized weight in every run, if the input is not quantized."""
    x, transpose = first_input(node), produced_by(inputs_of(node)[1], "Transpose")
    dequantize = transpose and produced_by(first_input(transpose), "DequantizeLinear")
    if dequantize is None or produced_by(x, "DequantizeLinear") or not first_input(dequantize).is_weight:
        return None
    weight = result_of(dequantize)
    return _gemm(g, x, weight, result_of(node).typed) if weight.rank == 2 else None


def _gemm(g: Builder, x: Value, weight: Value, typed: Type) -> Value:
    """`x @ weight.T`. For a MatMul, ONNX Runtime would round x to 8 bits unasked."""
    rows = g.reshape(x, [math.prod(x.dims[:-1]), x.dims[-1]])
    return g.reshape(g.Gemm(rows, weight, transB=1), typed.dims)


def _per_axis(g: Builder, affine: _Affine) -> Value | None:
    levels, scale, zero = affine
    axes = [axis for axis, size in enumerate(scale.dims, levels.rank - scale.rank) if size != 1]
    if len(axes) > 1 or not g.supports("DequantizeLinear", version=13):
        return None
    dims = [levels.dims[axis] for axis in axes]
    operands = levels, converted(g, scale, DType.FLOAT, dims), zero and converted(g, zero, levels.dtype, dims)
    return g.DequantizeLinear(
        *operands, axis=axes[0] if axes else None, outputs=Type(DType.FLOAT, levels.dims)
    )


@rules.rewrites("Reshape", "Flatten")
def dequantize_blocks(g: Builder, node: ir.Node) -> Value | None:
    """Replaces the arithmetic that scales blocks within each row of a matrix. What fits in 4 bits gets 4."""
    blocked, typed = first_input(node), result_of(node).typed
    if blocked.rank != 3 or (affine := _affine(blocked)) is None:
        return None
    (levels, scale, zero), (rows, blocks, length) = affine, blocked.dims
    if typed.dims != (rows, blocks * length) or scale.dims != (rows, blocks, 1):
        return None
    if not g.supports("DequantizeLinear", version=BLOCKS_SINCE):
        g.better_opset = BLOCKS_SINCE
        return None
    narrow, low = (DType.INT4, -8) if levels.dtype == DType.INT8 else (DType.UINT4, 0)
    dtype = narrow if all(_fits(_read(x), low, low + 15) for x in (levels, zero) if x) else levels.dtype
    zero = None if zero is None or _fits(_read(zero), 0, 0) else converted(g, zero, dtype, (rows, blocks))
    forms = g.target.quantized
    if dtype.bitwidth not in forms.bits_in_blocks or (forms.is_symmetric and (zero or dtype != DType.INT4)):
        return None
    operands = converted(g, levels, dtype, typed.dims), converted(g, scale, DType.FLOAT, (rows, blocks)), zero
    return g.DequantizeLinear(*operands, axis=1, block_size=length, outputs=typed)


def converted(
    g: Builder, constant: Value, dtype: DType, dims: Sequence[Any] | None = None, shift: int = 0
) -> Value:
    """The same numbers, less `shift`, in another dtype and shape."""
    tensor, shape = constant.const_value, constant.dims if dims is None else tuple(dims)
    assert tensor is not None

    def compute() -> np.ndarray:
        numbers = tensor.numpy().astype(np.int16) - shift if shift else tensor.numpy()
        return np.asarray(numbers).reshape(shape).astype(dtype.numpy())

    if not constant.is_weight and dtype.bitwidth >= 8:
        return g.constant(compute())
    return lazy_weight(g, compute, Type(dtype, shape), WEIGHT_NAME.get(constant) or "zero_point")
