"""Makes `isinstance`, `type`, `hasattr` and `__class__` treat a proxy as the value that eager has."""

import dis
import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, GenericAlias
from typing import Any

from torch import Tensor, nn

from fx2onnx.capture.autograph.paths.chosen import Chosen, observe
from fx2onnx.capture.autograph.paths.paths import active_paths
from fx2onnx.capture.autograph.shims.iteration import SymbolicIterable
from fx2onnx.capture.control_flow.lists import DynamicList
from fx2onnx.capture.environment.holders import SHADOWED_BUILT_INS
from fx2onnx.capture.environment.locations import is_users
from fx2onnx.capture.environment.monitoring import Monitor
from fx2onnx.capture.environment.patches import patched, patched_class_property, shadowed
from fx2onnx.capture.tracer.scalars import number_type_of
from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.symbolic import SYMBOLIC_TYPES

_PROXIES = frozenset((*SYMBOLIC_TYPES, Chosen, SymbolicIterable))
_READ_THE_CLASS = ("LOAD_ATTR", "LOAD_METHOD", "MATCH_CLASS")
_READ_FOR_THEIR_CALLER = ("<frozen abc>", functools.__file__)


class TypeCheckShims(Monitor):
    """Shadows the type-checking built-ins in the globals of each model function that names them."""

    def __init__(self) -> None:
        self._patches = ExitStack()

    def on_call(self, frame: FrameType) -> None:
        code, space = frame.f_code, frame.f_globals
        for name in SHADOWED_BUILT_INS:
            if name not in space and name in code.co_names and code.co_name != "<module>":
                self._patches.enter_context(shadowed(space, name, _SHADOWS[name]))

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Patches the proxy classes for the block. Its end also removes the shadows that `on_call` added."""
        with self._patches:
            for kind in SYMBOLIC_TYPES:
                self._patches.enter_context(patched(kind, "__getattr__", _attribute_of_a_number))
            for proxy in (*SYMBOLIC_TYPES, Traced):
                self._patches.enter_context(patched_class_property(proxy, _eager_class))
            yield


def _isinstance(value: Any, kind: Any) -> bool:
    actual = type(value)
    if actual is Traced:
        _observe(value)
    if actual not in _PROXIES and not issubclass(actual, DynamicList):
        return isinstance(value, kind)
    if issubclass(actual, DynamicList):
        return _only({isinstance(possible(), kind) for possible in value.kinds})
    return issubclass(_type_of(value), kind) or isinstance(value, kind)


def _hasattr(value: Any, name: str) -> bool:
    if type(value) is Traced or type(value) in SYMBOLIC_TYPES:
        _observe(value)
    if type(value) is Chosen:
        observe(value)
    return hasattr(number_type_of(value) if type(value) in SYMBOLIC_TYPES and name != "node" else value, name)


def _observe(value: Any) -> None:
    if (paths := active_paths.get(None)) is not None:
        paths.promotions.observe(value)


def _type_of(value: Any) -> type:
    actual = type(value)
    _observe(value)
    if actual in SYMBOLIC_TYPES:
        _require_pythons_own(value)
        return number_type_of(value)
    if issubclass(actual, DynamicList):
        return _only(value.kinds)
    if actual is Chosen:
        observe(value)
    if actual is Traced:
        return nn.Parameter if getattr(value, "_is_param", False) else Tensor
    return value.kind if actual is SymbolicIterable else _Type if actual is type else actual


def _require_pythons_own(number: Any) -> None:
    if (paths := active_paths.get(None)) is None or not (scalars := paths.tracer.numpy.scalars):
        return
    if not scalars.isdisjoint(paths.tracer.shape_env.roots(number.node.expr)):
        paths.tracer.abort(
            "The model asks for the type of a number that may be one of NumPy's scalars.",
            "Read the tensor with `.tolist()` or `.item()` in place of `.numpy()`.",
        )


def _eager_class(proxy: Any) -> type:
    """A proxy's `__class__`, which `isinstance`, `match`, abstract classes and `singledispatch` read."""
    caller = frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename in _READ_FOR_THEIR_CALLER:
        frame = frame.f_back
    # Any other reader is C code, such as torch's argument parser, which must see the real class.
    is_python = frame is not caller or dis.opname[frame.f_code.co_code[frame.f_lasti]] in _READ_THE_CLASS
    is_traced = active_paths.get(None) is not None
    return _type_of(proxy) if is_traced and is_python and is_users(frame) else type(proxy)


def _attribute_of_a_number(number: Any, name: str) -> Any:
    """An attribute that only Python's numbers have, such as `real`, read from the guarded value."""
    if (
        name.startswith("_")
        or not is_users(sys._getframe(1))
        or not hasattr(kind := number_type_of(number), name)
    ):
        raise AttributeError(f"{type(number).__name__!r} object has no attribute {name!r}")
    return getattr(kind(number), name)


def _only(results: Iterable[Any]) -> Any:
    result, *others = results
    if others:
        active_tracer().abort(
            "The model asks for the type of what is a list in some runs and a tuple in others.",
            "Make it one of them first, with `list(...)`.",
        )
    return result


class _ActsAsType(type):
    """The metaclass of the shim for `type`, which must be a class as well as a callable."""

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


_SHADOWS = {"hasattr": _hasattr, "isinstance": _isinstance, "type": _Type}
