"""A model whose parameters stay in its checkpoint: loaded by its own library, and run a weight at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fx2onnx.serialization.checkpoint import ConvertedCheckpoint, StoredTensor
from fx2onnx.serialization.deferred import Deferred, ReadOnUse, WeightIsWritten

_WEIGHTS_HELD = 2  # a loop over experts indexes two in turn


def deferred_state_dict(stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    """A state dict that a library can rename, cast and merge into a model, without any of it being read."""
    return {name: Deferred.of(entry, entry.dtype) for name, entry in stored.items()}


def move_to_meta_device(model: nn.Module) -> ConvertedCheckpoint:
    """Leaves a model that was loaded from a deferred state dict with meta parameters and real buffers.

    Returns how to compute each parameter.
    """
    parameters = {name: x for name, x in model.named_parameters() if isinstance(x, Deferred)}
    stand_ins: dict[int, Tensor] = {
        id(x): nn.Parameter(torch.empty(x.shape, dtype=x.dtype, device="meta"), x.requires_grad)
        for x in parameters.values()
    }
    stand_ins |= {id(x): x.read() for x in model.buffers() if isinstance(x, Deferred)}
    for table, key, tensor in _slots(model):
        table[key] = stand_ins.get(id(tensor), tensor)
    return ConvertedCheckpoint({name: x.computed() for name, x in parameters.items()})


@contextmanager
def reading_on_use(model: nn.Module, checkpoint: ConvertedCheckpoint) -> Iterator[None]:
    """Within this the model runs on the CPU, and each operator reads its weights from the checkpoint."""
    held: dict[str, Tensor] = {}

    def read(name: str) -> Tensor:
        if name not in held:
            if len(held) == _WEIGHTS_HELD:
                del held[next(iter(held))]
            held[name] = checkpoint[name].compute().contiguous()
        return held[name]

    names = {id(x): name for name, x in model.named_parameters() if name in checkpoint}

    def stand_in(x: Tensor) -> Tensor:
        return ReadOnUse(x, torch.device("cpu"), partial(read, names[id(x)])) if id(x) in names else x

    with _replacing_tensors(model, stand_in):
        yield


@contextmanager
def on_meta_device(model: nn.Module) -> Iterator[None]:
    """Within this the model runs on the meta device, buffers included."""

    def stand_in(x: Tensor) -> Tensor:
        return ReadOnUse(x, x.device, x.detach) if x.is_meta else x.to("meta")

    with _replacing_tensors(model, stand_in):
        yield


@contextmanager
def _replacing_tensors(model: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Raises `WeightIsWritten` if the block changes a parameter, since the checkpoint would not have that."""
    slots = list(_slots(model))
    stand_ins = {id(tensor): stand_in(tensor) for _, _, tensor in slots}
    replaced = [slot for slot in slots if stand_ins[id(slot[2])] is not slot[2]]
    try:
        for table, key, tensor in replaced:
            table[key] = stand_ins[id(tensor)]
        yield
        if any(x.is_meta and table.get(key) is not stand_ins[id(x)] for table, key, x in replaced):
            raise WeightIsWritten
    finally:
        for table, key, tensor in replaced:
            table[key] = tensor


def _slots(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            yield from ((table, key, tensor) for key, tensor in list(table.items()) if tensor is not None)
