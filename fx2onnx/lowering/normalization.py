"""Normalisations that leave their running statistics alone. The others are decompositions."""

from collections.abc import Sequence

import numpy as np
import torch

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.symbolic import Size, is_static, product
from fx2onnx.lowering.reducing import reduce
from fx2onnx.lowering.registry import Promote, lowers
from fx2onnx.lowering.spatial import along

aten = torch.ops.aten
Maybe = Value | None


def _alike(g: Builder, x: Value, *parameters: Maybe) -> list[Value]:
    """The input and parameters in one dtype. A 16-bit input with float32 parameters becomes float32."""
    mixed = any(p is not None and p.dtype != x.dtype for p in parameters)
    return [v and g.cast(v, DType.FLOAT if mixed else x.dtype) for v in (x, *parameters)]  # type: ignore[misc]


def _or_full(g: Builder, parameter: Maybe, dims: Sequence[Size], fill: float, dtype: DType) -> Value:
    return g.full(dims, fill, dtype) if parameter is None else parameter


def _statistics(g: Builder, x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value]:
    """The mean, and the reciprocal of the standard deviation."""
    x = x if x.dtype == DType.DOUBLE else g.cast(x, DType.FLOAT)
    mean = reduce(g, "ReduceMean", x, axes, keepdims=True)
    centred = x - mean
    return mean, g.Reciprocal(g.Sqrt(reduce(g, "ReduceMean", centred * centred, axes, keepdims=True) + eps))


def _scaled_by_channel(g: Builder, y: Value, weight: Maybe, bias: Maybe) -> Value:
    y = y if weight is None else y * along(g, weight, 1, y.rank)
    return y if bias is None else y + along(g, bias, 1, y.rank)


@lowers(aten.batch_norm)
def batch_norm(
    g: Builder,
    x: Value,
    weight: Maybe,
    bias: Maybe,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    if training:
        return NotImplemented
    x, weight, bias, mean, variance = _alike(g, x, weight, bias, mean, variance)
    weight, bias = _or_full(g, weight, mean.dims, 1, x.dtype), _or_full(g, bias, mean.dims, 0, x.dtype)
    return g.BatchNormalization(x, weight, bias, mean, variance, epsilon=float(eps), outputs=x.typed)


@lowers(aten.layer_norm)
def layer_norm(
    g: Builder, x: Value, shape: Sequence[Size], weight: Maybe, bias: Maybe, eps: float, cudnn: bool = True
) -> Value:
    if 0 in shape:
        return x
    x, weight, bias = _alike(g, x, weight, bias)
    weight = _or_full(g, weight, x.dims[-len(shape) :], 1, x.dtype)
    return g.LayerNormalization(x, weight, bias, axis=-len(shape), epsilon=float(eps), outputs=x.typed)


@lowers(aten.native_layer_norm)
def native_layer_norm(
    g: Builder, x: Value, shape: Sequence[Size], weight: Maybe, bias: Maybe, eps: float
) -> tuple[Value, ...]:
    return layer_norm(g, x, shape, weight, bias, eps), *_statistics(g, x, range(-len(shape), 0), eps)


@lowers(aten.rms_norm)
def rms_norm(g: Builder, x: Value, shape: Sequence[Size], weight: Maybe, eps: float | None) -> Value:
    precise = DType.DOUBLE if x.dtype == DType.DOUBLE else DType.FLOAT
    eps = float(np.finfo(precise.numpy()).eps) if eps is None else eps
    if g.supports("RMSNormalization") and x.dtype != DType.DOUBLE and 0 not in shape:
        x, weight = _alike(g, x, weight)
        weight = _or_full(g, weight, x.dims[-len(shape) :], 1, x.dtype)
        return g.RMSNormalization(x, weight, axis=-len(shape), epsilon=float(eps), outputs=x.typed)
    x = g.cast(x, precise)
    # ONNX Runtime recognises the norm by its Pow.
    y = x / g.Sqrt(reduce(g, "ReduceMean", g.Pow(x, 2.0), range(-len(shape), 0), keepdims=True) + eps)
    return y if weight is None else y * g.cast(weight, precise)


def _normalise_instances(g: Builder, x: Value, weight: Maybe, bias: Maybe, eps: float) -> Value:
    if x.dtype == DType.DOUBLE:  # ONNX Runtime would have to round it to float32
        mean, inverse_deviation = _statistics(g, x, range(2, x.rank), eps)
        return _scaled_by_channel(g, (x - mean) * inverse_deviation, weight, bias)
    weight, bias = _or_full(g, weight, x.dims[1:2], 1, x.dtype), _or_full(g, bias, x.dims[1:2], 0, x.dtype)
    return g.InstanceNormalization(x, weight, bias, epsilon=float(eps), outputs=x.typed)


@lowers(aten.instance_norm)
def instance_norm(
    g: Builder,
    x: Value,
    weight: Maybe,
    bias: Maybe,
    means: Maybe,
    variances: Maybe,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    if means is not None or variances is not None:
        return NotImplemented
    x, weight, bias = _alike(g, x, weight, bias)
    return _normalise_instances(g, x, weight, bias, eps)


def _grouped(g: Builder, x: Value, groups: Size) -> Value:
    return g.reshape(x, [x.dims[0], groups, x.dims[1] // groups * product(x.dims[2:])])


@lowers(aten.group_norm)
def group_norm(
    g: Builder, x: Value, groups: Size, weight: Maybe, bias: Maybe, eps: float, cudnn: bool = True
) -> Value:
    """Not GroupNormalization: it changed at opset 21, and runtimes expand it into an imprecise variance."""
    x, weight, bias = _alike(g, x, weight, bias)
    if is_static(groups) and groups == x.dims[1] and x.rank > 2:
        return _normalise_instances(g, x, weight, bias, eps)
    y = _normalise_instances(g, _grouped(g, x, groups), None, None, eps)
    return _scaled_by_channel(g, g.reshape(y, x.dims), weight, bias)


@lowers(aten.native_group_norm)
def native_group_norm(
    g: Builder,
    x: Value,
    weight: Maybe,
    bias: Maybe,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> tuple[Value, ...]:
    statistics = _statistics(g, _grouped(g, x, groups), [2], eps)
    return group_norm(g, x, groups, weight, bias, eps), *(g.squeeze(value, 2) for value in statistics)


@lowers(aten._weight_norm_interface, promote=Promote.PRECISE)
def weight_norm_and_length(g: Builder, direction: Value, magnitude: Value, dim: int) -> tuple[Value, Value]:
    """A `dim` of -1 stands for no axis at all."""
    axes = [axis for axis in range(direction.rank) if dim == -1 or axis != dim % direction.rank]
    length = reduce(g, "ReduceL2", direction, axes, keepdims=True) if axes else g.Abs(direction)
    return direction * (magnitude / length), length


@lowers(aten._weight_norm, promote=Promote.PRECISE)
def weight_norm(g: Builder, direction: Value, magnitude: Value, dim: int) -> Value:
    return weight_norm_and_length(g, direction, magnitude, dim)[0]
