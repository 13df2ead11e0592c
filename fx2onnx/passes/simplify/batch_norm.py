"""Folds BatchNorm, as an operator or spelt out in arithmetic, into the layer before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, origin_of
from fx2onnx.builder.metadata import WEIGHT_NAME, MetaKey
from fx2onnx.core.dtypes import to_torch_dtype
from fx2onnx.core.onnx_graph import attribute, attributes_of
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.rewriter.driver import Rules, emit_like
from fx2onnx.passes.rewriter.matching import (
    first_input,
    is_rewritable,
    is_used_once,
    operand,
    produced_by,
    result_of,
)
from fx2onnx.passes.simplify.constant_folding import lazy_weight

rules = Rules()

_SCALES, _SHIFTS = {"BatchNormalization", "Mul", "Div"}, {"BatchNormalization", "Add", "Sub"}
_STEPS = sorted(_SCALES | _SHIFTS)
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LARGEST_UNCHECKED_SCALE = 2**16  # a float32 weight that overflows by this is above 5e33 already
# On a weight: the fused weight and bias for each run of steps, or None where fusing is unsafe.
_FUSED = MetaKey[dict[Any, Any]]("fused")


@dataclass(frozen=True)
class _Step:
    """An operator that scales or shifts each channel by a constant."""

    op_type: str
    constants: tuple[Value, ...]
    epsilon: float = 0.0


@rules.rewrites(*_STEPS)
def fuse_batch_norm(g: Builder, node: ir.Node) -> Value | None:
    """Folds a run of scales and shifts into its layer, all at once so that the weight is rounded once."""
    result = result_of(node)
    if result.rank < 2 or (is_used_once(result) and _as_step(result.consumers()[0])):
        return None
    steps: list[_Step] = []
    nodes: list[ir.Node] = []
    layer: ir.Node | None = node
    while layer is not None and (found := _as_step(layer)):
        x, step = found
        steps.append(step)
        nodes.append(layer)
        layer = produced_by(x, *_STEPS, *_LAYERS) if is_used_once(x) else None
    kinds = {step.op_type for step in steps}
    if layer is None or not (kinds & _SCALES and kinds & _SHIFTS) or not _can_absorb(layer):
        return None
    if _dequantizer(layer) and not g.supports("DequantizeLinear", version=13):  # which gave it an axis
        return None

    # A layer that is called twice gets one fused weight.
    fused = _FUSED.setdefault(inputs_of(layer)[1], {})
    settings = (layer.op_type, *(attribute(layer, name) for name in ("group", "transB", "beta")))
    key = (settings, operand(layer, 2), *steps)
    if key not in fused:
        is_safe = _stays_in_range(layer, steps[::-1])
        fused[key] = _fused_parameters(g, layer, steps[::-1]) if is_safe else None
    if fused[key] is None:
        return _in_float32(g, result_of(layer), nodes[::-1]) if result.dtype.bitwidth == 16 else None
    g.origin = origin_of(layer)
    attributes = {name: value for name, value in attributes_of(layer).items() if name != "beta"}
    op_type, (weight, bias) = "Gemm" if layer.op_type == "MatMul" else layer.op_type, fused[key]
    if dequantize := _dequantizer(layer):
        levels, _, zero = inputs_of(dequantize)
        zeros = g.constant(np.broadcast_to(zero.const_value.numpy(), weight.dims))  # type: ignore[union-attr]
        weight = g.DequantizeLinear(levels, weight, zeros, axis=0, outputs=result_of(dequantize).typed)
    return g.op(op_type, inputs_of(layer)[0], weight, bias, outputs=result.typed, **attributes)


@rules.rewrites("BatchNormalization")
def flatten_before_product(g: Builder, node: ir.Node) -> Value | None:
    """Moves the flattening of tokens ahead of a linear layer, so that the BatchNorm after it can fold."""
    flat, *statistics = inputs_of(node)
    reshape = produced_by(flat, "Flatten", "Reshape")
    if reshape is None or flat.rank != 2 or not is_used_once(flat) or not _as_step(node):
        return None
    tokens, bias = first_input(reshape), None
    if (add := produced_by(tokens, "Add")) and is_used_once(tokens):
        tokens, bias = inputs_of(add)
    layer = produced_by(tokens, "MatMul")
    if layer is None or not is_used_once(tokens) or tokens.dims[-1:] != flat.dims[1:]:
        return None
    x, weight = inputs_of(layer)
    if (
        not weight.is_weight
        or weight.rank != 2
        or not (bias is None or (bias.is_weight and bias.dims == flat.dims[1:]))
    ):
        return None
    g.origin = origin_of(layer)
    product = g.MatMul(g.reshape(x, [flat.dims[0], x.dims[-1]]), weight, outputs=flat.typed)
    product = product if bias is None else g.Add(product, bias, outputs=flat.typed)
    g.origin = origin_of(node)
    return emit_like(g, node, product, *statistics)


def _in_float32(g: Builder, x: Value, nodes: Sequence[ir.Node]) -> Value:
    """The steps behind a cast, which keeps ONNX Runtime from folding them into 16 bits when it loads."""
    narrow, wide = x.dtype, g.cast(x, DType.FLOAT)
    for node in nodes:
        inputs = [wide if value is x else g.cast(value, DType.FLOAT) for value in inputs_of(node)]
        x, wide = result_of(node), emit_like(g, node, *inputs, outputs=wide.typed)
    return g.cast(wide, narrow)


def _as_step(node: ir.Node) -> tuple[Value, _Step] | None:
    """The node's input and the step applied to it, if the node scales or shifts each channel."""
    if node.op_type not in _STEPS or not is_rewritable(node):
        return None
    x, *constants = inputs_of(node)
    if node.op_type == "BatchNormalization":
        if (
            attribute(node, "training_mode")
            or len(node.outputs) > 1
            or any(c.const_value is None for c in constants)
        ):
            return None
        return x, _Step(node.op_type, tuple(constants), attribute(node, "epsilon", 1e-5))
    other = constants[0]
    if node.op_type in ("Add", "Mul") and x.is_weight:
        x, other = other, x
    # Literals stay: a bias would absorb a tiny one, and an infinite one would turn the sum into NaN.
    if not other.is_weight or not 2 <= x.rank >= other.rank:
        return None
    is_per_channel = (1,) * (x.rank - other.rank) + other.dims == (1, x.dims[1], *[1] * (x.rank - 2))
    return (x, _Step(node.op_type, (other,))) if is_per_channel else None


