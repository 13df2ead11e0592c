"""Sums, means, extremes, tests, variances and norms over axes."""

import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.lowering.reducing import Axes, reduce
from fx2onnx.lowering.registry import Promote, lowers

aten = torch.ops.aten


@lowers(aten.sum, promote=Promote.RESULT)
def sum_(g: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return reduce(g, "ReduceSum", x, dim, keepdim)


@lowers(aten.mean, promote=Promote.RESULT)
def mean(g: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return reduce(g, "ReduceMean", x, dim, keepdim)
