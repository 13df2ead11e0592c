"""The settings of torch and Python under which a trace runs. All are put back afterwards."""

import gc
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch._export.utils import _compiling_state_context
from torch.onnx._internal.exporter import _flags as onnx_flags

from fx2onnx.capture.environment import interrupts

_lock = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    """Within this, no other thread traces or runs a model for us, and Ctrl-C leaves no patch behind."""
    with interrupts.guarded(), _lock:
        yield


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the length of the block. A class need not have had it."""
    is_new = isinstance(owner, type) and name not in vars(owner)
    original = None if is_new else vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if is_new else setattr(owner, name, original)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """An export makes many objects and frees few, so searching them for cycles is time lost."""
    with exclusive():
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@contextmanager
def quiet_shape_functions() -> Iterator[None]:
    """Fake tensors log a traceback for each failure, also those that we provoke and recover from."""
    with interrupts.held(), patched(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True):
        yield


def _expected_hidden_size(rnn: nn.RNNBase, x: torch.Tensor, batch_sizes: torch.Tensor | None) -> Any:
    """Torch's own calls `int` on a packed batch's size, only to validate the state, and so would fix it."""
    batch = x.shape[0 if rnn.batch_first else 1] if batch_sizes is None else batch_sizes[0].item()
    return rnn.num_layers * (2 if rnn.bidirectional else 1), batch, rnn.proj_size or rnn.hidden_size


@contextmanager
def exporting() -> Iterator[None]:
    """Libraries look at these flags to choose code that does not read the data."""
    with ExitStack() as stack:
        stack.enter_context(quiet_shape_functions())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # also for the bodies of torch.cond
        stack.enter_context(_compiling_state_context())
        stack.enter_context(patched(nn.RNNBase, "get_expected_hidden_size", _expected_hidden_size))
        stack.enter_context(patched(onnx_flags, "_is_onnx_exporting", True))
        yield
