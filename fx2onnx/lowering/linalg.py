"""The one operator of linear algebra that ONNX has. The rest are decompositions."""

import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.lowering.registry import lowers

aten = torch.ops.aten


@lowers(aten.linalg_det)
def det(g: Builder, a: Value) -> Value:
    return g.Det(a) if g.supports("Det") else NotImplemented
