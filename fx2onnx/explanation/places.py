"""Where code is: the model's lines, PyTorch's definitions and kernels, and our lowerings."""

import functools
import inspect
import linecache
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fx2onnx.capture.environment.locations import is_ours, relative_path
from fx2onnx.capture.provenance.aten_kernels import Dispatch
from fx2onnx.explanation.records import NativeKernel, Place
from fx2onnx.lowering import Lowering

_BESIDE_TORCH = Path(torch.__file__).parent.parent
_LONGEST_HEADER = 200  # lines of decorators, or of a table, before the one that is looked for


def operator_name(target: Any) -> str:
    """An operator's name, without the overload if that is the default one."""
    return str(target).removesuffix(".default")


@functools.cache
def place_of_line(path: str, line: int) -> Place:
    """The place of a line, with its text."""
    return Place(_short(path), line, linecache.getline(path, line).strip(), path)


def place_of_function(function: Callable[..., Any]) -> Place | None:
    """The place of a function's `def`. None if the function is not written in Python."""
    function = inspect.unwrap(function)
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    if (code := getattr(function, "__code__", None)) is None:
        return None
    line = _first_match(rf"def {re.escape(code.co_name)}\b", code.co_filename, code.co_firstlineno)
    return Place(_short(code.co_filename), line, code.co_name, code.co_filename)


def place_of_lowering(lowering: Lowering, target: Any) -> Place | None:
    """The place of a lowering's function, or of its row if a table defines the lowering."""
    place = place_of_function(lowering.function)
    path, line = lowering.registered_at
    is_row = place is None or (is_ours(place.path) and "<locals>" in lowering.function.__qualname__)
    if is_row and path:
        packet = ".".join(str(target).split(".")[:2])
        return place_of_line(path, _first_match(rf"{re.escape(packet)}\b", path, line))
    return place


def kernel_of(dispatch: Dispatch) -> NativeKernel:
    """The record of the native kernel that eager dispatches to."""
    source = Place(_short(dispatch.file), dispatch.line, dispatch.function, dispatch.file)
    return NativeKernel(operator_name(dispatch.op), dispatch.key, dispatch.backend, source)


@functools.cache
def _first_match(pattern: str, path: str, start: int) -> int:
    lines = range(start, start + _LONGEST_HEADER)
    return next((line for line in lines if re.search(pattern, linecache.getline(path, line))), start)


@functools.cache
def _short(path: str) -> str:
    if Path(path).is_relative_to(_BESIDE_TORCH):
        return Path(path).relative_to(_BESIDE_TORCH).as_posix()
    return path and relative_path(path)
