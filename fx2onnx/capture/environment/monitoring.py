"""Reports each call of the model's Python, and each exception that reaches one of its frames.

From Python 3.12 this uses `sys.monitoring`. Python 3.11 has only `sys.settrace`, which slows all code, so
there it is suspended while the tracer works.
"""

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any

from fx2onnx.capture.environment.locations import FrameKind, frame_kind_of, is_users
from fx2onnx.capture.environment.signals import Abort
from fx2onnx.core.errors import Problem

_CONTEXT_MANAGEMENT = ("__enter__", "__exit__")


class Monitor:
    """Receives the calls and exceptions of the model's Python. Its methods must not raise."""

    def on_call(self, frame: FrameType) -> None:
        """A function of the model's starts, or a generator resumes."""

    def on_library_call(self, frame: FrameType) -> None:
        """The model calls a context manager's method, or one of Python's `random` module."""

    def on_exception(self, frame: FrameType, error: BaseException) -> None:
        """An exception has reached a frame of the model's that may have a handler for it."""


# Only the thread that holds the exporter's lock has monitors.
_monitors: list[Monitor] = []


@contextmanager
def reporting_to(monitor: Monitor) -> Iterator[None]:
    """Reports to the monitor what this thread runs within the block."""
    _monitors.append(monitor)
    try:
        if len(_monitors) > 1:
            yield
        else:
            with _hooked():
                yield
    finally:
        _monitors.remove(monitor)


def _report_call(frame: FrameType) -> bool:
    """Reports a call to the monitors. Returns False if the frame's code is of no interest to them."""
    code = frame.f_code
    is_models = frame_kind_of(code.co_filename) is FrameKind.USER
    is_notable = code.co_name in _CONTEXT_MANAGEMENT or code.co_filename == random.__file__
    if is_notable and _is_called_by_the_model(frame):
        for monitor in _monitors:
            monitor.on_library_call(frame)
    if is_models:
        for monitor in _monitors:
            monitor.on_call(frame)
    return is_models or is_notable


def _is_called_by_the_model(frame: FrameType) -> bool:
    caller = frame.f_back
    while caller is not None and caller.f_code.co_filename == contextlib.__file__:  # as by an ExitStack
        caller = caller.f_back
    return caller is not None and is_users(caller)


def _report_exception(frame: FrameType, error: BaseException) -> None:
    if frame.f_code.co_exceptiontable and frame_kind_of(frame.f_code.co_filename) is FrameKind.USER:
        for monitor in _monitors:
            monitor.on_exception(frame, error)


if sys.version_info >= (3, 12):
    _UNASSIGNED_TOOLS = (4, 3)  # Python sets the others aside for debuggers, coverage, profilers and JITs

    @contextmanager
    def _hooked() -> Iterator[None]:
        monitoring, thread = sys.monitoring, threading.get_ident()

        def on_start(code: CodeType, offset: int) -> Any:
            is_this_thread = threading.get_ident() == thread
            return monitoring.DISABLE if is_this_thread and not _report_call(sys._getframe(1)) else None

        def on_raise(code: CodeType, offset: int, error: BaseException) -> None:
            if code.co_exceptiontable and threading.get_ident() == thread:
                _report_exception(sys._getframe(1), error)

        tool = next((tool for tool in _UNASSIGNED_TOOLS if monitoring.get_tool(tool) is None), None)
        if tool is None:
            raise Abort(Problem("Other tools use all of sys.monitoring.", None, "Export without them."))
        events = monitoring.events
        callbacks = {events.PY_START: on_start, events.PY_RESUME: on_start, events.RAISE: on_raise}
        monitoring.use_tool_id(tool, "fx2onnx")
        try:
            for event, callback in callbacks.items():
                monitoring.register_callback(tool, event, callback)  # type: ignore[arg-type]
            monitoring.set_events(tool, sum(callbacks))
            yield
        finally:
            monitoring.set_events(tool, 0)
            for event in callbacks:
                monitoring.register_callback(tool, event, None)
            monitoring.free_tool_id(tool)

    def _switched(is_on: bool) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

else:

    def _on_event(frame: FrameType, event: str, arg: Any) -> Callable[..., Any] | None:
        if event == "exception":
            _report_exception(frame, arg[1].with_traceback(arg[2]))
        elif event == "call" and _report_call(frame) and frame.f_code.co_exceptiontable:
            frame.f_trace_lines = False
            return _on_event
        return None

    @contextmanager
    def _hooked() -> Iterator[None]:
        with _switched(True):
            yield

    class _Switched:
        """Turns `sys.settrace` on or off. A class, since a generator is too slow to enter per operator."""

        def __init__(self, is_on: bool) -> None:
            self._wanted = _on_event if is_on else None

        def __enter__(self) -> None:
            self._outer = sys.gettrace()
            sys.settrace(self._wanted)

        def __exit__(self, raised: Any, *_: Any) -> None:
            is_taken_over = sys.gettrace() is not self._wanted
            sys.settrace(self._outer)
            if is_taken_over and raised is None:
                what = "A debugger took over sys.settrace, which the exporter needs to follow the model."
                raise Abort(Problem(what, None, "Remove the breakpoint, or use Python 3.12 or later."))

    _switched = _Switched


def suspended() -> AbstractContextManager[None]:
    """Stops monitoring within the block, for tracer work that runs none of the model's code."""
    return _switched(False)


def resumed() -> AbstractContextManager[None]:
    """Resumes monitoring within the block, for model code that the tracer calls."""
    return _switched(True)
