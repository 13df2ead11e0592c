"""Buffers that no checkpoint holds, such as rotary frequencies, for a model on the meta device."""

import copy
from collections.abc import Mapping

import torch
from torch import nn
from transformers import PreTrainedModel


def computed_buffers(modules: Mapping[nn.Module, str]) -> dict[str, torch.Tensor]:
    """By name. Those that the model's own initialisation does not set are left out."""
    # Outer models come first, so each module ends up with the innermost one around it.
    owners = {
        part: model for model in modules if isinstance(model, PreTrainedModel) for part in model.modules()
    }
    buffers = {}
    for module, owner in owners.items():
        unsaved = [
            key
            for key, buffer in module.named_buffers(recurse=False)
            if buffer.is_meta and key in module._non_persistent_buffers_set
        ]
        if unsaved:
            first, second = (_initialised(owner, module, unsaved, filling) for filling in (0, 1))
            for key in unsaved:
                if torch.equal(first[key], second[key]):
                    buffers[f"{modules[module]}.{key}".lstrip(".")] = first[key]
    return buffers


def _initialised(
    owner: PreTrainedModel, module: nn.Module, keys: list[str], filling: int
) -> dict[str, torch.Tensor]:
    # A copy whose tensors are all on the meta device, so that no real one is initialised again.
    stand_ins = {id(t): t.to("meta") for t in (*module.parameters(), *module.buffers()) if not t.is_meta}
    twin = copy.deepcopy(module, stand_ins)
    for key in keys:
        setattr(twin, key, torch.full_like(getattr(module, key), filling, device="cpu"))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        owner._init_weights(twin)
    return {key: getattr(twin, key) for key in keys}
