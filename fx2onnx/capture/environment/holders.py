"""The kinds of Python object whose state the tracer can read, and for most of them put back."""

import array
import functools
import gc
import io
import itertools
import operator
import os
import pickle
import random
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CellType, GeneratorType, MemberDescriptorType
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

T = TypeVar("T")
Content: TypeAlias = dict[Any, Any]
SHADOWED_BUILT_INS = ("hasattr", "isinstance", "type")  # a trace adds its own versions to the model's globals
_MOST_BYTES_COPIED = 16 << 20
_TRANSPARENT_ITERATORS = (GeneratorType, enumerate, zip, map, filter, itertools.count, itertools.islice)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Caches a function of a class."""
    return functools.lru_cache(maxsize=4096)(function)


class Holder:
    """A part of an object that can change, with its content `before`, when the holder was made."""

    __slots__ = ("before", "name", "owner", "target")
    is_ordered = False  # whether the order of the keys is part of the content
    can_write = True

    def __init__(self, target: Any, name: str = "") -> None:
        self.target = target
        self.name = name  # of the variable or attribute through which the target was reached
        self.owner: Any = None
        self.before = self.read()

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        """Holders of the same part of the same object are equal, whenever they were made."""
        is_same_part = isinstance(self, Slots) == isinstance(other, Slots)
        return isinstance(other, Holder) and self.target is other.target and is_same_part

    def read(self) -> Content:
        """A copy of the present content."""
        raise NotImplementedError

    def write(self, content: Content) -> None:
        """Replaces the content."""
        raise NotImplementedError

    def has_changed(self) -> bool:
        """Whether the content differs from `before`."""
        now, before = self.read(), self.before
        if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
            return True
        return not all(map(operator.is_, now, before)) and list(now) != list(before)

    def describe(self, key: Any) -> str:
        """How a message names one of the content's values."""
        return f"`{key}`"


class Items(Holder):
    """A dict's items. Subclasses may forbid deletion or make an item on each read, so they are bypassed."""

    __slots__ = ()
    is_ordered = True

    def read(self) -> Content:
        kind = type(self.target)
        if kind is dict:
            return self.target.copy()
        return dict((OrderedDict if issubclass(kind, OrderedDict) else dict).items(self.target))

    def write(self, content: Content) -> None:
        base: Any = OrderedDict if isinstance(self.target, OrderedDict) else dict
        present = self.read()
        kept = [key for key in present if key in content]
        # Keys that are in place stay throughout, since another thread may be reading them.
        for key in present.keys() - content.keys() if kept == list(content)[: len(kept)] else present:
            base.__delitem__(self.target, key)
        for key, value in content.items():
            base.__setitem__(self.target, key, value)

    def has_changed(self) -> bool:
        return super().has_changed() if self.before else dict.__len__(self.target) > 0

    def describe(self, key: Any) -> str:
        return f"an item of `{self.name}`" if self.name else "an item of a dict"


class Attributes(Items):
    """An object's `__dict__`."""

    __slots__ = ()
    is_ordered = False
    describe = Holder.describe


class Elements(Holder):
    """The items of a list or deque, by index."""

    __slots__ = ()

    def read(self) -> Content:
        return dict(enumerate(self._base().__iter__(self.target)))

    def write(self, content: Content) -> None:
        self._base().clear(self.target)
        self._base().extend(self.target, content.values())

    def describe(self, key: Any) -> str:
        return f"an item of `{self.name}`" if self.name else "an item of a list"

    def _base(self) -> Any:
        return deque if isinstance(self.target, deque) else list


class SetMembers(Holder):
    """A set's members, as keys."""

    __slots__ = ()

    def read(self) -> Content:
        return dict.fromkeys(set.__iter__(self.target))

    def write(self, content: Content) -> None:
        set.clear(self.target)
        set.update(self.target, content)

    def describe(self, key: Any) -> str:
        return f"a member of `{self.name}`" if self.name else "a member of a set"


class Variable(Holder):
    """A closure's cell. Its value, if it has one, is under the key 0."""

    __slots__ = ()

    def read(self) -> Content:
        return read_cell(self.target)

    def write(self, content: Content) -> None:
        self.target.cell_contents = content.get(0)
        if not content:
            del self.target.cell_contents

    def describe(self, key: Any) -> str:
        return f"`{self.name}`"


