"""Makes `isinstance` and `type` answer for a stand-in as they would for the value that eager has."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, GenericAlias, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from fx2onnx.capture.locations import Author, author_of, is_installed
from fx2onnx.capture.scalars import kind_of
from fx2onnx.capture.sequences import VaryingList
from fx2onnx.capture.symbols import SYMBOLIC_TYPES
from fx2onnx.capture.tensors import Traced
from fx2onnx.capture.tracer import active_tracer

Namespace = dict[str, Any]


def _isinstance(value: Any, kind: Any) -> bool:
    if issubclass(type(value), VaryingList):
        return _only({isinstance(possible(), kind) for possible in value.kinds})
    is_number = type(value) in SYMBOLIC_TYPES and isinstance(kind_of(value)(), kind)
    return is_number or isinstance(value, kind)


def _type_of(value: Any) -> type:
    actual = type(value)
    if actual in SYMBOLIC_TYPES:
        return kind_of(value)
    if issubclass(actual, VaryingList):
        return _only(value.kinds)
    return Tensor if actual is Traced else _Type if actual is type else actual


def _only(answers: Iterable[Any]) -> Any:
    answer, *others = answers
    if others:
        active_tracer().abort(
            "The model asks for the type of what is a list in some runs and a tuple in others.",
            "Make it one of them first, with `list(...)`.",
        )
    return answer


class _ActsAsType(type):
    """`type` is a class too, so a function would not do in its place."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:
            return super().__call__(*args, **kwargs)
        return _type_of(*args) if len(args) == 1 else type(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is _Type else super().__instancecheck__(value)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, type) if cls is _Type else super().__subclasscheck__(other)


class _Type(type, metaclass=_ActsAsType):
    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(type, item)


_SHADOWS = {"isinstance": _isinstance, "type": _Type}


@contextmanager
def stand_ins_disguised(owners: Iterable[Any]) -> Iterator[None]:
    """Shadows the two built-ins in the files of these classes and functions, and of their helpers."""
    free = [(space, name) for space in _namespaces_of(list(owners)) for name in _SHADOWS if name not in space]
    try:
        for space, name in free:
            space[name] = _SHADOWS[name]
        yield
    finally:
        for space, name in free:
            if space.get(name) is _SHADOWS[name]:
                del space[name]


def _namespaces_of(owners: list[Any]) -> list[Namespace]:
    modules = {base.__module__ for owner in owners for base in getattr(owner, "__mro__", [owner])}
    own = [vars(sys.modules[name]) for name in modules if name in sys.modules]
    own += [owner.__globals__ for owner in owners if type(owner) is FunctionType]
    imported = [value for space in filter(_is_users, own) for value in space.values()]
    helpers = [value.__globals__ for value in imported if type(value) is FunctionType]
    whole = [vars(value) for value in imported if type(value) is ModuleType]
    helpers += [space for space in whole if not is_installed(space.get("__file__") or "")]
    helpers.append(np.isscalar.__globals__)
    return list(filter(_is_users, {id(space): space for space in own + helpers}.values()))


def _is_users(space: Namespace) -> bool:
    filename = space.get("__file__")
    return author_of(filename) is Author.USER if filename else space.get("__name__") == "__main__"
