"""Reductions whose shape functions fail on dynamic sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import expands

aten = torch.ops.aten


@expands(aten.std_mean.dim)
def std_mean(
    x: Tensor, dim: Sequence[int] | None, unbiased: bool = True, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return aten.std_mean.correction(x, dim, correction=int(unbiased), keepdim=keepdim)
