"""Remembers all the Python state that some code can reach, to find what it changed and to put that back.

Code reaches state through its arguments and closure, which are walked to any depth at the start, and through
the globals and class attributes that it names, which are walked just before it first runs.
"""

import dis
import enum
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, GetSetDescriptorType, ModuleType
from typing import Any

from fx2onnx.capture.environment import holders
from fx2onnx.capture.environment.holders import Content, Holder
from fx2onnx.capture.environment.locations import FrameKind, frame_kind_of, is_installed
from fx2onnx.capture.environment.monitoring import Monitor
from fx2onnx.capture.environment.reachability import (
    ATOMS,
    Kind,
    holders_of,
    holds_proxy,
    is_unreadable,
    kind_of_class,
    referents_of,
)
from fx2onnx.core.equality import is_native_class

# Code that names one of these can reach an attribute without naming it.
_REFLECTION = frozenset(("getattr", "setattr", "delattr", "vars", "__dict__"))
_NATIVE_ATTRIBUTES = {"__class__", "__dict__", "__defaults__", "__kwdefaults__", "__code__", "args"}
_OFTEN_EMPTY = (dict, OrderedDict, set)  # a module has a dozen of these, for its hooks
_NEVER_WATCHED = ("sys", "builtins", "torch", "fx2onnx", "sympy", "warnings", "logging")


class Owner(enum.Enum):
    """Whose state a holder is, judged by how it was reached."""

    MODEL = enum.auto()
    GLOBAL = enum.auto()  # the globals and classes of the model's own files
    # Those of installed packages, which fill caches and registries as they go. Undoing that could break
    # them, so only a proxy or a counter is a change there.
    LIBRARY = enum.auto()
    SHARED = enum.auto()  # inside a queue or the like: compared, but never put back


