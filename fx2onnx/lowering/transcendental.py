"""Exponentials, logarithms, and the trigonometric, hyperbolic and error functions."""

import math

import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.lowering.numerics import copy_sign, expm1, log1p, sign_bit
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
    },
    Promote.PRECISE,
)


@lowers(aten.atan2, prims.atan2, promote=Promote.PRECISE)
def atan2(g: Builder, y: Value, x: Value) -> Value:
    rise, run = g.Abs(y), g.Abs(x)
    # Two zeros, and two infinities, have an angle although they have no quotient.
    slope = g.Where(g.Equal(rise, run), g.Sign(rise), rise / run)
    angle = g.Atan(slope)
    return copy_sign(g, g.Where(sign_bit(g, x), math.pi - angle, angle), y)
