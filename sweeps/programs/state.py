"""Describes all that a loaded program holds, to tell whether an export changed any of it."""

import gc
from collections import OrderedDict, deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

# Python and the standard library fill these in on first use.
_CACHES = {"__builtins__", "__warningregistry__", "__slotnames__", "__annotations__", "__annotations_cache__"}


def state_of(module: ModuleType) -> dict[str, str]:
    """A description of each value that the program's globals reach, by its path, and of torch's modes."""
    modes = torch.is_grad_enabled(), torch.compiler.is_compiling()
    state, seen = {"torch's modes": repr(modes)}, set()
    waiting = deque((name, value) for name, value in vars(module).items() if name not in _CACHES)
    while waiting:
        path, value = waiting.popleft()
        state[path] = _description(value)
        if id(value) not in seen:
            seen.add(id(value))
            parts = _parts(value, module.__name__)
            waiting += [(f"{path}.{name}", part) for name, part in parts if name not in _CACHES]
    return state


def first_change(before: dict[str, str], after: dict[str, str]) -> str | None:
    """The path of a value that differs."""
    return next((path for path in (*before, *after) if before.get(path) != after.get(path)), None)


def _description(value: Any) -> str:
    if type(value) in (bool, int, float, str):
        return repr(value)
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return f"{id(value)} {value.tolist()}"
    return f"{id(value)} {type(value).__name__}"


def _parts(value: Any, home: str) -> Iterator[tuple[str, Any]]:
    # Exact types, since a proxy that the export left behind may pass for a list and fail when read.
    if type(value) in (dict, OrderedDict):
        for position, (key, item) in enumerate(value.items()):
            yield key if type(key) is str else f"<{position}>", item
    elif type(value) in (list, tuple, deque, set):
        yield from ((str(position), item) for position, item in enumerate(value))
    elif isinstance(value, torch.nn.Module) or getattr(value, "__module__", None) == home:
        yield from getattr(value, "__dict__", {}).items()
        if isinstance(value, FunctionType):
            yield from (("__code__", value.__code__), ("__defaults__", value.__defaults__))
        elif hasattr(value, "cache_info"):
            # Eager fills an lru_cache too. Only a proxy for a tensor must not stay in it.
            held = [item for item in gc.get_referents(value) if isinstance(item, torch.Tensor)]
            yield from (("<cached>", item) for item in held if type(item) is not torch.Tensor)