class Slots(Holder):
    """The attributes that an object keeps in `__slots__`."""

    __slots__ = ()

    def read(self) -> Content:
        content = {}
        for name, slot in slots_of(type(self.target)).items():
            try:
                content[name] = slot.__get__(self.target)
            except AttributeError:
                continue
        return content

    def write(self, content: Content) -> None:
        slots = slots_of(type(self.target))
        for name in self.read().keys() - content.keys():
            slots[name].__delete__(self.target)
        for name, value in content.items():
            slots[name].__set__(self.target, value)


class Namespace(Holder):
    """A class's attributes or a module's globals. Only watched names count: other threads use the rest."""

    __slots__ = ("_first", "_is_all_watched", "_space", "_watched")

    def __init__(self, target: type | dict[str, Any]) -> None:
        self._space = vars(target) if isinstance(target, type) else target
        self._first, self._watched = self._space.copy(), set[str]()
        self._is_all_watched = False
        super().__init__(target)

    def defined(self, names: set[str]) -> set[str]:
        """Those of the names that the namespace had at first."""
        return self._first.keys() & names

    def watch(self, names: set[str] | None) -> Content:
        """Watches these names too, or all for None. Returns the values that the new ones had at first."""
        new = (self._first.keys() if names is None else names) - self._watched
        self._is_all_watched |= names is None
        self._watched |= new
        if found := self._state_in(self._first, new):
            self.before = dict(sorted((self.before | found).items(), key=lambda item: str(item[0])))
        return found

    def _state_in(self, space: Any, names: set[str]) -> Content:
        return {name: space[name] for name in sorted(space.keys() & names, key=str) if self._is_state(name)}

    def _is_state(self, name: str) -> bool:
        is_shadow = name in SHADOWED_BUILT_INS and callable(self._first.get(name, type))
        return not is_shadow and not str(name).startswith("__")

    def read(self) -> Content:
        return self._state_in(self._space, set(self._space) if self._is_all_watched else self._watched)

    def has_changed(self) -> bool:
        space, first = self._space, self._first
        is_untouched = space.keys() == first.keys() and all(map(operator.is_, space.values(), first.values()))
        return not is_untouched and super().has_changed()

    def write(self, content: Content) -> None:
        base: Any = (type.__setattr__, type.__delattr__)
        assign, delete = base if isinstance(self.target, type) else (dict.__setitem__, dict.__delitem__)
        present = self.read()
        for name in present.keys() - content.keys():
            delete(self.target, name)
        for name, value in content.items():
            if name not in present or present[name] is not value:
                assign(self.target, name, value)


class State(Holder):
    """State that is no collection of Python objects, as one value under the key 0."""

    __slots__ = ("_get", "_put", "can_write")

    def __init__(
        self, target: Any, get: Callable[[Any], Any], put: Callable[..., Any] | None = None, name: str = ""
    ) -> None:
        self._get, self._put, self.can_write = get, put, put is not None
        super().__init__(target, name)

    def read(self) -> Content:
        return {0: self._get(self.target)}

    def write(self, content: Content) -> None:
        assert self._put is not None
        self._put(self.target, content[0])

    def has_changed(self) -> bool:
        return self.read() != self.before

    def describe(self, key: Any) -> str:
        kind = type(self.target).__name__
        return f"the {kind} `{self.name}`" if self.name else f"a {kind}"


class Cache(State):
    """A `functools.lru_cache`. Its entries can be made again, so it is put back by emptying it."""

    __slots__ = ()

    def __init__(self, target: Any) -> None:
        super().__init__(target, _cached, lambda cache, _: cache.cache_clear())

    def new_entries(self) -> list[Any]:
        """The keys and results that were added since the holder was made."""
        known = set(map(id, self.before[0]))
        return [entry for entry in _cached(self.target) if id(entry) not in known]

    def has_changed(self) -> bool:
        return bool(self.new_entries())


def _cached(cache: Any) -> list[Any]:
    """The keys and results in a cache. A bounded cache keeps them beside its table, not in it."""
    parts = [part for part in gc.get_referents(cache) if part is not vars(cache)]
    if cache.cache_parameters()["maxsize"] is None:
        return [item for part in parts if type(part) is dict for pair in part.items() for item in pair]
    table = next(part for part in reversed(parts) if type(part) is dict)
    return [part for part in parts if part is not table]


