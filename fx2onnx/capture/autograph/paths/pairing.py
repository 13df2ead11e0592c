"""Matches the Python state that two paths leave, down to the tensors and numbers that the graph must join.

Only listed kinds of value are matched, and only where no later code could tell the result from the value that
eager has: a list, dict or object, for one, only if both paths made it and nothing else refers to it.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fx2onnx.capture.autograph.paths.paths import active_paths
from fx2onnx.capture.autograph.source.jumps import RESULT
from fx2onnx.capture.control_flow.lists import A_LIST, A_TUPLE, DynamicList, JoinError, TracedList
from fx2onnx.capture.control_flow.record_lists import TracedNones, TracedRecords, can_vary
from fx2onnx.capture.environment import holders
from fx2onnx.capture.environment.holders import Content, Holder
from fx2onnx.capture.environment.reachability import Kind, holders_of, kind_of_class
from fx2onnx.capture.environment.snapshot import Snapshot, can_restore
from fx2onnx.capture.tracer.scalars import number_type_of
from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.equality import is_plain_tuple, same_value
from fx2onnx.core.errors import brief
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, expr_of

Changes = Mapping[Holder, Content]
Pending = Callable[[Sequence[Any]], Any]  # gives a value once the joined leaves are known

_NUMBERS = (bool, int, float, *SYMBOLIC_TYPES)
_TENSORS = (Traced, Tensor, nn.Parameter)


class _Marker:
    def __init__(self, text: str) -> None:
        self.text = text


# The result of a function that has not returned, or a variable of one that has. It is never read.
UNSET = _Marker("unset")
MISSING = _Marker("undefined")


class ListGrows(BaseException):
    """A list changes length on some paths, so it must become a `DynamicList` before they diverge."""

    def __init__(self, items: list[Any], sample: Any) -> None:
        self.items, self.sample = items, sample


class _NamedJoinError(JoinError):
    """A `JoinError` whose message already has a subject, as in "`x` is either a tensor or None"."""


class Pairing:
    """The match of two states, each given as its changes since a snapshot. Raises `JoinError` if none exists.

    `replaceable` holds the ids of older objects that have no name but the one being paired.
    """

    def __init__(self, snapshot: Snapshot, sides: tuple[Changes, Changes], replaceable: set[int]) -> None:
        self._snapshot, self._sides, self.replaceable = snapshot, sides, replaceable
        self._promotions = active_paths.get().promotions
        self.leaves: list[tuple[Any, Any]] = []
        self.layout: list[tuple[Any, ...]] = []  # where each use of a leaf lies, with its index
        self.objects: list[tuple[Any, Any]] = []  # objects to fill, each after the holder that leads to it
        self.rebuilt: list[tuple[Pending, Any, Any]] = []  # the values that are neither side's own
        self.undefined: dict[str, str] = {}  # the variables that have no one value, each with the reason
        self.has_shared_objects = False
        self._partners: tuple[dict[int, Any], dict[int, Any]] = ({}, {})
        self._known: dict[tuple[int, int], int] = {}
        self._replaced: set[Holder] = set()
        self._writes: list[tuple[Holder, dict[Any, Pending]]] = []

    def check_leaf(self, a: Any, b: Any) -> tuple[Any, Any]:
        """The pair as the graph takes it. Raises `JoinError` if its forms cannot be joined."""
        raise NotImplementedError

    def pair_other(self, a: Any, b: Any, path: tuple[Any, ...]) -> Pending:
        """Matches two values of a kind that `pair` does not handle."""
        raise JoinError(f"either {describe(a)} or {describe(b)}")

    def may_be_undefined(self, variable: Holder, before: Any) -> bool:
        """Whether a variable that cannot be matched may be left undefined."""
        return variable.name != RESULT

    def pair_changes(self, lists_may_hold_numbers: bool) -> None:
        """Matches all that either side has changed. Variables go first, as they may replace objects."""
        changed = {**self._sides[0], **self._sides[1]}
        for holder in sorted(changed, key=lambda holder: not isinstance(holder, holders.Variable)):
            if holder in self._replaced:
                continue
            first, second = (side.get(holder, holder.before) for side in self._sides)
            if isinstance(holder, holders.State) or not can_restore(holder):
                raise JoinError(f"{holder.describe(0)} has been changed or not")
            self.replaceable.discard(id(holder.target))
            if isinstance(holder, holders.Variable):
                self._pair_variable(holder, first.get(0, MISSING), second.get(0, MISSING))
                continue
            if type(holder.target) is list and len(first) != len(second):
                items = [*first.values(), *second.values()]
                if all(map(_is_tensor, items)) or (lists_may_hold_numbers and can_vary(items)):
                    raise ListGrows(holder.target, items[0])
            self._writes.append((holder, self._pair_contents(holder, first, second, (holder,))))

    def write(self, joined: Sequence[Any]) -> None:
        """Makes the Python state what both sides have in common, given the joined leaves."""
        for value, sources in zip(joined, self.leaves):
            self._promotions.note(value, *sources)
        for holder, content in self._writes:
            values = {key: pending(joined) for key, pending in content.items()}
            holder.write({key: value for key, value in values.items() if value is not MISSING})

    def named(self, name: str, a: Any, b: Any, path: tuple[Any, ...]) -> Pending:
        """As `pair`, with `name` as the subject of the message if the values do not match."""
        try:
            return self.pair(a, b, path)
        except _NamedJoinError as join_error:
            raise _NamedJoinError(f"in {name}, {join_error}") from None
        except JoinError as join_error:
            raise _NamedJoinError(f"{name} is {join_error}") from None

    def pair(self, a: Any, b: Any, path: tuple[Any, ...]) -> Pending:
        """Matches two values. Returns a function that builds their join from the joined leaves."""
        if same_value(a, b):
            return lambda joined: a
        both = [value for value in (a, b) if value is not UNSET]
        kinds = set(map(type, both))
        if kinds <= set(_NUMBERS) and len(set(map(number_type_of, both))) == 1:
            return self.leaf(a, b, path)
        if self._promotions.can_join(a, b):
            return self.leaf(a, b, path)
        if all(map(_is_tensor, both)) and len({isinstance(x, nn.Parameter) for x in both}) == 1:
            return self._pair_tensors(a, b, path)
        if all(map(_is_tensor_list, both)) and _differ_in_length(both):
            self._claim(a, b)
            return self.leaf(a, b, path)
        if len(kinds) == 1 and is_plain_tuple(both[0]) and len(set(map(len, both))) == 1:
            return self._pair_tuples(a, b, both[0], path)
        if kinds in ({TracedRecords}, {TracedNones}):
            return self._pair_records(a, b, both, path)
        if len(kinds) == 1 and kind_of_class(type(both[0])) is Kind.PLAIN and self._may_fill(both):
            return self._pair_objects(a, b, both, path)
        if len(both) == 1 and both[0] is not MISSING:
            return lambda joined: both[0]
        return self.pair_other(a, b, path)

    def leaf(self, a: Any, b: Any, path: tuple[Any, ...]) -> Pending:
        """Adds a pair for the graph to join. A tensor with two names is joined once, to stay one tensor."""
        key = id(a), id(b)
        if type(a) in _NUMBERS or type(b) in _NUMBERS or key not in self._known:
            self.leaves.append(self.check_leaf(self._as_on(0, a), self._as_on(1, b)))
            self._known[key] = len(self.leaves) - 1
        index = self._known[key]
        self.layout.append((*path, index, self._promotions.narrowest(a, b)))
        return lambda joined: joined[index]

    def _pair_variable(self, holder: Holder, a: Any, b: Any) -> None:
        before = holder.before.get(0, MISSING)
        if all(value is UNSET or value is before for value in (a, b)):
            return
        lists: tuple[list[Any], ...] = self.leaves, self.layout, self.objects, self.rebuilt, self._writes
        lengths, replaced = list(map(len, lists)), set(self._replaced)
        tables = dict(self._partners[0]), dict(self._partners[1]), dict(self._known)
        try:
            name = "the returned value" if holder.name == RESULT else holder.describe(0)
            is_undefined = all(value is UNSET or value is MISSING for value in (a, b))
            pending = (lambda joined: MISSING) if is_undefined else self.named(name, a, b, (holder,))
        except JoinError as join_error:
            if not self.may_be_undefined(holder, before):
                earlier = active_paths.get().undefined.get(holder.name) if b is MISSING else None
                raise JoinError(earlier.reason if earlier else str(join_error)) from None
            for items, length in zip(lists, lengths):
                del items[length:]
            self._partners, self._known, self._replaced = tables[:2], tables[2], replaced
            self.undefined[holder.name], pending = str(join_error), lambda joined: MISSING
        self._writes.append((holder, {0: pending}))

    def _pair_contents(
        self, holder: Holder, first: Content, second: Content, path: tuple[Any, ...]
    ) -> dict[Any, Pending]:
        keys = {key: key for key in second}
        for key in [key for key in first | second if key not in first or key not in second]:
            is_named = not isinstance(holder, holders.Elements)
            what = "there or not" if is_named else "there or not, as a Python list has other items"
            raise _NamedJoinError(f"{holder.describe(key)} is {what}")
        is_alike = all(map(same_value, first, second if holder.is_ordered else map(keys.get, first)))
        if not is_alike:
            raise _NamedJoinError(f"{holder.describe(None)} has another place or key")
        return {key: self.named(holder.describe(key), first[key], second[key], (*path, key)) for key in first}

    def _pair_tensors(self, a: Any, b: Any, path: tuple[Any, ...]) -> Pending:
        for side, tensor in enumerate((a, b)):
            if tensor is not UNSET and self._own_attributes(side, tensor):
                raise JoinError("one of two tensors with attributes of their own")
        pending = self.leaf(a, b, path)
        self.rebuilt.append((pending, a, b))
        return pending

    def _pair_tuples(self, a: Any, b: Any, sample: Any, path: tuple[Any, ...]) -> Pending:
        firsts, seconds = ([UNSET] * len(sample) if side is UNSET else side for side in (a, b))
        parts = [self.pair(x, y, (*path, index)) for index, (x, y) in enumerate(zip(firsts, seconds))]
        kind = type(sample)
        make = kind if kind.__module__.startswith("torch") else lambda items: tuple.__new__(kind, items)
        return lambda joined: make([part(joined) for part in parts])

    def _pair_records(self, a: Any, b: Any, both: list[TracedRecords], path: tuple[Any, ...]) -> Pending:
        self._claim(a, b)
        sample = both[0]
        columns: list[Any] = [None if side is UNSET else sample.columns_of(side) for side in (a, b)]
        pairs = zip(*(side or [UNSET] * len(sample.lists()) for side in columns))
        parts = [self.leaf(x, y, (*path, index)) for index, (x, y) in enumerate(pairs)]
        return lambda joined: sample.with_lists([part(joined) for part in parts])

    def _pair_objects(self, a: Any, b: Any, both: list[Any], path: tuple[Any, ...]) -> Pending:
        """Matches two objects, by filling one that a path made with the joined values."""
        target = next(value for value in reversed(both) if not self._snapshot.has_seen(value))
        if self._claim(a, b):
            self.has_shared_objects = True
            return lambda joined: target
        settings = [[getattr(x, "maxlen" if isinstance(x, deque) else "", None), _factory(x)] for x in both]
        if not same_value(tuple(settings[0]), tuple(settings[-1])):
            raise JoinError(f"one of two {type(target).__name__}s with other settings")
        self.objects.append((path[0] if path else None, target))
        for position, holder in enumerate(holders_of(target)):
            first, second = (self._content(side, value, position) for side, value in enumerate((a, b)))
            first = dict.fromkeys(second, UNSET) if a is UNSET else first
            second = dict.fromkeys(first, UNSET) if b is UNSET else second
            if list(first) != list(second) and type(target) in (list, dict):
                raise JoinError(f"either {describe(a)} or {describe(b)}")
            self._writes.append((holder, self._pair_contents(holder, first, second, (*path, position))))
        return lambda joined: target

    def _may_fill(self, both: list[Any]) -> bool:
        return any(not self._snapshot.has_seen(x) for x in both) and all(map(self._is_replaceable, both))

    def _is_replaceable(self, value: Any) -> bool:
        is_tuple = type(value) is tuple or (isinstance(value, DynamicList) and value.kinds == A_TUPLE)
        return (
            value is UNSET or is_tuple or id(value) in self.replaceable or not self._snapshot.has_seen(value)
        )

    def _claim(self, a: Any, b: Any) -> bool:
        """Makes two mutable objects each other's only partner. Returns whether they were already."""
        if not (self._is_replaceable(a) and self._is_replaceable(b)):
            raise JoinError(f"either {describe(a)} or {describe(b)} that may have another name")
        was_known = False
        for partners, own, other in zip(self._partners, (a, b), (b, a)):
            if own is not UNSET and type(own) is not tuple:
                was_known = id(own) in partners
                if partners.setdefault(id(own), other) is not other:
                    raise JoinError(f"{describe(own)} that has another name or not")
        return was_known

    def _content(self, side: int, value: Any, position: int) -> Content:
        if value is UNSET:
            return {}
        holder = holders_of(value)[position]
        self._replaced.add(holder)
        return self._sides[side].get(holder, holder.before)

    def _as_on(self, side: int, value: Any) -> Any:
        """The value, or for a list its items as that side left them."""
        return list(self._content(side, value, 0).values()) if type(value) is list else value

    def _own_attributes(self, side: int, tensor: Tensor) -> bool:
        holder = holders.Attributes(vars(tensor))
        return any(not _is_internal(name) for name in self._sides[side].get(holder, holder.before))


