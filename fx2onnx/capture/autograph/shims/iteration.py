"""Iterables whose length is known only at run time, and the built-ins that pass their items on."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.autograph.paths.branches import condition_in
from fx2onnx.capture.autograph.paths.exceptions import proxy_class
from fx2onnx.capture.autograph.paths.loops import trace_loop
from fx2onnx.capture.autograph.paths.paths import active_paths
from fx2onnx.capture.autograph.shims.arithmetic import is_symbolic, number_in
from fx2onnx.capture.control_flow.lists import A_TUPLE, DynamicList, TracedList
from fx2onnx.capture.environment.signals import as_in_eager
from fx2onnx.capture.tracer.numpy_arrays import TracedArray
from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.symbolic import Symbolic, expr_of

IMPLEMENTS_PYTHON = True  # see `exceptions.implements_python`


@proxy_class
@dataclass(frozen=True, eq=False)
class SymbolicIterable:
    """An iterable that a Loop can go through: item `i` is `at(i)`."""

    is_model_state = True

    length: Any  # None if endless
    at: Callable[[Any], Any]
    remeasure: Callable[[], Any] | None = None  # the present length of a list, which a loop may change
    kind: type = tuple  # the type that eager has

    def present_length(self) -> Any:
        """The length now, which differs from `length` if the underlying list has changed."""
        return self.length if self.remeasure is None else self.remeasure()

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __len__(self) -> int:
        return int(self.length)

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.kind(self)[index] if self.kind is not range else list(self)[index]
        active_tracer().shape_env.require_index(index := number_in(index), self.length)
        return self.at(index + self.length if isinstance(index, int) and index < 0 else index % self.length)

    def __eq__(self, other: object) -> bool:
        return (tuple if self.kind is range else self.kind)(self) == other

    __hash__ = None  # type: ignore[assignment]


@proxy_class
class SymbolicIterator:
    """A one-pass iterator over a `SymbolicIterable`, for a result of `enumerate` or its kin that is kept."""

    is_model_state = True

    def __init__(self, elements: SymbolicIterable) -> None:
        self.elements, self.position = elements, 0

    def has_next(self) -> Any:
        """Whether an item is left, which may be symbolic."""
        return self.position < self.elements.present_length()

    def advance(self) -> Any:
        """The next item, which must exist."""
        self.position += 1
        return self.elements.at(self.position - 1)

    def __iter__(self) -> "SymbolicIterator":
        return self

    def __next__(self) -> Any:
        if self.has_next():
            return self.advance()
        raise as_in_eager(StopIteration())

    def rest(self) -> SymbolicIterable:
        """The items that are left, which this takes."""
        elements, start, end = self.elements, self.position, self.elements.present_length()
        self.position = end
        return SymbolicIterable(end - start, lambda index: elements.at(start + index))


def require_an_item(exists: Any) -> None:
    """Raises StopIteration unless an item exists. If nothing awaits that, the graph checks it instead."""
    paths, condition = active_paths.get(), condition_in(exists)
    callers = (frame.f_code.co_name for frame in paths.tracer.locator.frames())
    is_awaited = "__next__" in callers or paths.handlers.has_handler_for(StopIteration)
    if isinstance(condition, Symbolic) and not is_awaited:
        paths.guards.check(condition.expr)
    elif not exists:
        raise as_in_eager(StopIteration())


@dataclass(frozen=True)
class Unshared:
    """An iterator that has no name and runs none of the model's code, so nothing can tell how far it got."""

    iterator: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.iterator


def as_symbolic_iterable(items: Any) -> SymbolicIterable | None:
    """The items as a `SymbolicIterable` if their number is known only at run time, else None."""
    kind = type(items)
    if issubclass(kind, DynamicList):
        items = SymbolicIterable(items.length(), items.at, None if items.kinds == A_TUPLE else items.length)
    elif kind is TracedArray and items.ndim:
        items = SymbolicIterable(items.shape[0], items.__getitem__)
    elif issubclass(kind, Tensor) and items.ndim:
        items = SymbolicIterable(items.shape[0], functools.partial(row_of, items, 0))
    return items if type(items) is SymbolicIterable and is_symbolic(items.length) else None


def row_of(x: Tensor, dim: int, index: Any) -> Tensor:
    """As `x.select`, for an index that is known to be in range."""
    with active_paths.get().handlers.set_aside():
        return x.select(dim, index)


def long_remainder(items: Any, position: int, item: Any, most_unrolled: int) -> SymbolicIterable | None:
    """The rest of a long range or a count, from the item at this position."""
    if type(items) is Unshared and type(items.iterator) is itertools.count and type(item) is int:
        step = next(items.iterator) - item
        return SymbolicIterable(None, lambda index: item + index * step)
    if type(items) is range and len(rest := items[position:]) > most_unrolled:
        return SymbolicIterable(len(rest), lambda index: rest.start + index * rest.step)
    return None


