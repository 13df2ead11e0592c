"""Remembers the Python state within reach of some objects, to find what changed it and to put it back."""

import gc
import logging
import operator
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from fx2onnx.capture.locations import Author, author_of, codes_within
from fx2onnx.capture.symbols import SYMBOLIC_TYPES


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()

_LEAVES = (
    *(torch.Tensor, int, float, str, bytes, type(None), *SYMBOLIC_TYPES),
    *(type, ModuleType, BuiltinFunctionType, logging.Logger),
)
_HOMES_OF_NAMESPACES = ("types", "argparse", "collections", "abc")
_DEEPEST_PLAIN_OBJECT = 4  # below a module; further down lie the internals of other libraries


class Snapshot:
    """Covers lists, dicts, sets, closure cells and objects' attributes, but no tensor's content.

    With `follow_globals`, also the global variables that the user's functions among them name.
    """

    def __init__(self, roots: Iterable[Any], follow_globals: bool = False) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._watched: list[tuple[Any, Any]] = []  # what cannot be put back, with its fingerprint
        self._follows_globals = follow_globals
        seen: set[int] = set()
        waiting = [(root, 0) for root in roots]
        while waiting:
            value, depth = waiting.pop()
            if (
                not isinstance(value, _LEAVES)
                and id(value) not in seen
                and not hasattr(type(value), "is_traced")
            ):
                seen.add(id(value))
                waiting += self._take_in(value, depth)

    def _take_in(self, value: Any, depth: int) -> list[tuple[Any, int]]:
        """Saves one object, and returns those inside it."""
        inside: Iterable[Any] = ()
        if isinstance(value, (dict, list, set, deque, CellType)):
            content = self._save(value)
            inside = content.values() if isinstance(content, dict) else content
        elif isinstance(value, tuple):
            inside = value
        elif isinstance(value, MethodType):
            inside = value.__self__, value.__func__
        elif isinstance(value, FunctionType):
            inside = [*(value.__closure__ or ()), *self._globals_of(value)]
        elif isinstance(value, nn.Module):
            depth, attributes = 0, self._save(vars(value))
            inside = [type(value).forward, *(item for key, item in attributes.items() if "_hooks" not in key)]
        elif isinstance(value, (Iterator, np.ndarray, random.Random)):
            self._watched += [(value, _fingerprint(value))] if self._follows_globals else []
        elif depth < _DEEPEST_PLAIN_OBJECT and _is_plain_object(value):
            depth, inside = depth + 1, [vars(value)]
        return [(item, depth) for item in inside]

    def _save(self, holder: Any) -> Any:
        return self._saved.setdefault(id(holder), (holder, content_of(holder)))[1]

    def _globals_of(self, function: FunctionType) -> list[Any]:
        code, space = function.__code__, function.__globals__
        if not self._follows_globals or author_of(code.co_filename) is not Author.USER:
            return []
        if id(space) not in self._saved:
            self._save(space)
        named = (space[name] for inner in codes_within(code) for name in inner.co_names if name in space)
        return [item for item in named if not isinstance(item, FunctionType) or item.__globals__ is space]

    def covers(self, holder: Any) -> bool:
        return id(holder) in self._saved

    def changed_beyond_repair(self) -> Any:
        """An iterator that has advanced or an array that was written to, if there is one."""
        return next((value for value, before in self._watched if _fingerprint(value) != before), None)

    def holders(self) -> Iterator[Any]:
        return (holder for holder, _ in self._saved.values())

    def before(self, holder: Any) -> Any:
        return self._saved[id(holder)][1]

    def changes(self) -> list[tuple[Any, Any]]:
        """Each holder that has changed, with its present content."""
        return [(h, content_of(h)) for h, before in self._saved.values() if not _still_holds(h, before)]

    def restore(self) -> None:
        for holder, _ in self.changes():
            refill(holder, self.before(holder))


def content_of(holder: Any) -> Any:
    """A copy: a dict for a dict, and otherwise a list, which for a cell has one item."""
    if isinstance(holder, CellType):
        try:
            return [holder.cell_contents]
        except ValueError:
            return [MISSING]
    base = _built_in_base(holder)
    return dict(base.items(holder)) if isinstance(holder, dict) else list(base.__iter__(holder))


def refill(holder: Any, content: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = content[0]
        if content[0] is MISSING:
            del holder.cell_contents
        return
    base = _built_in_base(holder)
    base.clear(holder)
    if isinstance(holder, dict):
        for key, value in content.items():
            base.__setitem__(holder, key, value)
    else:
        (base.update if isinstance(holder, set) else base.extend)(holder, content)


def _built_in_base(holder: Any) -> Any:
    """Subclasses may forbid deletion, as model outputs do, or make a new item on each read."""
    return next(kind for kind in type(holder).__mro__ if kind.__module__ in ("builtins", "collections"))


def _still_holds(holder: Any, before: Any) -> bool:
    now = holder if type(holder) in (dict, list, OrderedDict) else content_of(holder)
    if len(now) != len(before) or not all(map(operator.is_, now, before)):
        return False
    return not isinstance(now, dict) or all(map(operator.is_, now.values(), before.values()))


def _fingerprint(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, random.Random):
        return value.getstate()
    if frame := getattr(value, "gi_frame", None):
        return frame.f_lasti, list(map(id, frame.f_locals.values()))
    parts = [part for part in gc.get_referents(value) if isinstance(part, Iterator)]  # as in zip or enumerate
    return operator.length_hint(value, -1), repr(value), list(map(_fingerprint, parts))


def _is_plain_object(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names and package not in _HOMES_OF_NAMESPACES
    is_ours = package in ("fx2onnx", "sympy") or isinstance(value, (torch.fx.Graph, torch.fx.Node))
    return isinstance(getattr(value, "__dict__", None), dict) and not is_foreign and not is_ours