def _dequantizer(layer: ir.Node) -> ir.Node | None:
    """The DequantizeLinear of a convolution's weight, if it has one scale, or one for each channel."""
    node = produced_by(inputs_of(layer)[1], "DequantizeLinear") if layer.op_type == "Conv" else None
    if node is None or len(node.inputs) < 3 or any(x.const_value is None for x in inputs_of(node)):
        return None
    scale = inputs_of(node)[1]
    return node if scale.rank == 0 or (scale.rank == 1 and attribute(node, "axis") == 0) else None


def _scalable(layer: ir.Node) -> Value:
    """What takes the factor of each channel: the layer's weight, or an integer weight's scale."""
    return inputs_of(_dequantizer(layer) or layer)[1]


def _can_absorb(layer: ir.Node) -> bool:
    if layer.op_type not in _LAYERS:
        return False
    x, weight, bias = inputs_of(layer)[0], _scalable(layer), operand(layer, 2)
    if weight.const_value is None or (bias is not None and bias.const_value is None):
        return False
    # Beyond two axes, a product's features are last and BatchNorm's channels are not.
    if layer.op_type == "MatMul" and (x.rank, weight.rank) != (2, 2):
        return False
    is_tied = any(consumer.op_type != layer.op_type for consumer in inputs_of(layer)[1].consumers())
    return weight.dtype.is_floating_point() and is_static(result_of(layer).dims[1]) and not is_tied


