"""Swaps rewritten code into the functions that use it, for the length of a trace."""

import builtins
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

from fx2onnx.capture.environment import replaced
from fx2onnx.capture.locations import Author, author_of, codes_within
from fx2onnx.capture.symbols import SYMBOLIC_TYPES


class Patches:
    def __init__(self) -> None:
        self._rewritten: dict[CodeType, CodeType] = {}
        self._ours: set[CodeType] = set()
        self._functions: dict[FunctionType, None] = {}
        self._searched_files: set[str] = set()
        self._finished_frames: list[FrameType] = []

    def add(self, original: CodeType, rewritten: CodeType, stack: Iterable[FrameType]) -> None:
        self._rewritten[original] = rewritten
        self._ours.update(codes_within(rewritten))
        self._finished_frames += stack

    def covers(self, code: CodeType) -> bool:
        return code in self._ours or code in self._rewritten

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._find_functions()
        with ExitStack() as stack:
            for function in self._functions:
                if (code := self._patched(function.__code__)) is not function.__code__:
                    stack.enter_context(replaced(function, "__code__", code))
            yield

    def _patched(self, code: CodeType) -> CodeType:
        """A function that is defined anew on each call is patched in the code that defines it."""
        if code in self._rewritten:
            return self._rewritten[code]
        constants = [self._patched(c) if isinstance(c, CodeType) else c for c in code.co_consts]
        is_same = all(new is old for new, old in zip(constants, code.co_consts))
        return code if is_same else code.replace(co_consts=tuple(constants))

    def _find_functions(self) -> None:
        # Code does not know its functions. A finished frame knows one, even if the collector is frozen.
        candidates = gc.get_referents(*self._finished_frames)
        files = {code.co_filename for code in self._rewritten}
        if any("<locals>" in code.co_qualname for code in self._rewritten) and files != self._searched_files:
            candidates += gc.get_objects()
            self._searched_files = files
        found = (f for f in candidates if type(f) is FunctionType and f.__code__.co_filename in files)
        self._functions |= dict.fromkeys(found)
        self._finished_frames.clear()


def _isinstance(value: Any, kind: Any) -> bool:
    is_number = type(value) in SYMBOLIC_TYPES and builtins.isinstance(value.node.pytype(), kind)
    return is_number or builtins.isinstance(value, kind)


@contextmanager
def symbols_passing_for_numbers(owners: Iterable[Any]) -> Iterator[None]:
    """Makes `isinstance(size, int)` hold in the files of these classes and functions, and their helpers."""
    modules = {base.__module__ for owner in owners for base in getattr(owner, "__mro__", [owner])}
    spaces = [vars(sys.modules[name]) for name in modules if name in sys.modules]
    spaces += [owner.__globals__ for owner in owners if type(owner) is FunctionType]
    spaces += [
        f.__globals__
        for space in filter(_is_users, spaces)
        for f in space.values()
        if type(f) is FunctionType
    ]
    patched = {id(space): space for space in spaces if "isinstance" not in space and _is_users(space)}
    try:
        for space in patched.values():
            space["isinstance"] = _isinstance
        yield
    finally:
        for space in patched.values():
            space.pop("isinstance", None)


def _is_users(space: dict[str, Any]) -> bool:
    filename = space.get("__file__")
    return author_of(filename) is Author.USER if filename else space.get("__name__") == "__main__"
