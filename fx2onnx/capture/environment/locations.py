"""Source locations during a trace: which module is running, and which of the user's lines."""

import enum
import functools
import importlib.metadata
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

import mpmath
import sympy
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from fx2onnx.capture.environment.script_state import class_name_of
from fx2onnx.core.errors import Location

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = str(PurePath(__file__).parents[2]) + os.sep
_MODEL_FOLDERS = tuple(_TORCH + name + os.sep for name in ("nn", "ao", "distributions", "masked"))
_ALGEBRA = tuple(os.path.dirname(module.__file__) + os.sep for module in (sympy, mpmath))
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

# In the globals of generated code: a function from its line numbers to an `Origin`, or to None.
ORIGINS = "__origins__"


class Origin(NamedTuple):
    """A line of source, and whether it is the user's."""

    path: str
    line: int
    is_users: bool


class FrameKind(enum.Enum):
    """Whose code a frame runs."""

    USER = enum.auto()  # the model, and any library but torch
    TORCH = enum.auto()  # the Python of torch's own layers and functions
    INTERNAL = enum.auto()  # dispatch, symbolic arithmetic, and fx2onnx


def is_ours(filename: str) -> bool:
    """Whether the file is part of fx2onnx. The example models count as the user's."""
    return filename.startswith(_OURS) and filename != _OURS + "examples.py"


@functools.cache
def is_installed(filename: str) -> bool:
    """Whether the file lies in `site-packages` or `dist-packages`, or `pip install --target` put it there."""
    if "-packages" in filename:
        return True
    roots = (os.path.join(root, "") for root in sys.path if isinstance(root, str) and os.path.isabs(root))
    return any(
        filename.startswith(root) and PurePath(filename[len(root) :]).as_posix() in _files_installed_in(root)
        for root in roots
    )


@functools.cache
def _files_installed_in(folder: str) -> frozenset[str]:
    records = (found.read_text("RECORD") or "" for found in importlib.metadata.distributions(path=[folder]))
    return frozenset(line.partition(",")[0] for record in records for line in record.splitlines())


@functools.cache
def frame_kind_of(filename: str) -> FrameKind:
    """Whose code a file holds."""
    if filename.startswith(_TORCH):
        is_model = filename.startswith(_MODEL_FOLDERS) or filename == _TORCH + "functional.py"
        is_call_path = filename.endswith(os.path.join("modules", "module.py"))
        return FrameKind.TORCH if is_model and not is_call_path else FrameKind.INTERNAL
    is_standard = filename.startswith(_STANDARD_LIBRARY) and not is_installed(filename)
    is_internal = is_standard or is_ours(filename) or filename.startswith(("<frozen", *_ALGEBRA))
    return FrameKind.INTERNAL if is_internal else FrameKind.USER


@functools.cache
def relative_path(filename: str) -> str:
    """A file's path from its top package down, which is the same on every machine."""
    if filename.startswith("<"):  # generated code, often with a serial number in its name
        return "<generated>"
    path = PurePath(filename)
    packages = 0
    while packages + 1 < len(path.parents) and os.path.exists(path.parents[packages] / "__init__.py"):
        packages += 1
    return "/".join(path.parts[-packages - 1 :])


def is_models(frame: FrameType) -> bool:
    """Whether the frame runs the model's own code, a library's, or that of one of torch's layers."""
    return frame_kind_of(frame.f_code.co_filename) is not FrameKind.INTERNAL


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs the model's own code, or that of a library other than torch."""
    return frame_kind_of(frame.f_code.co_filename) is FrameKind.USER


def codes_within(code: CodeType) -> Iterator[CodeType]:
    """The code object and all those nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_within(constant)


def lines_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """The model's frames that an exception passed through, with their lines, innermost first."""
    lines = reversed(list(traceback.walk_tb(error.__traceback__)))
    return [(frame, line) for frame, line in lines if is_models(frame)]


def _origin_of(frame: FrameType, line: int) -> tuple[str, int, bool]:
    if ORIGINS in frame.f_globals:
        return frame.f_globals[ORIGINS](line) or ("", 0, False)
    return frame.f_code.co_filename, line, is_users(frame)


class Locator:
    """Finds the `Location` in the model that a trace has reached."""

    def __init__(self, module_names: dict[nn.Module, str]) -> None:
        self._module_names = module_names
        self._running: list[nn.Module] = []
        self._entry: FrameType | None = None
        self._locations: dict[tuple[Any, str, int], Location] = {}
        # For a graph traced earlier, whose nodes say where they came from.
        self.stated: Location | None = None

    @contextmanager
    def following(self, entry: FrameType) -> Iterator[None]:
        """Follows the module calls that this thread makes below the frame `entry`."""
        self._entry, thread = entry, threading.get_ident()

        def enter(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                self._running.append(module)

        def leave(module: nn.Module, *_: Any) -> None:
            if threading.get_ident() == thread and self._running[-1:] == [module]:
                self._running.pop()

        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(enter))
            hooks.enter_context(register_module_forward_hook(leave, always_call=True))
            try:
                yield
            finally:
                self._entry = None

    def frames(self) -> Iterator[FrameType]:
        """The model's frames, innermost first."""
        frame: FrameType | None = sys._getframe(1) if self._entry else None
        while frame is not None and frame is not self._entry:
            if frame_kind_of(frame.f_code.co_filename) is not FrameKind.INTERNAL:
                yield frame
            frame = frame.f_back

    def here(self) -> Location:
        """The location of the model's current line."""
        if self.stated is not None:
            return self.stated
        return self.among((frame, frame.f_lineno) for frame in self.frames())

    def among(self, lines: Iterator[tuple[FrameType, int]], module: nn.Module | None = None) -> Location:
        """The user's innermost line, or torch's if the model has none of the user's."""
        path, number = "", 0
        for frame, line in lines:
            file, line, is_own = _origin_of(frame, line)
            if is_own or not path:
                path, number = file, line
            if is_own:
                break
        if module is None and self._running:
            module = self._running[-1]
        if (module, path, number) not in self._locations:
            name, kind = (
                ("", "") if module is None else (self._module_names.get(module, ""), class_name_of(module))
            )
            self._locations[module, path, number] = Location(
                name, kind, path and relative_path(path), number, path
            )
        return self._locations[module, path, number]

    def of_exception(self, error: BaseException) -> Location:
        """The location in the model at which an exception was raised."""
        lines = lines_of(error)
        owners = (frame.f_locals.get("self") for frame, _ in lines)
        return self.stated or self.among(
            iter(lines), next((m for m in owners if isinstance(m, nn.Module)), None)
        )
