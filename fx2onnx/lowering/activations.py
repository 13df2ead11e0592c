"""Activation functions and softmax."""

import math

import torch

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.symbolic import Number
from fx2onnx.lowering.arithmetic import clamp
from fx2onnx.lowering.numerics import expm1, precise, softplus
from fx2onnx.lowering.reducing import any_of
from fx2onnx.lowering.registry import Promote, lowers, pointwise

aten = torch.ops.aten

pointwise(
    {
        aten.relu: "Relu",
        aten.relu6: lambda g, x: clamp(g, x, 0, 6),
        aten.sigmoid: "Sigmoid",
        aten.silu: lambda g, x: x * g.Sigmoid(x),
        aten.log_sigmoid: lambda g, x: -softplus(g, -x),
        aten.hardshrink: lambda g, x, limit: g.Where(g.Abs(x) <= limit, 0, x),
        aten.softshrink: lambda g, x, limit: x - clamp(g, x, -limit, limit),
    }
)


def _fits_attributes(x: Value, *numbers: Number) -> bool:
    """Whether the numbers can be float attributes, which ONNX stores as constant float32."""
    return x.dtype != DType.DOUBLE and all(isinstance(number, (int, float)) for number in numbers)


@lowers(aten.threshold)
def threshold(g: Builder, x: Value, limit: Number, fill: Number) -> Value:
    compared = precise(g, x)
    return g.Where(compared <= g.value(limit, compared.dtype), g.value(fill, x.dtype), x)


@lowers(aten.hardtanh)
def hardtanh(g: Builder, x: Value, low: Number, high: Number) -> Value:
    return clamp(g, x, low, high)


@lowers(aten.hardsigmoid)
def hardsigmoid(g: Builder, x: Value) -> Value:
    return g.HardSigmoid(x, alpha=1 / 6, beta=0.5) if _fits_attributes(x) else clamp(g, x + 3, 0, 6) / 6


@lowers(aten.hardswish)
def hardswish(g: Builder, x: Value) -> Value:
    return g.HardSwish(x) if _fits_attributes(x) else x * hardsigmoid(g, x)


@lowers(aten.leaky_relu)
def leaky_relu(g: Builder, x: Value, slope: Number) -> Value:
    return g.LeakyRelu(x, alpha=float(slope)) if _fits_attributes(x, slope) else g.Where(x > 0, x, x * slope)


@lowers(aten.prelu)
def prelu(g: Builder, x: Value, weight: Value) -> Value:
    return g.PRelu(x, g.reshape(weight, [-1, *[1] * (x.rank - 2)] if x.rank > 1 else []))


lowers(aten._prelu_kernel)(lambda g, x, weight: g.PRelu(x, weight))


@lowers(aten.elu)
def elu(g: Builder, x: Value, alpha: Number, scale: Number = 1, input_scale: Number = 1) -> Value:
    if not _fits_attributes(x, alpha, scale) or input_scale != 1:
        x = precise(g, x)
        return g.Where(x > 0, x, expm1(g, x * input_scale) * alpha) * scale
    return g.Elu(x, alpha=float(alpha)) if scale == 1 else g.Selu(x, alpha=float(alpha), gamma=float(scale))


@lowers(aten.celu)
def celu(g: Builder, x: Value, alpha: Number) -> Value:
    if _fits_attributes(x, alpha) and alpha > 0:
        return g.Celu(x, alpha=float(alpha))
    return elu(g, x, alpha, input_scale=1 / alpha)


@lowers(aten.gelu)
def gelu(g: Builder, x: Value, *, approximate: str) -> Value:
    if g.supports("Gelu", x.dtype):
        return g.Gelu(x, approximate=approximate)
    x = precise(g, x)
    if approximate == "tanh":
        return x * (g.Tanh((x + g.Pow(x, 3.0) * 0.044715) * math.sqrt(2 / math.pi)) + 1) * 0.5
    return x * (g.Erf(x / math.sqrt(2)) + 1) * 0.5


@lowers(aten.softplus, promote=Promote.PRECISE)
def softplus_(g: Builder, x: Value, beta: Number, limit: Number) -> Value:
    if beta == 1 and limit == 20 and x.dtype == DType.FLOAT:  # from there on, it rounds to x by itself
        return g.Softplus(x)
    scaled = x * beta
    return g.Where(scaled > limit, x, softplus(g, scaled) / beta)


@lowers(aten.mish)
def mish(g: Builder, x: Value) -> Value:
    return g.Mish(x) if g.supports("Mish", x.dtype) else x * g.Tanh(softplus(g, x))


@lowers(aten.log_sigmoid_forward)
def log_sigmoid_forward(g: Builder, x: Value) -> tuple[Value, Value]:
    """The second result is what the CPU keeps for the gradient."""
    return -softplus(g, -x), g.Exp(-g.Abs(x))


@lowers(aten.glu)
def glu(g: Builder, x: Value, dim: int) -> Value:
    half = x.dims[dim] // 2
    return g.narrow(x, dim, 0, half) * g.Sigmoid(g.narrow(x, dim, half, half))


def _along(g: Builder, op_type: str, x: Value, dim: int) -> Value:
    if x.rank == 0:
        return g.squeeze(g.op(op_type, g.unsqueeze(x, 0), axis=0), 0)
    return g.op(op_type, x, axis=dim)


@lowers(aten.softmax, aten._softmax, promote=Promote.RESULT)
def softmax(g: Builder, x: Value, dim: int, applied_dtype: object = None) -> Value:
    return _along(g, "Softmax", x, dim)


@lowers(aten.log_softmax, aten._log_softmax, promote=Promote.RESULT)
def log_softmax(g: Builder, x: Value, dim: int, applied_dtype: object = None) -> Value:
    return _along(g, "LogSoftmax", x, dim)


@lowers(aten._safe_softmax, promote=Promote.RESULT)
def safe_softmax(g: Builder, x: Value, dim: int) -> Value:
    """A softmax that gives zeros for a row of nothing but -inf."""
    return g.Where(any_of(g, ~g.Equal(x, -math.inf), dim, keepdims=True), softmax(g, x, dim), 0)
