"""Elementwise arithmetic."""

import torch

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.lowering.registry import Promote, by_dtype, lowers, pointwise
from fx2onnx.symbolic import Number

aten = torch.ops.aten

pointwise(
    {
        aten.mul: by_dtype("Mul", bool="And"),
        (aten.div.Tensor, aten.div.Scalar): "Div",
        aten.neg: "Neg",
        aten.tanh: "Tanh",
        aten.sin: "Sin",
        aten.cos: "Cos",
        aten.exp: "Exp",
        aten.sqrt: "Sqrt",
        aten.abs: "Abs",
        aten.relu: "Relu",
        aten.rsqrt: lambda g, x: g.Reciprocal(g.Sqrt(x)),
    }
)
pointwise({aten.gt: "Greater", aten.lt: "Less", aten.eq: "Equal"}, Promote.COMMON)


@lowers(aten.add, promote=Promote.RESULT)
def add(g: Builder, x: Value, other: Value, alpha: Number = 1) -> Value:
    if x.dtype == DType.BOOL:
        return x | other if alpha else x
    return x + (other if alpha == 1 else other * alpha)
