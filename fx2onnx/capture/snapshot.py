"""Remembers the Python state within reach of some objects, to find what changed it and to put it back."""

import logging
import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from fx2onnx.capture.symbols import SYMBOLIC_TYPES


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()

_LEAVES = (
    *(torch.Tensor, int, float, str, bytes, type(None), *SYMBOLIC_TYPES),
    *(type, ModuleType, FunctionType, BuiltinFunctionType, logging.Logger),
)
_DEEPEST_PLAIN_OBJECT = 4  # below a module; further down lie the internals of other libraries


class Snapshot:
    """Covers lists, dicts, sets, closure cells and objects' attributes, but no tensor's content."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        seen: set[int] = set()
        waiting = [(root, 0) for root in roots]
        while waiting:
            value, depth = waiting.pop()
            if isinstance(value, _LEAVES) or id(value) in seen or hasattr(type(value), "is_traced"):
                continue
            seen.add(id(value))
            if isinstance(value, (dict, list, set, deque, CellType)):
                content = content_of(value)
                self._saved[id(value)] = value, content
                if content:
                    waiting += [
                        (item, depth) for item in (content.values() if type(content) is dict else content)
                    ]
            elif isinstance(value, tuple):
                waiting += [(item, depth) for item in value]
            elif isinstance(value, MethodType):
                waiting.append((value.__self__, depth))
            elif isinstance(value, nn.Module):
                waiting.append((vars(value), 0))
            elif depth < _DEEPEST_PLAIN_OBJECT and _is_plain_object(value):
                waiting.append((vars(value), depth + 1))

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
    return dict(holder) if isinstance(holder, dict) else list(holder)


def refill(holder: Any, content: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = content[0]
        if content[0] is MISSING:
            del holder.cell_contents
    elif isinstance(holder, dict):
        # Through the built-in base, since subclasses such as model outputs forbid deletion.
        base: Any = next(
            kind for kind in type(holder).__mro__ if kind.__module__ in ("builtins", "collections")
        )
        base.clear(holder)
        for key, value in content.items():
            base.__setitem__(holder, key, value)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(content)


def _still_holds(holder: Any, before: Any) -> bool:
    if isinstance(holder, CellType):
        return content_of(holder)[0] is before[0]
    if len(holder) != len(before):
        return False
    if isinstance(holder, dict):
        return all(map(operator.is_, holder.values(), before.values())) and all(
            map(operator.is_, holder, before)
        )
    return all(map(operator.is_, holder, before))


def _is_plain_object(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names and package not in (
        "types",
        "argparse",
        "collections",
        "abc",
    )
    is_ours = package in ("fx2onnx", "sympy") or isinstance(value, (torch.fx.Graph, torch.fx.Node))
    return isinstance(getattr(value, "__dict__", None), dict) and not is_foreign and not is_ours