class Snapshot(Monitor):
    """The saved Python state that some roots reach, except for the content of tensors.

    A snapshot finds globals and class attributes by monitoring the code that runs: see `reporting_to`.
    """

    def __init__(self, roots: Iterable[Any], settings: Iterable[Holder] = ()) -> None:
        self._holders: list[Holder] = [holders.torch_settings(), *settings]
        for holder in self._holders[1:]:
            holder.owner = Owner.GLOBAL
        self.codes: dict[int, CodeType] = {}  # the model's code that has run
        self.shared: set[int] = set()  # the objects that were reached in more than one way
        self.pinned: set[int] = set()  # the objects that something immutable refers to
        self._seen: dict[int, Any] = {}
        self._empty: list[tuple[Any, str, Owner]] = []  # each gets its holder only if it is filled
        self._names: set[str] = set()
        self._namespaces: list[holders.Namespace] = []
        self._globals: dict[int, holders.Namespace] = {}
        self._unreadable: list[tuple[Any, str]] = []
        self._outer_imports, self._has_imported = _imports_under_way(sys._getframe()), False
        self._walk([(root, "", Owner.MODEL) for root in roots])

    @property
    def parts(self) -> list[Holder]:
        """The holders of all that was reached, but for containers that have stayed empty."""
        if any(map(operator.itemgetter(0), self._empty)):
            for container, name, owner in self._empty:
                if container:
                    (holder,) = holders_of(container)
                    holder.name, holder.owner, holder.before = name, owner, {}
                    self._holders.append(holder)
            self._empty = [entry for entry in self._empty if not entry[0]]
        return self._holders

    def has_seen(self, value: Any) -> bool:
        """Whether the object was there at the start."""
        return id(value) in self._seen

    def reached(self) -> set[int]:
        """The ids of the objects that were there at the start."""
        return set(self._seen)

    def on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if id(code) in self.codes:
            return
        if _imports_under_way(frame) > self._outer_imports:
            self._has_imported = True
            return
        if code.co_name == "<module>" and self._is_new_namespace(frame.f_globals):
            return  # `exec` is filling it, and the functions that it defines may be kept in a cache
        self.codes[id(code)] = code
        names = {*code.co_names, *code.co_freevars}
        new, was_reflected = names - self._names, not _REFLECTION.isdisjoint(self._names)
        self._names |= new
        is_reflected = not was_reflected and not _REFLECTION.isdisjoint(new)
        spaces = (
            [s for s in self._namespaces if s.owner is not Owner.LIBRARY or s.defined(new)] if new else []
        )
        found = [item for space in spaces for item in self._watch(space, new, is_reflected)]
        if (space := self._namespace_of(frame.f_globals, code.co_filename)) is not None:
            found += _contents(space, space.watch(None if "globals" in names else set(code.co_names)))
        self._walk(found)
        for name in _native_stores(code):
            owners = [value for value in self._seen.values() if _has_native_attribute(type(value), name)]
            self._holders.append(holders.native_attribute(owners, name))

    def changes(self) -> dict[Holder, Content]:
        """Each holder that has changed, with its present content."""
        changed = [holder for holder in self.parts if holder.has_changed()]
        return {holder: holder.read() for holder in changed if self._counts(holder)}

    def restore(self) -> dict[Holder, Content]:
        """Puts back what can be put back, and returns the changes that there were."""
        changes = self.changes()
        for holder in filter(can_restore, changes):
            holder.write(holder.before)
        return changes

    def used_unreadable(self) -> Iterator[tuple[Any, str]]:
        """The objects whose state cannot be read, and that the code which has run names."""
        return ((value, name) for value, name in self._unreadable if name in self._names)

    def _is_new_namespace(self, space: dict[str, Any]) -> bool:
        return "__name__" not in space and id(space) not in self._globals and not self.has_seen(space)

    def _counts(self, holder: Holder) -> bool:
        """Whether the holder's change is one of state. Any other change becomes the holder's new `before`."""
        is_library = holder.owner is Owner.LIBRARY or (holder.owner is Owner.GLOBAL and self._has_imported)
        if isinstance(holder, holders.Cache):
            entries = holder.new_entries()
            if not is_library and any(kind_of_class(type(entry)) is Kind.PLAIN for entry in entries):
                return True
            if holds_proxy(entries, self._seen):
                holder.write(holder.before)
        elif not is_library or isinstance(holder.target, holders.RANDOM_GENERATORS):
            return True
        elif not isinstance(holder, holders.State):
            before = holder.before
            new = [(key, now) for key, now in holder.read().items() if before.get(key) is not now]
            has_counter = any({type(now), type(before.get(key))} <= {int, float} for key, now in new)
            if has_counter or holds_proxy(new, self._seen):
                return True
        holder.before = holder.read()
        return False

    def _walk(self, waiting: list[tuple[Any, str, Owner]]) -> None:
        seen = self._seen
        while waiting:
            value, name, owner = waiting.pop()
            if type(value) in ATOMS:
                continue
            if id(value) in seen:
                self.shared.add(id(value))
                continue
            seen[id(value)] = value
            if type(value) in _OFTEN_EMPTY and not value:
                self._empty.append((value, name, owner))
                continue
            kind = kind_of_class(type(value))
            if kind is Kind.NAMESPACE:
                waiting += self._take_in_namespace(value)
            elif kind is not Kind.INERT:
                waiting += self._take_in(value, kind, name, Owner.SHARED if kind is Kind.SHARED else owner)

    def _take_in(self, value: Any, kind: Kind, name: str, owner: Owner) -> list[tuple[Any, str, Owner]]:
        """Saves one object, and returns those that it leads to, each with the name that it has there."""
        found: list[tuple[Any, str, Owner]] = []
        parts = holders_of(value)
        if kind is Kind.FUNCTION:
            found += _function_parts(value, name, owner)
        elif isinstance(value, functools._lru_cache_wrapper):
            parts.append(cache := holders.Cache(value))
            found += [(entry, name, owner) for entry in cache.before[0] if owner is not Owner.LIBRARY]
        elif kind in (Kind.WRAPPER, Kind.NATIVE):
            referents = referents_of(value)
            self.pinned.update(map(id, referents))
            found += [(part, name, owner) for part in referents]
            if (state := holders.state_of(value)) is not None:
                parts.append(state)
            elif kind is Kind.NATIVE and owner is not Owner.LIBRARY and is_unreadable(value):
                self._unreadable.append((value, name))
        for holder in parts:
            if holder.target is value or not self.has_seen(holder.target):
                self._seen[id(holder.target)] = holder.target
                holder.name, holder.owner = name, owner
                self._holders.append(holder)
                if holder.before and not isinstance(holder, holders.State):
                    found += _contents(holder, holder.before)
        if not self.has_seen(type(value)):
            found.append((type(value), name, owner))
        return found

    def _take_in_namespace(self, value: type | ModuleType) -> list[tuple[Any, str, Owner]]:
        if isinstance(value, type):
            filename = getattr(sys.modules.get(value.__module__), "__dict__", {}).get("__file__") or ""
            if is_native_class(value) or frame_kind_of(filename) is not FrameKind.USER:
                return []
            space = self._new_namespace(value, filename)
            # Python and torch call these without the model's naming them.
            methods = [m for n, m in vars(value).items() if n == "forward" or n.startswith("__")]
            found: list[tuple[Any, str, Owner]] = [
                (method, "", space.owner) for method in methods if type(method) is FunctionType
            ]
            found += [(base, "", space.owner) for base in (*value.__bases__, type(value))]
        elif (of_module := self._namespace_of(vars(value), vars(value).get("__file__") or "")) is not None:
            space, found = of_module, []
        else:
            return []
        self._namespaces.append(space)
        return found + self._watch(space, self._names, not _REFLECTION.isdisjoint(self._names))

    def _namespace_of(self, space: dict[str, Any], filename: str) -> holders.Namespace | None:
        if str(space.get("__name__")).partition(".")[0] in _NEVER_WATCHED:
            return None
        if id(space) not in self._globals:
            self._globals[id(space)] = self._new_namespace(space, filename)
        return self._globals[id(space)]

    def _new_namespace(self, target: Any, filename: str) -> holders.Namespace:
        space = holders.Namespace(target)
        is_library = is_installed(filename) or frame_kind_of(filename) is not FrameKind.USER
        space.owner = Owner.LIBRARY if is_library else Owner.GLOBAL
        self._holders.append(space)
        return space

    def _watch(
        self, space: holders.Namespace, names: set[str], is_reflected: bool
    ) -> list[tuple[Any, str, Owner]]:
        if space.owner is Owner.LIBRARY:
            return _contents(space, space.watch(space.defined(names)))
        return _contents(space, space.watch(names) | (space.watch(None) if is_reflected else {}))


