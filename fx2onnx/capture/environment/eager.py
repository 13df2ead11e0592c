"""Runs the real model without leaving a mark on it."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from fx2onnx.capture.environment import interrupts
from fx2onnx.capture.environment.gradient_state import preserving_gradients
from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.capture.environment.monitoring import reporting_to, suspended
from fx2onnx.capture.environment.patches import exclusive
from fx2onnx.capture.environment.script_state import is_scripted, restoring_attributes
from fx2onnx.capture.environment.snapshot import Snapshot
from fx2onnx.core.pytree import map_leaves


class _SavingParameters(TorchFunctionMode):
    """Copies each parameter before a call that might write to it. They are too large to copy up front."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[torch.Tensor, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        interrupts.deliver()
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith(("__i", "__set"))
        takes_an_alias = name in ("detach", "__getitem__") or func == torch.Tensor.data.__get__  # type: ignore[attr-defined]
        if is_in_place or takes_an_alias or kwargs.get("max_norm") is not None:
            for arg in args:
                if isinstance(arg, nn.Parameter) and not is_fake(arg) and arg not in self.saved:
                    self.saved[arg] = arg.detach().clone()
        return func(*args, **kwargs)


def copied(value: Any) -> Any:
    """The pytree with a detached copy of each tensor."""
    return map_leaves(
        lambda _, leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf, value
    )


def copied_call(call: Any) -> Any:
    """As `copied`, but a tensor that requires a gradient still does."""

    def copy(_: Any, leaf: Any) -> Any:
        is_tensor = isinstance(leaf, torch.Tensor)
        return leaf.detach().clone().requires_grad_(leaf.requires_grad) if is_tensor else leaf

    return map_leaves(copy, call)


@contextmanager
def untraced() -> Iterator[None]:
    """Within this, torch computes on real tensors, and the model's Python is not followed."""
    with suspended(), _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def forked_python_generators() -> Iterator[None]:
    """Restores the global generators of `random` and NumPy when the block ends."""
    of_python, of_numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        if random.getstate() != of_python:
            random.setstate(of_python)
        if pickle.dumps(np.random.get_state(legacy=False)) != pickle.dumps(of_numpy):
            np.random.set_state(of_numpy)


@contextmanager
def preserving_state(model: Callable[..., Any]) -> Iterator[None]:
    """Restores the model's weights, buffers, gradients and Python state when the block ends."""
    with exclusive(), interrupts.held(), _restoring(model):
        yield


@contextmanager
def _restoring(model: Callable[..., Any]) -> Iterator[None]:
    module_state = ModuleState(model)
    snapshot = Snapshot([*module_state.modules, model])
    saving = _SavingParameters()
    dense = (t for t in module_state.tensors.values() if t.layout == torch.strided and not t.is_meta)
    saving.saved = {t: t.detach().clone() for t in dense if not isinstance(t, nn.Parameter)}
    scripted = list(filter(is_scripted, module_state.modules))
    # No function mode sees what TorchScript writes.
    saving.saved |= {t: t.detach().clone() for module in scripted for t in module.parameters(recurse=False)}
    try:
        with (
            restoring_attributes(scripted),
            preserving_gradients(module_state.tensors.values(), lends_copies=True),
            saving,
            reporting_to(snapshot),
        ):
            yield
    finally:
        snapshot.restore()
        for tensor, content in saving.saved.items():
            if tensor.shape != content.shape:
                tensor.data = content
            elif not torch.equal(tensor, content):
                tensor.data.copy_(content)
