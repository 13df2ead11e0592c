"""Random operators, in terms of uniform and normal samples."""

from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.composites.registry import expands

aten = torch.ops.aten


@expands(
    *(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout),
    *(aten.dropout_.default, aten.feature_dropout_.default),
)
def dropout(x: Tensor, p: float, train: bool) -> Any:
    return NotImplemented if train and p else x
