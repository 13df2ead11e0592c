"""Keeps Ctrl-C from striking while torch is half patched, and from being swallowed.

A signal handler may raise between any two instructions, those of a `finally` too. So what it raises is
held back until a point from which the stack unwinds cleanly. A second signal is never held back.
"""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.autograd import grad_mode

from fx2onnx.capture.environment.locations import is_users

_FRAMES_IN_A_SWITCH = 8


@dataclass
class _State(threading.local):
    interrupt: BaseException | None = None  # what a handler raised, until it has left the export
    is_held: bool = False
    is_guarded: bool = False


_state = _State()


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Ends the block with whatever a signal handler raised in it, even if that was caught or converted."""
    if _state.is_guarded or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {n: handler for n in signal.valid_signals() if callable(handler := signal.getsignal(n))}
    wrappers = {number: functools.partial(_handle, handler) for number, handler in handlers.items()}
    try:
        _state.is_guarded = True
        for number, wrapper in wrappers.items():
            signal.signal(number, wrapper)
        yield
    finally:
        try:
            for number, wrapper in wrappers.items():
                if signal.getsignal(number) is wrapper:
                    signal.signal(number, handlers[number])
        finally:
            interrupt, _state.interrupt, _state.is_guarded = _state.interrupt, None, False
        if interrupt is not None:
            raise interrupt from None


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Defers an interrupt within the block, until the model's own code runs or `deliver` is called."""
    outer, _state.is_held = _state.is_held, True
    try:
        yield
    finally:
        _state.is_held = outer
    if not outer:
        deliver()


def deliver() -> None:
    """Raises the interrupt that was held back or swallowed, if there is one."""
    if _state.interrupt is not None:
        raise _state.interrupt


def _handle(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    try:
        handler(number, frame)
    except BaseException as interrupt:
        if not _state.is_guarded or _state.interrupt is not None:
            raise
        _state.interrupt = interrupt
        if frame is None or _unwinds_cleanly(frame):
            raise


def _unwinds_cleanly(frame: FrameType) -> bool:
    if _state.is_held:
        return is_users(frame) and not _is_switching_context(frame)
    return frame.f_code.co_filename != __file__ and not _is_switching_context(frame)


def _is_switching_context(frame: FrameType | None) -> bool:
    """Whether a context manager is being made, entered or left. Some of torch's take effect when made."""
    for _ in range(_FRAMES_IN_A_SWITCH):
        if frame is None:
            break
        code = frame.f_code
        is_switch = code.co_filename in (contextlib.__file__, grad_mode.__file__) and code.co_name != "inner"
        if is_switch or code.co_name in ("__enter__", "__exit__"):
            return True
        frame = frame.f_back
    return False