def as_graph_value(tracer: Tracer, value: Any, other: Any, is_outer: Callable[[Any], bool]) -> Any:
    """One of a pair of leaves, as the graph can take it. For UNSET, something of the other's form."""
    if type(value) in (list, tuple):
        return TracedList.of(tracer, value, A_LIST if type(value) is list else A_TUPLE)
    if value is not UNSET:
        return value
    if isinstance(other, (list, tuple)):
        return TracedList.of(tracer, [], getattr(other, "kinds", frozenset([type(other)])))
    if isinstance(other, Tensor):
        sizes = tracer.traced(other).storage_view.type.shape
        return torch.zeros(
            [tracer.shape_env.wrap(n) if is_outer(expr_of(n)) else 0 for n in sizes], dtype=other.dtype
        )
    return other if is_outer(expr_of(tracer.shape_env.unwrap(other))) else number_type_of(other)()


def describe(value: Any) -> str:
    """A short phrase for a value, for use in a message."""
    if isinstance(value, _Marker):
        return value.text
    if isinstance(value, DynamicList):
        return repr(value)
    if type(value) in SYMBOLIC_TYPES:
        return f"a Python {number_type_of(value).__name__}"
    if isinstance(value, (list, tuple, dict)):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None or isinstance(value, (str, int, float, torch.dtype)):
        return brief(repr(value))[:40]
    return "a tensor" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _is_tensor(value: Any) -> bool:
    return type(value) in _TENSORS


def _is_tensor_list(value: Any) -> bool:
    return type(value) is TracedList or (type(value) in (list, tuple) and all(map(_is_tensor, value)))


def _differ_in_length(lists: Collection[Any]) -> bool:
    return TracedList in map(type, lists) or len(set(map(len, lists))) > 1


def _factory(table: Any) -> Any:
    return getattr(table, "default_factory", None) if isinstance(table, dict) else None


def _is_internal(attribute: str) -> bool:
    marks = ("_is_param", "_is_buffer", "_is_hf")
    return attribute in (*Traced.__annotations__, "persistent") or attribute.startswith(marks)  # nn.Buffer's
