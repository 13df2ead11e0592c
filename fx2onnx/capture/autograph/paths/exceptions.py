"""Tells the exceptions that eager raises too from those that only a trace does."""

import dis
import functools
import re
import sys
import traceback
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.nn.modules import module

from fx2onnx.capture.autograph.source import syntax
from fx2onnx.capture.control_flow.lists import TracedList
from fx2onnx.capture.control_flow.record_lists import TracedNones, TracedRecords
from fx2onnx.capture.environment.locations import FrameKind, frame_kind_of, is_ours
from fx2onnx.capture.environment.signals import as_in_eager
from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.symbolic import SYMBOLIC_TYPES

C = TypeVar("C", bound=type)

# Python names an object's class in the message when a function rejects the object.
_NUMBER_NAMES = {cls.__name__ for cls in SYMBOLIC_TYPES}
_PROXY_NAMES = {*_NUMBER_NAMES, *(kind.__name__ for kind in (Traced, TracedList, TracedRecords, TracedNones))}
# Messages that a plain number gets too.
_AS_FOR_ANY_NUMBER = re.compile(r"not (iterable|subscriptable|callable)|non-iterable|no len\(\)|no attribute")


def proxy_class(cls: C) -> C:
    """Registers a class whose instances take the place of eager's values, for `rejects_a_proxy`."""
    _PROXY_NAMES.add(cls.__name__)
    return cls


def simulated(kind: Any) -> Exception:
    """An exception for what eager raises on this path. The model may not read its unknown message."""
    return as_in_eager(_without_message(kind)("eager PyTorch raises here on some inputs"))


def is_raised_in_eager(error: BaseException) -> bool:
    """Whether the exception is known to owe nothing to the trace."""
    if hasattr(error, "is_raised_in_eager"):
        return True
    if not isinstance(error, Exception) or type(error).__module__.startswith("fx2onnx"):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or rejects_a_proxy(error):
        return False
    if any(frame.f_code.co_name == "__torch_dispatch__" for frame in frames):
        return False
    code = frames[-1].f_code
    if (
        implements_python(frames[-1])
        or code.co_filename == module.__file__
        or code is torch._check_with.__code__
    ):
        return True
    is_internal = is_ours(code.co_filename) or str(frames[-1].f_globals.get("__name__")).startswith(
        ("torch", "sympy")
    )
    return frame_kind_of(code.co_filename) is not FrameKind.INTERNAL or not is_internal


def implements_python(frame: FrameType) -> bool:
    """Whether the frame carries out a statement or a built-in on behalf of a rewritten function.

    Such modules set `IMPLEMENTS_PYTHON`. What they raise counts as raised by Python itself.
    """
    return "IMPLEMENTS_PYTHON" in frame.f_globals and is_ours(frame.f_code.co_filename)


def rejects_a_proxy(error: BaseException) -> bool:
    """Whether the error is a function's rejection of a proxy, where eager's value might be accepted."""
    if not isinstance(error, (TypeError, ValueError, AttributeError)):
        return False
    text = " ".join(arg for arg in error.args if type(arg) is str)
    name = next((word for word in re.findall(r"\w+", text) if word in _PROXY_NAMES), None)
    if name is None or (name == Traced.__name__ and isinstance(error, AttributeError)):
        return False
    return not (name in _NUMBER_NAMES and _AS_FOR_ANY_NUMBER.search(text))


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` statement of the model's threw the error."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or frame_kind_of(last.tb_frame.f_code.co_filename) is FrameKind.INTERNAL:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def missing_variable(error: BaseException) -> str | None:
    """The variable that a NameError is about. An UnboundLocalError has it only in its message."""
    names = re.findall(r"'(\w+)'", str(error)) if isinstance(error, NameError) else []
    return names[0] if names else None


@functools.cache
def _without_message(kind: Any) -> type[Exception]:
    def text(error: Exception) -> str:
        frame = sys._getframe(1)
        if frame_kind_of(frame.f_code.co_filename) is FrameKind.USER and syntax.keeps_text(frame):
            active_tracer().abort(
                "The model reads the message of an exception that is raised on some inputs only.",
                "Test for the condition itself, with an `if`.",
            )
        return kind.__str__(error)

    return type(kind.__name__, (kind,), {"__str__": text, "__repr__": text, "__module__": kind.__module__})