def _stays_in_range(layer: ir.Node, steps: Sequence[_Step]) -> bool:
    """Whether the fused parameters are finite, and no channel of a 16-bit weight underflows.

    With an infinite scale, as for a deviation of 0, the products of one sum have both signs and give NaN.
    """
    weight, bias = _scalable(layer), operand(layer, 2)
    op_type, attributes, channels = layer.op_type, attributes_of(layer), int(result_of(layer).dims[1])
    limits = torch.finfo(to_torch_dtype(weight.dtype))
    try:
        with np.errstate(all="ignore"):
            scale, shift = _scale_and_shift(steps, channels)
            old = 0.0 if bias is None else _read(bias, np.float64) * attributes.get("beta", 1.0)
            is_finite = np.abs(scale) <= max(limits.max, np.finfo(np.float32).max)
            if not (is_finite.all() and (np.abs(old * scale + shift) <= limits.max).all()):
                return False
            if _dequantizer(layer):  # runtimes want its scales positive
                return bool(((scale > 0) & (scale <= _LARGEST_UNCHECKED_SCALE)).all())
            if limits.bits > 16 and (np.abs(scale) <= _LARGEST_UNCHECKED_SCALE).all():
                return True  # without reading the weight
            peaks = _channel_peaks(_read(weight, np.float32), op_type, attributes) * np.abs(scale)
    except ValueError:  # a weight on the meta device, which cannot be saved either
        return True
    underflows = (peaks > 0) & (peaks < limits.tiny) & (np.abs(scale) < 1)
    return bool((peaks <= limits.max).all() and (limits.bits > 16 or not underflows.any()))


def _channel_peaks(weight: np.ndarray, op_type: str, attributes: dict[str, Any]) -> np.ndarray:
    """The largest magnitude among the weights of each output channel."""
    sizes = np.abs(weight)
    if op_type == "ConvTranspose":
        groups = attributes.get("group", 1)
        grouped = sizes.reshape(groups, len(sizes) // groups, sizes.shape[1], -1)
        return grouped.max((1, 3), initial=0).ravel()
    is_outputs_first = op_type == "Conv" or attributes.get("transB")
    return sizes.max(tuple(range(1, sizes.ndim)) if is_outputs_first else 0, initial=0)


def _fused_parameters(g: Builder, layer: ir.Node, steps: Sequence[_Step]) -> tuple[Value, Value]:
    weight, bias = _scalable(layer), operand(layer, 2)
    op_type, attributes, channels = layer.op_type, attributes_of(layer), int(result_of(layer).dims[1])

    def fused_weight() -> np.ndarray:
        scale, _ = _scale_and_shift(steps, channels)
        return _scaled(_read(weight, np.float32), scale, op_type, attributes).astype(
            weight.dtype.numpy(), copy=False
        )

    def fused_bias() -> np.ndarray:
        scale, shift = _scale_and_shift(steps, channels)
        old = 0.0 if bias is None else _read(bias, np.float64) * attributes.get("beta", 1.0)
        return (old * scale + shift).astype(weight.dtype.numpy())

    stored = first_input(dequantize) if (dequantize := _dequantizer(layer)) else weight
    name = WEIGHT_NAME.get(stored) or f"{origin_of(layer).step}.weight"
    sibling, typed = name.removesuffix("weight") + "bias", weight.typed
    if dequantize:
        name, typed = f"{name}_scale", Type(weight.dtype, (channels,))
    bias_name = sibling if bias is None else WEIGHT_NAME.get(bias) or sibling
    bias_type = Type(weight.dtype, (channels,))
    if bias is not None:
        bias_type = replace(bias_type, dims=(*bias.dims[:-1], channels))
    return lazy_weight(g, fused_weight, typed, name), lazy_weight(g, fused_bias, bias_type, bias_name)


def _scale_and_shift(steps: Sequence[_Step], channels: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps together, as `x * scale + shift`."""
    scale, shift = np.ones(channels), np.zeros(channels)
    for step in steps:
        first, *others = (_read(constant, np.float64).ravel() for constant in step.constants)
        if step.op_type == "BatchNormalization":
            offset, mean, variance = others
            factor = first / np.sqrt(variance + step.epsilon)
            scale, shift = scale * factor, (shift - mean) * factor + offset
        elif step.op_type in _SCALES:
            factor = first if step.op_type == "Mul" else 1 / first
            scale, shift = scale * factor, shift * factor
        else:
            shift = shift + first if step.op_type == "Add" else shift - first
    return scale, shift


def _scaled(weight: np.ndarray, scale: np.ndarray, op_type: str, attributes: dict[str, Any]) -> np.ndarray:
    """The weight with each output channel scaled."""
    scale = scale.astype(weight.dtype)
    if op_type == "ConvTranspose":  # [inputs, outputs of one group, *kernel]
        groups = attributes.get("group", 1)
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    if op_type == "Conv" or attributes.get("transB"):
        return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    return weight * scale


def _read(constant: Value, at_least: type) -> np.ndarray:
    assert constant.const_value is not None
    array = constant.const_value.numpy()
    return array if array.dtype == np.float64 else array.astype(at_least, copy=False)
