"""`--weights`: loads all of a checkpoint's state dict, or says what does not fit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fx2onnx.cli.loading.checkpoints import state_dict_in
from fx2onnx.cli.loading.problems import failing_as, some_of
from fx2onnx.cli.loading.tensor_files import read_tensors
from fx2onnx.core.errors import InputError, Problem
from fx2onnx.serialization.checkpoint import read_checkpoint, streamed_weights

_REMEDY = "Check that the file was saved from this model, built with the same --arg options."


def can_stream(model: torch.nn.Module, path: Path) -> bool:
    """Whether the model is on the meta device, and the checkpoint is safetensors under its very names."""
    wanted = model.state_dict()
    if not any(isinstance(tensor, torch.Tensor) and tensor.is_meta for tensor in wanted.values()):
        return False
    try:
        stored = read_checkpoint(path)
        return stored.keys() <= wanted.keys() == streamed_weights(wanted, stored).keys()
    except InputError:
        return False


def load_weights(
    model: torch.nn.Module, path: Path, key: str | None = None, allows_code: bool = False
) -> None:
    """Loads a checkpoint into the model. Raises unless every name and shape matches."""
    wanted = model.state_dict(keep_vars=True)
    if path.expanduser().is_dir() or path.suffix == ".json":
        checkpoint = {name: stored.read() for name, stored in read_checkpoint(path).items()}
    else:
        checkpoint = read_tensors(path, "weights file", allows_code)
    state = state_dict_in(checkpoint, path, key, wanted)
    _check_shapes(state, wanted, path)
    on_meta = any(isinstance(tensor, torch.Tensor) and tensor.is_meta for tensor in wanted.values())
    if on_meta:
        state = _for_assignment(state, wanted)
    with failing_as(f"Cannot load {path} into the model", _REMEDY):
        missing, unexpected = model.load_state_dict(state, strict=False, assign=on_meta)

    # Safetensors files hold a tied weight under only one of its names.
    loaded = set() if on_meta else {id(wanted[name]) for name in state if name in wanted}
    missing = [name for name in missing if id(wanted.get(name)) not in loaded]
    faults = {"missing from the file": missing, "not in the model": unexpected}
    if details := [f"{fault}: {some_of(names)}" for fault, names in faults.items() if names]:
        raise _weights_error(path, "; ".join(details))


def _for_assignment(state: Mapping[str, Any], wanted: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state converted and tied as in the model, which `load_state_dict(assign=True)` omits."""
    by_identity = {
        id(tensor): state[name].to(tensor.dtype)
        for name, tensor in wanted.items()
        if isinstance(tensor, torch.Tensor) and isinstance(state.get(name), torch.Tensor)
    }
    return {**state, **{name: by_identity[id(t)] for name, t in wanted.items() if id(t) in by_identity}}


def _check_shapes(state: Mapping[str, Any], wanted: Mapping[str, Any], path: Path) -> None:
    wrong = [
        f"{name} is {list(state[name].shape)} in the file but {list(tensor.shape)} in the model"
        for name, tensor in wanted.items()
        if isinstance(tensor, torch.Tensor)
        and isinstance(state.get(name), torch.Tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and state[name].shape != tensor.shape
    ]
    if wrong:
        raise _weights_error(path, some_of(wrong, 2))


def _weights_error(path: Path, details: str) -> InputError:
    headline = f"The weights in {path} do not fit the model"
    return InputError.of(Problem(details, None, _REMEDY), headline=headline)
