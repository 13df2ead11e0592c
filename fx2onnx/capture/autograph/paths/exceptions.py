"""Tells the exceptions that eager raises too from those that only a trace does."""

import dis
import functools
import re
import sys
import traceback
from pathlib import PurePath
from types import CodeType
from typing import Any

import torch
from torch.nn.modules import module

from fx2onnx.capture.autograph.source import syntax
from fx2onnx.capture.environment.locations import FrameKind, frame_kind_of, is_ours
from fx2onnx.capture.environment.signals import as_in_eager
from fx2onnx.capture.tracer.tracer import active_tracer

# Python names an object's class when it turns the object down.
_PROXY_NAMES = re.compile(r"\b(Sym(Bool|Int|Float)|Traced(List|Records)?|Chosen|Rows|RowIterator|_Key)\b")
_AS_FOR_ANY_NUMBER = re.compile(r"not (iterable|subscriptable|callable)|non-iterable|no len\(\)|no attribute")
_STANDING_FOR_PYTHON = tuple(
    str(PurePath(__file__).parents[1] / f"{name}.py")
    for name in (
        "operators",
        "loop_statements",
        "shims/calls",
        "shims/builtins",
        "shims/arithmetic",
        "shims/iteration",
        "shims/dicts",
    )
)


def simulated(kind: Any) -> Exception:
    """What eager raises on the path being traced. Its message is not known, so the model may not use it."""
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
    if stands_for_python(code) or code.co_filename == module.__file__ or code is torch._check_with.__code__:
        return True
    is_internal = is_ours(code.co_filename) or str(frames[-1].f_globals.get("__name__")).startswith(
        ("torch", "sympy")
    )
    return frame_kind_of(code.co_filename) is not FrameKind.INTERNAL or not is_internal


def stands_for_python(code: CodeType) -> bool:
    """Whether the code carries out a statement or a built-in of a rewritten function."""
    return code.co_filename in _STANDING_FOR_PYTHON


def rejects_a_proxy(error: BaseException) -> bool:
    """Whether a function turned down a proxy, where it might take the value that eager has."""
    if not isinstance(error, (TypeError, ValueError, AttributeError)):
        return False
    text = " ".join(arg for arg in error.args if type(arg) is str)
    names = _PROXY_NAMES.search(text)
    if names is None or (names[1] == "Traced" and isinstance(error, AttributeError)):
        return False
    return not (names[1].startswith("Sym") and _AS_FOR_ANY_NUMBER.search(text))


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` of the model's threw it."""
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
