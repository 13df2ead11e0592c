"""Buffers that no checkpoint holds, such as rotary frequencies, for a model on the meta device."""

import copy
from collections.abc import Mapping

import torch
from torch import nn
from transformers import PreTrainedModel


def computed_buffers(modules: Mapping[nn.Module, str]) -> dict[str, torch.Tensor]:
    """The non-persistent buffers by name, except those that the model's initialisation does not set."""
    # Outer models come first, so each module ends up with the innermost one around it.
    enclosing_models = {
        part: model for model in modules if isinstance(model, PreTrainedModel) for part in model.modules()
    }
    buffers = {}
    for module, enclosing in enclosing_models.items():
        unsaved = [
            key
            for key, buffer in module.named_buffers(recurse=False)
            if buffer.is_meta and key in module._non_persistent_buffers_set
        ]
        if unsaved:
            first, second = (_initialised(enclosing, module, unsaved, filling) for filling in (0, 1))
            for key in unsaved:
                if torch.equal(first[key], second[key]):
                    buffers[f"{modules[module]}.{key}".lstrip(".")] = first[key]
    return buffers


def _initialised(
    enclosing: PreTrainedModel, module: nn.Module, keys: list[str], filling: int
) -> dict[str, torch.Tensor]:
    # A copy whose tensors are all on the meta device, so that no real one is initialised again.
    on_meta = {id(t): t.to("meta") for t in (*module.parameters(), *module.buffers()) if not t.is_meta}
    duplicate = copy.deepcopy(module, on_meta)
    for key in keys:
        setattr(duplicate, key, torch.full_like(getattr(module, key), filling, device="cpu"))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        enclosing._init_weights(duplicate)
    return {key: getattr(duplicate, key) for key in keys}
