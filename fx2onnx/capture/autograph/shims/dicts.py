"""Dicts whose keys hold dynamic sizes: tables to look up, and caches that a call adds to."""

import sys
from collections import OrderedDict
from types import FunctionType
from typing import Any

from torch import Tensor

from fx2onnx.capture.autograph.paths.branches import among, choose, condition_in
from fx2onnx.capture.autograph.paths.exceptions import proxy_class, rejects_a_proxy
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.paths import active_paths
from fx2onnx.capture.autograph.shims.arithmetic import is_symbolic
from fx2onnx.capture.autograph.shims.builtins import any_, equal, truth
from fx2onnx.capture.environment.locations import is_users
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, Symbolic

IMPLEMENTS_PYTHON = True  # see `exceptions.implements_python`


@proxy_class
class _Key:
    """Holds a symbol's place in a dict until the trace ends."""

    __hash__ = object.__hash__

    def __init__(self, content: Any) -> None:
        self.content = content

    def __eq__(self, other: object) -> bool:
        if is_users(sys._getframe(1)):
            active_tracer().abort(
                "The keys of a dict are read, and one is a dynamic size.", "Keep pairs in a list."
            )
        return self is other


def is_symbolic_access(table: Any, key: Any) -> bool:
    """Whether `table` is a dict, and either the key or one of the dict's own keys is symbolic."""
    if type(table) not in (dict, OrderedDict) or (paths := active_paths.get(None)) is None:
        return False
    return id(table) in paths.symbolic_dicts or is_symbolic_key(key)


def is_symbolic_key(key: Any) -> bool:
    """Whether a key is a symbol, a tuple that holds one, or an object that hashes one."""
    if isinstance(key, tuple):
        return any(map(is_symbolic_key, key))
    if type(key) in SYMBOLIC_TYPES or type(type(key).__hash__) is not FunctionType or isinstance(key, Tensor):
        return is_symbolic(key)
    try:
        hash(key)
    except TypeError as error:
        return rejects_a_proxy(error)
    return False


def has(table: dict[Any, Any], key: Any) -> Any:
    """As `key in table`."""
    return any_(match for _, match in _candidates(table, key))


def get(site: Site, table: dict[Any, Any], key: Any, default: Any = None, /) -> Any:
    """As `table.get(key, default)`."""
    if not is_symbolic_access(table, key):
        return NotImplemented
    candidates = _candidates(table, key)
    return choose(site, has(table, key), lambda: _value_among(site, table, candidates), lambda: default)


def setdefault(site: Site, table: dict[Any, Any], key: Any, default: Any = None, /) -> Any:
    """As `table.setdefault(key, default)`."""
    if not is_symbolic_access(table, key):
        return NotImplemented
    if has(table, key):
        return _value_among(site, table, _candidates(table, key))
    store(default, table, key)
    return default


def look_up(site: Site, table: dict[Any, Any], key: Any) -> Any:
    """As `table[key]`. The graph checks that the key is there, unless the model catches KeyError."""
    is_there = condition_in(has(table, key))
    if isinstance(is_there, Symbolic):
        is_required = active_paths.get().assume_false((~is_there).expr, KeyError, is_checked=True)
        is_there = is_required or bool(active_tracer().shape_env.wrap(is_there))
    if not is_there:
        raise KeyError(key)
    return _value_among(site, table, _candidates(table, key))


def store(value: Any, table: Any, key: Any) -> None:
    """As `table[key] = value`, whose parts Python evaluates in this order."""
    if is_symbolic_access(table, key):
        candidates = _candidates(table, key) if has(table, key) else []
        if candidates:
            *tried, (last, _) = candidates
            key = next((held for held, match in tried if match), last)
        elif is_symbolic_key(key):
            paths, key = active_paths.get(), _Key(key)
            paths.symbolic_dicts[id(table)] = table
            paths.cleanup.callback(table.pop, key, None)
    table[key] = value


def _candidates(table: dict[Any, Any], key: Any) -> list[tuple[Any, Any]]:
    """The table's keys that may equal this one, each with whether it does."""
    matches = ((held, truth(equal(key, held.content if type(held) is _Key else held))) for held in table)
    return [(held, match) for held, match in matches if match is not False]


def _value_among(site: Site, table: dict[Any, Any], candidates: list[tuple[Any, Any]]) -> Any:
    """The value of the matching candidate. At most one matches, so a sum gives its position."""
    index = sum(position * match for position, (_, match) in enumerate(candidates))
    return among(site.as_("entry"), index, len(candidates), lambda position: table[candidates[position][0]])
