"""When two Python values are the same constant."""

import enum
from collections import deque
from collections.abc import Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

# Immutable, and told apart by `==` alone.
_COMPARED = frozenset((bool, int, str, bytes, range, torch.device, torch.finfo, torch.iinfo))
# `==` takes 0.0 for -0.0, and NaN for another than itself. Their text does neither.
_PRINTED = frozenset((float, complex))
_IMMUTABLE_TYPE_FLAG = 1 << 8
_UNIQUE = (enum.Enum, type, FunctionType, ModuleType, nn.Module, torch.Tensor)


def same_value(a: Any, b: Any) -> bool:
    """Whether `a` can stand for `b`: they are one object, or equal values of a listed immutable type."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if kind in _COMPARED or issubclass(kind, (np.dtype, PurePath)):
        return bool(a == b)
    if kind in _PRINTED or issubclass(kind, np.generic):
        return repr(a) == repr(b)
    if kind is slice:
        return same_value((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    if kind in (MethodType, BuiltinFunctionType):  # bound anew on each access
        return a.__self__ is b.__self__ and a == b
    if kind is frozenset:
        return a == b and same_value(tuple(a), tuple(b))
    return is_plain_tuple(a) and len(a) == len(b) and all(map(same_value, a, b))


def is_plain_tuple(value: Any) -> bool:
    """Whether the value is a tuple, named or not, that holds nothing but its items."""
    return issubclass(type(value), tuple) and not getattr(value, "__dict__", None)


class Frozen:
    """An argument as it is now, to compare with the arguments of other calls, which may be copies.

    Containers, arrays and plain objects count by their content, and everything else as in `same_value`.
    """

    def __init__(self, value: Any) -> None:
        self._atoms: list[Any] = []
        positions: dict[int, tuple[int, Any]] = {}
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if id(value) in positions:  # it may contain itself
                self._atoms.append(positions[id(value)][0])
            elif (parts := _parts_of(value)) is None:
                self._atoms.append(value)
            else:
                if not isinstance(value, tuple):
                    positions[id(value)] = len(positions), value
                self._atoms += type(value), len(parts)
                waiting += parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and same_value(tuple(self._atoms), tuple(other._atoms))


def _parts_of(value: Any) -> list[Any] | None:
    """What an object's content consists of. None for one that counts as a whole."""
    if isinstance(value, _UNIQUE):
        return None
    if isinstance(value, np.ndarray):
        return [value.dtype, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    if isinstance(value, (list, tuple, deque, bytearray)):
        return list(value)
    if not has_only_attributes(type(value)):
        return None
    state = object.__getstate__(value)  # its `__dict__` and its slots
    return None if state is None else [state]  # with no attributes, it is a sentinel


def has_only_attributes(kind: type) -> bool:
    """Whether the instances of a class hold nothing but attributes, and so no state that only C can see."""
    native = next(base for base in kind.__mro__ if type(vars(base).get("__new__")) is BuiltinFunctionType)
    return (native is object and not is_native_class(kind)) or native is SimpleNamespace


def is_native_class(kind: type) -> bool:
    """Whether the class is one of those written in C, whose attributes cannot be set."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE_FLAG)
