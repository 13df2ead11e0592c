"""Resizes and perturbs inputs, so that they differ from the example and are still valid."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.capture.environment.script_state import is_scripted
from fx2onnx.core.op_schemas import writes
from fx2onnx.core.pytree import map_leaves
from fx2onnx.core.tensors import quantization_of

PERTURBED_RUNS = 4  # runs that it takes to see how far rounding moves a result
_ROUNDING_ERRORS = 2
_ELEMENTS_PER_MOVED_LEVEL, _FEWEST_MOVED_LEVELS = 256, 4
_ROUNDING_NAMES = ("avg_pool", "mean", "bilinear")  # of aten's quantized kernels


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


class PerturbingLevels(TorchDispatchMode):
    """Moves a few results of each integer kernel to the next level, as another kernel's rounding does."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        rounds = op.namespace == "quantized" or any(name in op._opname for name in _ROUNDING_NAMES)
        if not rounds or writes(op) or not (grid := quantization_of(result)) or not result.numel():
            return result
        count = max(result.numel() // _ELEMENTS_PER_MOVED_LEVEL, _FEWEST_MOVED_LEVELS)
        steps = torch.zeros(result.numel(), dtype=torch.float32)
        moved = torch.randint(len(steps), (count,), generator=self._generator)
        steps[moved] = torch.randint(2, (count,), generator=self._generator) * 2.0 - 1
        values = result.dequantize() + steps.view(result.shape) * grid[0]
        return torch.quantize_per_tensor(values, *grid, result.dtype)


def _scaled(tensor: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """The tensor times `factors`, except for whole numbers and halves: those are masks, counts or bounds."""
    if not tensor.is_floating_point():
        return tensor
    wide = tensor.detach().double()
    return wide.where((wide * 2).frac() == 0, wide * factors.to(tensor.device)).to(tensor.dtype)
