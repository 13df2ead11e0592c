"""Exponentials, logarithms, and the trigonometric, hyperbolic and error functions."""

import math

import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.lowering.numerics import copy_sign, expm1, log1p, log_add_exp, sign_bit
from fx2onnx.lowering.registry import Promote, lowers, pointwise

aten, prims = torch.ops.aten, torch.ops.prims

pointwise(
    {
        (aten.exp, prims.exp): "Exp",
        (aten.log, prims.log): "Log",
        (aten.sin, prims.sin): "Sin",
        (aten.cos, prims.cos): "Cos",
        (aten.tan, prims.tan): "Tan",
        (aten.asin, prims.asin): "Asin",
        (aten.acos, prims.acos): "Acos",
        (aten.atan, prims.atan): "Atan",
        (aten.sinh, prims.sinh): "Sinh",
        (aten.cosh, prims.cosh): "Cosh",
        (aten.tanh, prims.tanh): "Tanh",
        (aten.asinh, prims.asinh): "Asinh",
        (aten.acosh, prims.acosh): "Acosh",
        (aten.atanh, prims.atanh): "Atanh",
        (aten.erf, prims.erf): "Erf",
    }
)
pointwise(
    {
        (aten.exp2, prims.exp2): lambda g, x: g.Pow(g.constant(2, x.dtype), x),
        (aten.expm1, prims.expm1): expm1,
        (aten.log1p, prims.log1p): log1p,
        (aten.log2, prims.log2): lambda g, x: _logarithm(g, x, 2),
        (aten.log10, prims.log10): lambda g, x: _logarithm(g, x, 10),
        aten.logaddexp: log_add_exp,
        aten.logaddexp2: lambda g, x, other: log_add_exp(g, x, other, math.log(2)),
    },
    Promote.PRECISE,
)


def _logarithm(g: Builder, x: Value, base: int) -> Value:
    """A logarithm that is exact at the powers of its base, since the result is often floored."""
    quotient = g.Log(x) / math.log(base)
    whole = g.Round(quotient)
    return g.Where(g.Equal(g.Pow(g.constant(base, x.dtype), whole), x), whole, quotient)


@lowers(aten.atan2, prims.atan2, promote=Promote.PRECISE)
def atan2(g: Builder, y: Value, x: Value) -> Value:
    rise, run = g.Abs(y), g.Abs(x)
    # Two zeros, and two infinities, have an angle although they have no quotient.
    slope = g.Where(g.Equal(rise, run), g.Sign(rise), rise / run)
    angle = g.Atan(slope)
    return copy_sign(g, g.Where(sign_bit(g, x), math.pi - angle, angle), y)
