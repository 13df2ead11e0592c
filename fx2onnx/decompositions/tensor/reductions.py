"""Reductions whose meta functions fail on dynamic sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten


@register_decomposition(aten.std_mean.dim)
def std_mean(
    x: Tensor, dim: Sequence[int] | None, unbiased: bool = True, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return aten.std_mean.correction(x, dim, correction=int(unbiased), keepdim=keepdim)
