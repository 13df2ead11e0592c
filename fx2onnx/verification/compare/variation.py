"""Resizes and perturbs inputs, so that they differ from the example and are still valid."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.capture.environment.script_state import is_scripted
from fx2onnx.core.pytree import map_leaves

PERTURBED_RUNS = 4  # runs that it takes to see how far rounding moves a result
_ROUNDING_ERRORS = 2


def resized(example: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """The example cropped or tiled, so that token ids, indices and masks keep to the values they had."""
    if tuple(shape) == example.shape:
        return example
    if not example.numel():
        if example.is_floating_point():
            return torch.rand(*shape, generator=generator).to(example)
        return example.new_zeros(shape)
    result = example.detach()
    for axis, size in enumerate(shape):
        result = result[(slice(None),) * axis + (torch.arange(size) % example.shape[axis],)]
    # Exact copies would tie in a sort, and would hide a graph that mixes up rows.
    return _scaled(result, 1 - torch.rand(shape, generator=generator) / 4).contiguous()


def perturbed_leaves(value: Any, generator: torch.Generator) -> Any:
    """The value, with each tensor in it about a rounding error away."""

    def perturbed(_: object, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not leaf.is_floating_point():
            return leaf
        signs = torch.randint(2, leaf.shape, generator=generator, dtype=torch.float64) * 2 - 1
        return _scaled(leaf, 1 + signs * _ROUNDING_ERRORS * torch.finfo(leaf.dtype).eps)

    return map_leaves(perturbed, value)


@contextmanager
def perturbing_layers(model: Any, generator: torch.Generator) -> Iterator[None]:
    """Adds a rounding error to the result of each layer, within the context."""
    with ExitStack() as hooks:
        for module in ModuleState(model).modules:
            # What a layer without weights returns may be its input, which the model goes on to write to.
            # TorchScript takes no hooks.
            if next(module.parameters(recurse=False), None) is not None and not is_scripted(module):
                hooks.enter_context(
                    module.register_forward_hook(lambda _, __, y: perturbed_leaves(y, generator))
                )
        yield


def _scaled(tensor: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """The tensor times `factors`, except for whole numbers and halves: those are masks, counts or bounds."""
    if not tensor.is_floating_point():
        return tensor
    wide = tensor.detach().double()
    return wide.where((wide * 2).frac() == 0, wide * factors.to(tensor.device)).to(tensor.dtype)
