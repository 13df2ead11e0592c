"""Takes any Python object apart into what can change in it and the objects that it leads to."""

import enum
import functools
import gc
import io
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from fx2onnx.capture.environment import holders
from fx2onnx.capture.environment.holders import Holder
from fx2onnx.core.equality import has_only_attributes
from fx2onnx.core.symbolic import SYMBOLIC_TYPES

ATOMS = frozenset(
    (type(None), type(...), bool, int, float, complex, str, bytes, range, torch.dtype, *SYMBOLIC_TYPES)
)


class Kind(enum.Enum):
    """How the instances of a class are taken apart."""

    INERT = enum.auto()  # immutable, only written to, or the tracer's or torch's own
    PLAIN = enum.auto()  # a built-in container, or an object that has nothing but attributes
    TENSOR = enum.auto()
    FUNCTION = enum.auto()
    NAMESPACE = enum.auto()  # a class or a module
    WRAPPER = enum.auto()  # immutable, but it leads to other objects, as a bound method does
    SHARED = enum.auto()  # made for several threads, such as a queue, and so never put back
    NATIVE = enum.auto()  # written in C: an array, an iterator, or something that cannot be read at all


_CONTAINERS: dict[type, Callable[[Any], Holder]] = {
    **dict.fromkeys((dict, OrderedDict, defaultdict), holders.Items),
    **dict.fromkeys((list, deque), holders.Elements),
    set: holders.SetMembers,
    types.CellType: holders.Variable,
}
_WRAPPERS = (
    *(tuple, frozenset, slice, functools.partial, property, staticmethod, classmethod, weakref.ref),
    *(types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType, types.MappingProxyType),
    *(
        type(view)
        for table in (dict[int, int](), OrderedDict[int, int]())
        for view in (table.keys(), table.values(), table.items())
    ),
)
_INERT = (
    *(np.generic, np.dtype, types.CodeType, types.FrameType, types.TracebackType),
    *(io.TextIOWrapper, io.BufferedWriter, type(threading.Lock()), type(threading.RLock())),
)
_INERT_PACKAGES = ("fx2onnx", "sympy", "logging", "typing", "_abc", "re", "importlib", "_frozen_importlib")
_SHARED_PACKAGES = ("threading", "queue", "concurrent", "asyncio", "multiprocessing")
_TORCH_INTERNALS = ("torch._", "torch.fx.", "torch.library", "torch.export", "torch.utils._")


@holders.per_class
def kind_of_class(cls: type) -> Kind:
    """How the instances of a class are taken apart."""
    home = str(cls.__module__)
    package = home.partition(".")[0]
    if issubclass(cls, (type, types.ModuleType)):
        return Kind.NAMESPACE
    if issubclass(cls, torch.Tensor):
        return Kind.TENSOR
    if cls is torch.Generator:
        return Kind.NATIVE
    if issubclass(cls, nn.Module) or getattr(cls, "is_model_state", False):
        return Kind.PLAIN
    if issubclass(cls, _INERT) or package in _INERT_PACKAGES or home.startswith(_TORCH_INTERNALS):
        return Kind.INERT
    if package in _SHARED_PACKAGES:
        return Kind.SHARED
    if cls is types.FunctionType:
        return Kind.FUNCTION
    if issubclass(cls, (*_WRAPPERS, enum.Enum)):
        return Kind.WRAPPER
    if issubclass(cls, (*_CONTAINERS, threading.local, BaseException)) or has_only_attributes(cls):
        return Kind.PLAIN
    return Kind.NATIVE


def holders_of(value: Any) -> list[Holder]:
    """The items, attributes and slots of an object."""
    cls = type(value)
    if cls in _CONTAINERS:
        return [_CONTAINERS[cls](value)]
    found = [_CONTAINERS[base](value) for base in _container_bases(cls)]
    if cls.__dictoffset__ or issubclass(cls, threading.local):
        found.append(holders.Attributes(_attributes_of(value)))
    return [*found, holders.Slots(value)] if holders.slots_of(cls) else found


def is_unreadable(value: Any) -> bool:
    """Whether a native object may have state. Functions, descriptors and values that hash have none."""
    cls: Any = type(value)
    is_value = cls.__hash__ not in (None, object.__hash__) or cls is object
    is_numeric = str(cls.__module__).partition(".")[0] in ("torch", "numpy")
    return not (is_value or is_numeric or callable(value) or hasattr(cls, "__get__"))


def referents_of(value: Any) -> list[Any]:
    """The objects that a wrapper or a native object refers to, but for the globals of its code."""
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype.hasobject else []
    is_code = callable(value) and not isinstance(value, functools.partial)
    return [part for part in gc.get_referents(value) if not (is_code and _is_globals(part))]


def holds_proxy(values: Iterable[Any], skipped: Container[int] = ()) -> bool:
    """Whether a traced tensor, number or list can be reached from the values, but not through `skipped`."""
    seen, waiting = set(), list(values)
    while waiting:
        value = waiting.pop()
        cls = type(value)
        if _is_proxy_class(cls):
            return True
        if cls not in ATOMS and id(value) not in seen and id(value) not in skipped:
            seen.add(id(value))
            if kind_of_class(cls) not in (Kind.INERT, Kind.NAMESPACE):
                waiting += referents_of(value)
    return False


def _is_proxy_class(cls: type) -> bool:
    is_traced_tensor = issubclass(cls, torch.Tensor) and cls.__module__.startswith("fx2onnx.")
    return is_traced_tensor or cls in SYMBOLIC_TYPES or hasattr(cls, "is_traced")


def _attributes_of(value: Any) -> dict[str, Any]:
    """The object's `__dict__`, bypassing any `__getattribute__` unless the object is thread-local."""
    is_local = issubclass(type(value), threading.local)
    return vars(value) if is_local else object.__getattribute__(value, "__dict__")


@holders.per_class
def _container_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base in _CONTAINERS][:1]


def _is_globals(value: Any) -> bool:
    return type(value) is dict and ("__builtins__" in value or value is vars(sys.modules["builtins"]))
