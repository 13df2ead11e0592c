"""The process-wide patches under which a trace runs, and the one lock that guards them.

A trace holds `exclusive` while any of these is in place, and undoes each when it ends.

    What is patched                                      Where, under `capture`
    ---------------------------------------------------  ------------------------------
    torch.compiler's stance, `is_compiling` and          environment/patches
      `is_exporting`; `is_in_onnx_export`;
      the state checks of `RNNBase`; the logger
      of fake tensors; the garbage collector
    Signal handlers                                      environment/interrupts
    `sys.monitoring`, or `sys.settrace` on Python 3.11   environment/monitoring
    The forward hooks common to all modules              environment/locations
    `torch.from_numpy`                                   tracer/numpy_sharing
    `generic_associative_scan`                           control_flow/higher_order
    `__code__` of rewritten functions                    autograph/source/patching
    `torch.is_tensor`; `+=` and its kin on `Traced`      autograph/paths/promotion
    `hasattr`, `isinstance` and `type` in the model's    autograph/shims/type_checks
      globals; `__class__` of proxies; `__getattr__`
      of SymBool, SymInt and SymFloat
    `SymBool.__init__`; `Traced.__hash__`; `__repr__`    autograph/shims/unguarded
      and `__format__` of proxies
    `__call__` of ScriptFunction and ScriptMethod;       torchscript/interception
      `__dict__` of the model's ScriptModules
    The operators of SymBool, SymInt and SymFloat;       number_methods
      `torch.from_numpy` again
    `forward` of an `autograd.Function` with a           ../extensions/symbolics/sources
      symbolic; the TorchScript exporter's opset
    The planner of each of einx's operations             ../integrations/einx/planning

Two users of `patched` lie outside a trace: `api/exported_program` sets `is_in_onnx_export`, under the lock,
and `integrations/torch_onnx/routing` replaces torch's export functions for as long as the user asks.
"""

import gc
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch._export.utils import _compiling_state_context
from torch.onnx._internal.exporter import _flags as onnx_flags

from fx2onnx.capture.environment import interrupts
from fx2onnx.core.plugins import load_plugins

_lock = threading.RLock()


@contextmanager
def exclusive() -> Iterator[None]:
    """Holds the lock that keeps other threads from tracing, and keeps Ctrl-C from leaving a patch behind."""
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
def patched_class_property(kind: type, getter: Callable[[Any], type]) -> Iterator[None]:
    """Makes `__class__` of a class's instances a property, for the length of the block."""
    # Assigning to `kind.__class__` would change the metaclass, so this writes to the class's own dict.
    (attributes,) = gc.get_referents(vars(kind))
    try:
        attributes["__class__"] = property(getter)
        kind.__doc__ = kind.__doc__  # any assignment empties the caches of the class's attributes
        yield
    finally:
        del attributes["__class__"]
        kind.__doc__ = kind.__doc__


@contextmanager
def shadowed(namespace: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """Hides a built-in behind a new global for the length of the block. A global rebound meanwhile stays."""
    namespace[name] = value
    try:
        yield
    finally:
        if namespace.get(name) is value:
            del namespace[name]


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Turns the cycle collector off for the block. An export makes many objects and frees few."""
    with exclusive():
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@contextmanager
def quiet_meta_functions() -> Iterator[None]:
    """Silences the tracebacks that fake tensors log, also for failures that we provoke on purpose."""
    with interrupts.held(), patched(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True):
        yield


def _expected_hidden_size(rnn: nn.RNNBase, x: torch.Tensor, batch_sizes: torch.Tensor | None) -> Any:
    """As `RNNBase.get_expected_hidden_size`, without the `int` that would specialize a packed batch."""
    batch = x.shape[0 if rnn.batch_first else 1] if batch_sizes is None else batch_sizes[0].item()
    return rnn.num_layers * (2 if rnn.bidirectional else 1), batch, rnn.proj_size or rnn.hidden_size


def _check_hidden_size(rnn: nn.RNNBase, state: torch.Tensor, expected: Any, msg: str = "") -> None:
    """As `RNNBase.check_hidden_size`. Comparing tuples would guard on a packed batch's size."""
    message = (msg or "Expected hidden size {}, got {}").format
    for size, wanted in ((state.ndim, len(expected)), *zip(state.shape, expected)):
        torch._check(size == wanted, lambda: message(expected, list(state.shape)))


@contextmanager
def exporting() -> Iterator[None]:
    """Sets torch's export flags for the block. Libraries read them to choose code that ignores the data."""
    with ExitStack() as stack:
        stack.enter_context(quiet_meta_functions())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # also for the bodies of torch.cond
        stack.enter_context(_compiling_state_context())
        stack.enter_context(patched(nn.RNNBase, "get_expected_hidden_size", _expected_hidden_size))
        stack.enter_context(patched(nn.RNNBase, "check_hidden_size", _check_hidden_size))
        stack.enter_context(patched(onnx_flags, "_is_onnx_exporting", True))
        for plugin in load_plugins():
            stack.enter_context(plugin.trace_patches())
        yield