RANDOM_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def state_of(value: Any) -> State | None:
    """The holder of an array's, a random generator's or an iterator's state. None for other kinds."""
    if isinstance(value, np.ndarray):
        return _array_state(value)
    if isinstance(value, (bytearray, array.array)):
        return State(value, lambda data: data[:], lambda data, saved: data.__setitem__(slice(None), saved))
    if isinstance(value, random.Random):
        has_state = not isinstance(value, random.SystemRandom)
        return State(value, random.Random.getstate, random.Random.setstate) if has_state else None
    if isinstance(value, np.random.Generator):
        return State(value, lambda g: pickle.dumps(g.bit_generator.state), _set_generator)
    if isinstance(value, np.random.RandomState):
        return State(value, lambda g: pickle.dumps(g.get_state(legacy=False)), _set_random_state)
    if isinstance(value, torch.Generator):
        return _seed_of(value)
    if isinstance(value, (io.StringIO, io.BytesIO)):
        return State(value, lambda stream: stream.closed or (stream.getvalue(), stream.tell()))
    if isinstance(value, ContextVar):
        return State(value, lambda variable: id(variable.get(None)))
    shows_progress = isinstance(value, _TRANSPARENT_ITERATORS) or hasattr(value, "__length_hint__")
    return State(value, _progress) if isinstance(value, Iterator) and shows_progress else None


def torch_settings() -> State:
    """The holder of torch's global settings that decide what an operator computes."""

    def get(_: Any) -> Any:
        return torch.get_default_dtype(), torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")

    def put(_: Any, settings: Any) -> None:
        torch.set_default_dtype(settings[0])
        torch.set_autocast_enabled("cpu", settings[1])
        torch.set_autocast_dtype("cpu", settings[2])

    return State(torch, get, put, "torch")


def modes() -> list[State]:
    """The holders of settings that may change during a trace, but that a branch must leave as it found."""
    grad = State(
        torch.autograd,
        lambda _: torch.is_grad_enabled(),
        lambda _, on: torch.set_grad_enabled(on),
        "torch.autograd",
    )
    environment = State(os.environ, lambda variables: variables._data.copy(), _set_environment, "os.environ")
    return [grad, environment, _seed_of(torch.default_generator, "torch.default_generator")]


def native_attribute(objects: list[Any], name: str) -> State:
    """The holder of an attribute, such as `__class__`, that these objects keep outside their `__dict__`."""

    def put(_: Any, values: list[tuple[int, _Kept]]) -> None:
        for owner, (_, kept) in zip(objects, values):
            if getattr(owner, name) is not kept.value:
                setattr(owner, name, kept.value)

    return State(
        objects, lambda _: [(id(v), _Kept(v)) for v in map(operator.attrgetter(name), objects)], put, name
    )


def _seed_of(generator: torch.Generator, name: str = "") -> State:
    """The holder of a generator's seed. Draws are traced, so only seeding changes its state."""
    return State(generator, torch.Generator.initial_seed, torch.Generator.manual_seed, name)


def _set_environment(variables: Any, content: dict[Any, Any]) -> None:
    for key in variables._data.keys() - content.keys():
        del variables[variables.decodekey(key)]
    variables.update({variables.decodekey(key): variables.decodevalue(v) for key, v in content.items()})


def read_cell(cell: CellType) -> Content:
    """A cell's value under the key 0, or nothing if the cell is empty."""
    try:
        return {0: cell.cell_contents}
    except ValueError:
        return {}


@per_class
def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    """The descriptors of a class's slots, inherited ones included, by name."""
    declaring = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {n: s for space in declaring for n, s in space.items() if type(s) is MemberDescriptorType}


def _array_state(values: np.ndarray) -> State | None:
    if not values.flags.writeable:
        return None
    if values.dtype.hasobject or values.nbytes > _MOST_BYTES_COPIED:
        return State(values, lambda large: zlib.crc32(large.tobytes()))

    def put(target: np.ndarray, saved: bytes) -> None:
        target[...] = np.frombuffer(saved, target.dtype).reshape(target.shape)

    return State(values, np.ndarray.tobytes, put)


def _set_generator(generator: np.random.Generator, state: bytes) -> None:
    generator.bit_generator.state = pickle.loads(state)


def _set_random_state(generator: np.random.RandomState, state: bytes) -> None:
    generator.set_state(pickle.loads(state))


def _progress(iterator: Any) -> Any:
    """A value that changes when the iterator advances. Iterators that it wraps have their own holders."""
    if hasattr(iterator, "gi_frame"):
        frame = iterator.gi_frame
        # The generator's variables are kept alive, so that new values cannot reuse their ids.
        return frame and (frame.f_lasti, [(id(value), _Kept(value)) for value in frame.f_locals.values()])
    return operator.length_hint(iterator, -1), repr(iterator), len(gc.get_referents(iterator))


class _Kept:
    """Keeps an object alive, and is equal to every other of its class."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kept)
