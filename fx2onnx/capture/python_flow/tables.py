"""Dicts whose keys hold dynamic sizes: tables to look up, and caches that a call adds to."""

from dataclasses import dataclass
from typing import Any

from fx2onnx.capture.python_flow.built_ins import any_, equal, is_symbolic
from fx2onnx.capture.python_flow.merging import choose, condition_in
from fx2onnx.capture.python_flow.sites import Site, active_sites
from fx2onnx.capture.tracer import active_tracer
from fx2onnx.symbolic import Symbolic


@dataclass(eq=False)
class _Key:
    """Holds a symbol's place in a dict until the trace ends."""

    content: Any


def is_symbolic_access(table: Any, key: Any) -> bool:
    return type(table) is dict and any(map(is_symbolic, key if isinstance(key, tuple) else [key]))


def has(table: dict[Any, Any], key: Any) -> Any:
    return any_(equal(key, other) for other, _ in _entries(table))


def get(site: Site, table: dict[Any, Any], key: Any, default: Any = None) -> Any:
    if not is_symbolic_access(table, key):
        return NotImplemented
    return choose(site, has(table, key), lambda: look_up(site, table, key), lambda: default)


def look_up(site: Site, table: dict[Any, Any], key: Any) -> Any:
    is_there = condition_in(has(table, key))
    if isinstance(is_there, Symbolic):
        is_there = active_sites.get().rule_out((~is_there).expr, KeyError, is_checked=True)
    if not is_there:
        raise KeyError(key)
    candidates = [entry for entry in _entries(table) if condition_in(equal(key, entry[0])) is not False]

    def among(first: tuple[Any, Any], *others: tuple[Any, Any]) -> Any:
        return choose(site, not others or equal(key, first[0]), lambda: first[1], lambda: among(*others))

    return among(*candidates)


def store(value: Any, table: Any, key: Any) -> None:
    """As `table[key] = value`, whose parts Python evaluates in this order."""
    if is_symbolic_access(table, key):
        if condition_in(has(table, key)) is not False:
            active_tracer().abort(
                "A dict entry is set under a dynamic size that may be among its keys already.",
                "Set it only `if key not in` the dict, or use functools.lru_cache.",
            )
        key = _Key(key)
        active_sites.get().leftovers.callback(table.pop, key, None)
    table[key] = value


def _entries(table: dict[Any, Any]) -> list[tuple[Any, Any]]:
    return [(key.content if isinstance(key, _Key) else key, value) for key, value in table.items()]