def _range(*bounds: Any) -> Any:
    bounds = tuple(map(number_in, bounds))
    if not any(map(is_symbolic, bounds)):
        return range(*bounds)
    if not all(isinstance(bound, (int, torch.SymInt, torch.SymBool)) for bound in bounds):
        raise TypeError("'float' object cannot be interpreted as an integer")
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    shape_env = active_tracer().shape_env
    shape_env.raises_if(expr_of(shape_env.unwrap(step == 0)), ValueError, "range() arg 3 must not be zero")
    length = stop - start if isinstance(step, int) and step == 1 else -((start - stop) // step)
    return SymbolicIterable(torch.sym_max(length, 0), lambda index: start + index * step, kind=range)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (elements := as_symbolic_iterable(iterable)) is None:
        return NotImplemented
    return SymbolicIterable(
        elements.length, lambda index: (start + index, elements.at(index)), elements.remeasure
    )


def _zip(*iterables: Any, strict: bool = False) -> Any:
    found = [as_symbolic_iterable(items) for items in iterables]
    if all(elements is None for elements in found):
        return NotImplemented
    if not all(isinstance(x, (Tensor, TracedArray, SymbolicIterable, DynamicList)) for x in iterables):
        is_finite = any(isinstance(x, Sized) for x, elements in zip(iterables, found) if elements is None)
        return _zip_with_objects(iterables, found) if is_finite and not strict else NotImplemented
    parts = [
        SymbolicIterable(len(x), x.__getitem__) if elements is None else elements
        for x, elements in zip(iterables, found)
    ]
    shape_env = active_tracer().shape_env
    for part in parts[1:] if strict else ():
        differs = expr_of(shape_env.unwrap(part.length != parts[0].length))
        shape_env.raises_if(differs, ValueError, "zip() arguments differ in length")

    def length() -> Any:
        return functools.reduce(torch.sym_min, (part.present_length() for part in parts))

    return SymbolicIterable(length(), lambda index: tuple(part.at(index) for part in parts), length)


def _zip_with_objects(
    iterables: tuple[Any, ...], found: list[SymbolicIterable | None]
) -> Iterator[tuple[Any, ...]]:
    """As `zip`, unrolled over objects that a Loop cannot index, such as layers."""
    shape_env = active_tracer().shape_env
    for index, objects in enumerate(zip(*(x for x, elements in zip(iterables, found) if elements is None))):
        for elements in (elements for elements in found if elements is not None):
            lasts = condition_in(elements.present_length() > index)
            if isinstance(lasts, Symbolic) and shape_env.hint(lasts.expr) is None:
                shape_env.guard_handler.assume_with_check(lasts.expr, "`zip` would stop early.")
            elif not shape_env.wrap(lasts):
                return
        others = iter(objects)
        yield tuple(next(others) if elements is None else elements.at(index) for elements in found)


def _reversed(items: Any) -> Any:
    if (elements := as_symbolic_iterable(items)) is None:
        return NotImplemented

    def length() -> Any:
        unwrap = active_tracer().shape_env.unwrap
        if unwrap(elements.present_length()) != unwrap(elements.length):
            active_tracer().abort(
                "A list is changed while it is gone through backwards.", "Go through a copy."
            )
        return elements.length

    return SymbolicIterable(elements.length, lambda index: elements.at(elements.length - 1 - index), length)


def _iter(items: Any, *sentinel: Any) -> Any:
    if type(items) is Traced and items.ndim and not sentinel:  # so that a Loop can carry how far it has got
        return SymbolicIterable(items.shape[0], functools.partial(row_of, items, 0))
    return NotImplemented if sentinel or (elements := as_symbolic_iterable(items)) is None else elements


def next_(iterator: Any, *default: Any) -> Any:
    """As `next`, for a `SymbolicIterator`, and for the None that a path may have in place of one."""
    if iterator is None:
        raise as_in_eager(TypeError("'NoneType' object is not an iterator"))
    if type(iterator) is not SymbolicIterator or default:
        return NotImplemented
    require_an_item(iterator.has_next())
    return iterator.advance()


def _groupby(iterable: Any, key: Callable[[Any], Any] | None = None) -> Any:
    """As `itertools.groupby`, for keys that are numbers."""
    is_iterator = type(iterable) is SymbolicIterator
    if (elements := iterable.rest() if is_iterator else as_symbolic_iterable(iterable)) is None:
        return NotImplemented
    found: list[Any] = []
    site = active_paths.get().site_here()

    def add_key(index: Any) -> bool:
        item = elements.at(index)
        found.append(item if key is None else key(item))
        return True

    trace_loop(site, elements.length, True, add_key, [add_key])
    if not isinstance(found, TracedList) or not found.typed.number:
        active_tracer().abort(
            "A varying number of items is grouped by keys that are no numbers.", "Use ints."
        )
    keys = found.stacked()
    is_first = (keys != keys.roll(1)) | (torch.arange(keys.shape[0]) == 0)
    starts = is_first.nonzero()[:, 0]
    ends = torch.cat([starts, starts.new_full([1], keys.shape[0])]).narrow(0, 1, starts.shape[0])

    def group(number: Any) -> tuple[Any, SymbolicIterator]:
        start: Any = starts[number].item()
        length = torch.sym_max(ends[number].item() - start, 1)
        return keys[start].item(), SymbolicIterator(
            SymbolicIterable(length, lambda i: elements.at(start + i))
        )

    return SymbolicIterable(starts.shape[0], group)


# Each shim returns a `SymbolicIterable` where Python returns an iterator.
ITERATORS: dict[Any, Callable[..., Any]] = {
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    iter: _iter,
    itertools.groupby: _groupby,
}
ITERABLES: dict[Any, Callable[..., Any]] = {range: _range, **ITERATORS}
