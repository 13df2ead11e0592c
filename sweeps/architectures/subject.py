"""A model with random weights, and the calls to try it on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

ANY = torch.export.Dim.DYNAMIC
BATCH, BATCH_AND_LENGTH, BATCH_AND_AREA = {0: ANY}, {0: ANY, 1: ANY}, {0: ANY, 2: ANY, 3: ANY}
_LEAST_VARIANCE = 1e-2  # or a channel that is nearly constant would amplify rounding errors


@dataclass
class Subject:
    """The first call is the example. The exporter never sees the others."""

    model: nn.Module
    calls: list[tuple[Tensor, ...]]
    dynamic_shapes: Any

    def __post_init__(self) -> None:
        enliven(self.model, lambda: self.model(*self.calls[0]))


class Calling(nn.Module):
    """A model called through `function(model, *inputs)`."""

    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.model, *inputs)


def on_images(model: nn.Module, size: int | None = None) -> Subject:
    """With a dynamic batch, and dynamic height and width unless the architecture has one `size`."""
    shapes = [(n, 3, size, size) for n in (2, 1)] if size else [(2, 3, 96, 128), (1, 3, 160, 96)]
    return Subject(model, [(torch.randn(shape),) for shape in shapes], (BATCH if size else BATCH_AND_AREA,))


@torch.no_grad()
def enliven(model: nn.Module, run: Callable[[], object]) -> None:
    """Fresh weights hide faults: biases and gates start at 0, and deep networks fade to nothing."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight += torch.randn_like(weight) / 20
    model.eval()
    if norms := [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.training, norm.momentum, norm.eps = True, 1.0, norm.eps + _LEAST_VARIANCE
        run()
        for norm in norms:  # among the weights, so that it is saved
            norm.eps -= _LEAST_VARIANCE
            if norm.running_var is not None:
                norm.running_var += _LEAST_VARIANCE
        model.eval()
