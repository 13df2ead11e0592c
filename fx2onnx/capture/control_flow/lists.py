"""A list of tensors or numbers whose length is known only at run time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import sympy
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from fx2onnx.capture.environment.signals import as_in_eager
from fx2onnx.capture.tracer.scalars import DTYPE_OF_KIND, NUMBER_TYPES, number_type_of
from fx2onnx.capture.tracer.tensors import Storage, mark_may_alias
from fx2onnx.capture.tracer.tracer import Tracer, active_tracer
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Symbolic
from fx2onnx.core.types import SequenceType, TensorType

aten = torch.ops.aten

EMPTY = SequenceType(torch.float32, (), is_empty=True)
A_LIST, A_TUPLE = frozenset[type]([list]), frozenset[type]([tuple])


class JoinError(Exception):
    """Two values cannot be one value of the graph. The message says how they differ."""


def join_sequences(a: SequenceType, b: SequenceType) -> SequenceType:
    """The sequence type that covers both. Raises `JoinError` if there is none."""
    if a.is_empty or b.is_empty:
        return b if a.is_empty else a
    if a.number != b.number or a.is_mixed or b.is_mixed:
        if not all((typed.dtype, typed.shape) == (torch.int64, ()) for typed in (a, b)):
            raise JoinError("a list whose items differ in type")
        return replace(a, number=None, is_mixed=True)
    if (a.dtype, len(a.shape)) != (b.dtype, len(b.shape)):
        raise JoinError("a list of tensors that differ in dtype or rank")
    return replace(a, shape=tuple(m if m == n else None for m, n in zip(a.shape, b.shape)))


class OpaqueElements:
    """The placeholder in a list for elements that exist only in the graph.

    Its `__torch_function__` makes torch hand any call with such a list to the function mode.
    """

    @classmethod
    def __torch_function__(cls, func: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{func.__name__} cannot take a list of varying length; use torch.cat or torch.stack")


class DynamicList(list[Any]):
    """A list of dynamic length: Python's list methods, in terms of the few that a subclass records."""

    kinds: frozenset[type]  # what it is in eager: a list, a tuple, or either, depending on the run

    def __init_subclass__(cls) -> None:
        # To pytree it would otherwise be a leaf, and `tree_map` would pass over its tensors.
        pytree.register_pytree_node(
            cls,
            lambda items: (list(items), tuple if items.kinds == A_TUPLE else list),
            lambda items, kind: kind(items),
        )

    def __init__(self) -> None:
        super().__init__([OpaqueElements()])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return tuple if self.kinds == A_TUPLE else type(self)

    def as_a(self, kinds: frozenset[type]) -> Self:
        """A copy that eager would have as a list, a tuple, or either."""
        duplicate = self.copy()
        duplicate.kinds = kinds
        return duplicate

    def length(self) -> Any:
        """The length, as an int or a `SymInt`. Unlike `len`, this does not specialize it."""
        raise NotImplementedError

    def copy(self) -> Self:
        """As `list.copy`."""
        raise NotImplementedError

    def at(self, index: Any) -> Any:
        """The item at an index that is known to be in range."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._sliced(index)
        active_tracer().shape_env.require_index(index := _as_number(index), self.length())
        return self.at(index)

    def extend(self, items: Iterable[Any]) -> None:
        """As `list.extend`."""
        if not isinstance(items, DynamicList):
            for item in items:
                self.append(item)
        elif not isinstance(count := items.length(), int) or count:
            self.append_each(count, items.copy().at)

    def append_each(self, count: Any, item_at: Callable[[Any], Any]) -> None:
        """Appends `item_at(index)` for each index below `count`, in a loop of the graph."""
        # Imported here, since loops in turn carry these lists.
        from fx2onnx.capture.control_flow.structured import Iteration, loop

        def iteration(index: Any) -> Iteration:
            self.append(item_at(index))
            return Iteration([])

        loop(count, [], iteration)

    def pop(self, index: Any = -1) -> Any:
        """As `list.pop`."""
        item = self[index]
        del self[index]
        return item

    def reverse(self) -> None:
        """As `list.reverse`."""
        self[:] = self[::-1]

    def _sliced(self, bounds: slice) -> "DynamicList":
        length, step = self.length(), 1 if bounds.step is None else int(bounds.step)
        lowest, highest = (0, length) if step > 0 else (-1, length - 1)
        first, last = (lowest, highest) if step > 0 else (highest, lowest)
        start, stop = (
            default if bound is None else clamped_index(bound, length, lowest, highest)
            for bound, default in ((bounds.start, first), (bounds.stop, last))
        )
        part = self.copy()
        part.clear()
        span = stop - start if step > 0 else start - stop
        if not isinstance(length, int) or length:
            part.append_each((span + abs(step) - 1) // abs(step), lambda index: self.at(start + index * step))
        return part

    def __setitem__(self, index: Any, value: Any) -> None:
        if not isinstance(index, slice):
            length = self.length()
            del self[index]
            position = _as_number(index) % torch.sym_max(length, 1)
            self.insert(position, value)
        elif index == slice(None):
            items = value.copy() if isinstance(value, DynamicList) else list(value)
            self.clear()
            self.extend(items)
        else:
            self._refuse()

    def __copy__(self) -> "DynamicList":
        return self.copy()

    def __len__(self) -> int:
        """The example's length, which the graph then checks. With no hint, the length is guarded on."""
        shape_env, length = active_tracer().shape_env, self.length()
        if isinstance(size := shape_env.unwrap(length), Symbolic) and (usual := shape_env.hint(size.expr)):
            shape_env.guard_handler.assume_with_check(sympy.Eq(size.expr, usual))
            return usual
        return int(length)

    def __bool__(self) -> bool:
        return bool(self.length() > 0)

    def __iter__(self) -> Iterator[Any]:
        return (self.at(index) for index in range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return (self.at(index) for index in reversed(range(len(self))))

    def __iadd__(self, items: Iterable[Any]) -> "DynamicList":  # type: ignore[misc]
        if self.kinds == A_TUPLE:
            return self + items
        self.extend(items)
        return self

    def __add__(self, items: Any) -> "DynamicList":
        whole = self.copy()
        whole.extend(items)
        return whole

    def __radd__(self, items: Any) -> "DynamicList":
        whole = self.copy()
        for item in reversed(items):
            whole.insert(0, item)
        return whole

    def __repr__(self) -> str:
        return "a list of varying length"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        active_tracer().abort(
            "A list whose length varies cannot be searched, sorted, compared, repeated or spliced.",
            "Make it a tensor first, with torch.stack or torch.tensor.",
        )

    __mul__ = __rmul__ = __imul__ = __contains__ = __eq__ = __ne__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = count = index = remove = sort = _refuse


class TracedList(DynamicList):
    """A `DynamicList` of tensors or numbers, held as a sequence in the graph.

    A change is a write to its `Storage`, so branches and loops carry it as they carry a tensor's.
    """

    is_traced = True

    def __init__(self, tracer: Tracer, node: fx.Node, kinds: frozenset[type] = A_LIST) -> None:
        super().__init__()
        self.tracer, self.storage, self.kinds = tracer, Storage(node, len(tracer.scopes)), kinds

    @classmethod
    def of(cls, tracer: Tracer, items: Sequence[Any], kinds: frozenset[type] = A_LIST) -> "TracedList":
        """A traced list that holds these items."""
        traced = cls(tracer, tracer.primitive(Primitive.SEQUENCE, (), EMPTY), kinds)
        traced.extend(items)
        return traced

    @classmethod
    def of_numbers(cls, tracer: Tracer, vector: Tensor, kinds: frozenset[type]) -> "TracedList":
        """A traced list of a vector's elements. Making it a tensor again costs no loop."""
        traced = cls.of(tracer, [], kinds)
        traced.append_each(vector.shape[0], lambda index: vector[index].item())
        traced.node.meta["stacked"] = vector.to(traced.typed.dtype, copy=True)
        return traced

    @property
    def node(self) -> fx.Node:
        """The node of the list's current content."""
        return self.tracer.present(self.storage)

    @property
    def typed(self) -> SequenceType:
        """The type of the list's current content."""
        return self.node.meta["type"]

    def append(self, item: Any) -> None:
        self._add(Primitive.SEQUENCE_APPEND, (), item)

    def insert(self, index: Any, item: Any) -> None:
        if self.typed.is_empty:
            return self.append(item)
        length = self.length()
        return self._add(Primitive.SEQUENCE_INSERT, (clamped_index(index, length, 0, length),), item)

    def __delitem__(self, index: Any) -> None:
        if isinstance(index, slice):
            self._refuse()
        active_tracer().shape_env.require_index(index := _as_number(index), self.length())
        self._become(Primitive.SEQUENCE_ERASE, (self.node, index), self.typed)

    def clear(self) -> None:
        self._become(Primitive.SEQUENCE, (), EMPTY)

    def copy(self) -> "TracedList":
        duplicate = TracedList(self.tracer, self.node, self.kinds)
        mark_may_alias(duplicate.storage, self.storage)
        return duplicate

    def length(self) -> Any:
        if self.typed.is_empty:
            return 0
        start, appended = appends_before(self.node)
        if "length" in start.meta:
            return start.meta["length"] + appended
        tracer, key = self.tracer, (Primitive.SEQUENCE_LENGTH, self.node)
        return tracer.results(
            tracer.once(key, lambda: tracer.primitive(key[0], key[1:], tracer.shape_env.new_size(None)))
        )

    def joined(self, dim: int, stack: bool) -> Tensor:
        """As `torch.stack` or `torch.cat`."""
        typed = self._element_type()
        if stack and "stacked" in self.node.meta:
            return self.node.meta["stacked"].clone()
        shape = list(typed.shape)
        if stack:
            shape.insert(dim := dim % (len(shape) + 1), self.tracer.shape_env.unwrap(self.length()))
        else:
            shape[dim := dim % len(shape)] = self.tracer.shape_env.new_size(None)
        typed = TensorType.contiguous(typed.dtype, shape)
        return self.tracer.results(
            self.tracer.primitive(Primitive.SEQUENCE_JOIN, (self.node, dim, stack), typed)
        )

    def stacked(self) -> Tensor:
        """As `torch.stack`, but also for a list that is empty at run time, if its items have one shape."""
        typed, padded = self.typed, self.copy()
        if typed.is_empty:
            return torch.empty(0)
        if None in typed.shape or "stacked" in self.node.meta:
            return self.joined(0, stack=True)
        shape = [self.tracer.shape_env.wrap(size) for size in typed.shape]
        padded.append(typed.number() if typed.number else torch.zeros(shape, dtype=typed.dtype))
        return padded.joined(0, stack=True).narrow(0, 0, self.length())

    def as_tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        """As `torch.tensor`, to which ints and 0-d tensors of them are the same."""
        if self.typed.is_mixed:
            items, zero = (
                self.copy(),
                self.tracer.record(aten.scalar_tensor.default, (0,), {"dtype": torch.int64}),
            )
            items._become(
                Primitive.SEQUENCE_APPEND, (self.node, zero), SequenceType(torch.int64, (), number=int)
            )
            return items.joined(0, stack=True).narrow(0, 0, self.length()).to(dtype)
        vector = self.stacked().reshape(self.length())
        return vector.to(dtype or (torch.get_default_dtype() if self.typed.number is float else vector.dtype))

    def at(self, index: Any) -> Any:
        element = self.tracer.results(
            self.tracer.primitive(Primitive.SEQUENCE_AT, (self.node, _as_number(index)), self._element_type())
        )
        mark_may_alias(element.storage_view.storage, self.storage)
        return element.item() if self.typed.number else element

    def _add(self, primitive: Primitive, place: tuple[Any, ...], item: Any) -> None:
        self.tracer.on_stored(item)
        number = number_type_of(item) if isinstance(item, NUMBER_TYPES) else None
        if number is not None:
            item = self.tracer.record(aten.scalar_tensor.default, (item,), {"dtype": DTYPE_OF_KIND[number]})
        if not isinstance(item, Tensor):
            raise JoinError(f"a list of varying length that holds a {type(item).__name__}")
        view = self.tracer.traced(item).storage_view
        typed = join_sequences(self.typed, SequenceType(view.type.dtype, view.type.shape, number=number))
        self._become(primitive, (self.node, *place, item), typed)
        view.storage.may_alias[self.storage] = self.storage.may_alias[view.storage] = None

    def _become(self, primitive: Primitive, args: Sequence[Any], typed: SequenceType) -> None:
        self.tracer.overwrite(self.storage, self.tracer.primitive(primitive, args, typed))

    def _element_type(self) -> TensorType:
        if self.typed.is_empty:
            raise as_in_eager(IndexError("the list is empty"))
        if self.typed.is_mixed:
            self.tracer.abort(
                "An item is read from a list of varying length that holds both ints and tensors.",
                "Make them alike, with int(), or make the list a tensor, with torch.tensor.",
            )
        shape = [self.tracer.shape_env.new_size(None) if n is None else n for n in self.typed.shape]
        return TensorType.contiguous(self.typed.dtype, shape)


def appends_before(node: fx.Node) -> tuple[fx.Node, int]:
    """The latest content of a list that did not come of `append`, and how many items were appended to it."""
    count = 0
    while node.target is Primitive.SEQUENCE_APPEND:
        node, count = node.args[0], count + 1  # type: ignore[assignment]
    return node, count


def clamped_index(index: Any, length: Any, lowest: Any, highest: Any) -> Any:
    """An index counted from the start and clamped, as Python does with the bounds of a slice."""
    index = _as_number(index)
    is_negative = torch.sym_min(torch.sym_max(-index, 0), 1)
    return torch.sym_max(lowest, torch.sym_min(index + is_negative * length, highest))


def _as_number(index: Any) -> Any:
    return index.item() if isinstance(index, Tensor) else index