def can_restore(holder: Holder) -> bool:
    """Whether the holder's content can be put back."""
    return holder.can_write and holder.owner is not Owner.SHARED


def _contents(holder: Holder, content: Content) -> list[tuple[Any, str, Owner]]:
    name, owner = holder.name, holder.owner
    if isinstance(holder, (holders.Attributes, holders.Slots, holders.Namespace)):
        return [(value, key, owner) for key, value in content.items()]
    return [(part, name, owner) for pair in content.items() for part in pair if type(part) not in ATOMS]


def _function_parts(function: FunctionType, name: str, owner: Owner) -> list[tuple[Any, str, Owner]]:
    cells = zip(function.__closure__ or (), function.__code__.co_freevars)
    defaults = [(values, name, owner) for values in (function.__defaults__, function.__kwdefaults__)]
    return [*defaults, *((cell, variable, owner) for cell, variable in cells)]


@functools.lru_cache(maxsize=4096)
def _native_stores(code: CodeType) -> set[str]:
    if _NATIVE_ATTRIBUTES.isdisjoint(code.co_names):
        return set()
    return {
        step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"
    } & _NATIVE_ATTRIBUTES


def _has_native_attribute(kind: type, name: str) -> bool:
    is_watched = kind_of_class(kind) in (Kind.PLAIN, Kind.FUNCTION) and not hasattr(kind, "is_model_state")
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    return is_watched and type(found) is GetSetDescriptorType


def _imports_under_way(frame: FrameType | None) -> int:
    """How many frames of the import system are on the stack. The export itself may run within some."""
    count = 0
    while frame is not None:
        count += frame.f_code.co_filename.startswith("<frozen importlib")
        frame = frame.f_back
    return count
