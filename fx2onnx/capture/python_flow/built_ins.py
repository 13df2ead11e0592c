"""Versions of Python's built-ins that keep a symbol symbolic. NotImplemented calls the original."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.python_flow.arithmetic import ARITHMETIC, is_symbolic, number_in
from fx2onnx.capture.python_flow.merging import condition_in
from fx2onnx.capture.records import TracedRecords
from fx2onnx.capture.scalars import NUMBER_TYPES
from fx2onnx.capture.sequences import A_LIST, A_TUPLE, TracedList, VaryingList
from fx2onnx.capture.tracer import active_tracer
from fx2onnx.symbolic import Symbolic


@dataclass(frozen=True)
class Rows:
    """An iterable that a Loop can go through: item `i` is `at(i)`."""

    length: Any
    at: Callable[[Any], Any]

    def __len__(self) -> int:
        return int(self.length)

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return self.at(index + self.length if isinstance(index, int) and index < 0 else index % self.length)


def rows_of(items: Any) -> Rows | None:
    """None unless the number of items is known only at run time."""
    if isinstance(items, VaryingList):
        items = Rows(items.length(), items.copy().__getitem__)
    elif isinstance(items, Tensor) and items.ndim:
        items = Rows(items.shape[0], functools.partial(torch.select, items, 0))
    return items if isinstance(items, Rows) and is_symbolic(items.length) else None


def truth(value: Any = False) -> Any:
    condition = condition_in(value)
    return active_tracer().symbols.wrap(condition) if isinstance(condition, Symbolic) else condition


def not_(value: Any) -> Any:
    return torch.sym_not(truth(value))


def _len(items: Any) -> Any:
    return rows.length if (rows := rows_of(items)) is not None else NotImplemented


def _extreme(builtin: Any, of_numbers: Any, beats: Any, *values: Any, **options: Any) -> Any:
    if (
        len(values) == 1
        and not options
        and rows_of(column := values[0]) is not None
        and isinstance(column, (Tensor, TracedList))
    ):
        stack = column.stacked() if isinstance(column, TracedList) else column
        best = stack.amax(0) if builtin is max else stack.amin(0)
        return best.item() if isinstance(column, TracedList) and column.typed.number else best
    items = list(values[0]) if len(values) == 1 else list(values)
    is_scalar = [isinstance(x, NUMBER_TYPES) or (isinstance(x, Tensor) and x.numel() == 1) for x in items]
    if options or not all(is_scalar) or all(isinstance(x, (int, float)) for x in items):
        return builtin(items, **options)
    if not any(isinstance(x, Tensor) for x in items):
        return functools.reduce(of_numbers, items)
    return functools.reduce(lambda best, x: torch.where(torch.as_tensor(beats(x, best)), x, best), items)


def _range(*bounds: Any) -> Any:
    bounds = tuple(map(number_in, bounds))
    if not any(map(is_symbolic, bounds)):
        return range(*bounds)
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    length = stop - start if isinstance(step, int) and step == 1 else -((start - stop) // step)
    return Rows(torch.sym_max(length, 0), lambda index: start + index * step)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (rows := rows_of(iterable)) is None:
        return NotImplemented
    return Rows(rows.length, lambda index: (start + index, rows.at(index)))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    found = [rows_of(items) for items in iterables]
    if all(rows is None for rows in found):
        return NotImplemented
    if not all(isinstance(x, (Tensor, Rows, VaryingList)) for x in iterables):
        # If the example tells how many rows there are, Python asks for that number as usual.
        by_data = all(
            active_tracer().symbols.hint(r.length.node.expr) is None for r in found if r is not None
        )
        is_finite = any(isinstance(x, Sized) for x, rows in zip(iterables, found) if rows is None)
        return _zip_with_objects(iterables, found) if by_data and is_finite else NotImplemented
    parts = [Rows(len(x), x.__getitem__) if rows is None else rows for x, rows in zip(iterables, found)]
    length = functools.reduce(torch.sym_min, (part.length for part in parts))
    return Rows(length, lambda index: tuple(part.at(index) for part in parts))


def _zip_with_objects(iterables: tuple[Any, ...], found: list[Rows | None]) -> Iterator[tuple[Any, ...]]:
    """A Loop cannot go through layers or the like, so the rows are taken to last as long as those do."""
    for index, objects in enumerate(zip(*(x for x, rows in zip(iterables, found) if rows is None))):
        for rows in (rows for rows in found if rows is not None):
            if isinstance(lasts := condition_in(rows.length > index), Symbolic):
                active_tracer().symbols.listener.assume(lasts.expr, "`zip` would stop early")
        others = iter(objects)
        yield tuple(next(others) if rows is None else rows.at(index) for rows in found)


def _reversed(items: Any) -> Any:
    if (rows := rows_of(items)) is None:
        return NotImplemented
    return Rows(rows.length, lambda index: rows.at(rows.length - 1 - index))


def _collection(kinds: frozenset[type], items: Any = ()) -> Any:
    if isinstance(items, VaryingList):
        return items.as_a(kinds)
    return items if isinstance(items, Rows) else NotImplemented


def zip_of_all(function: Callable[..., Any], records: Any) -> Any:
    return records.transposed() if isinstance(records, TracedRecords) else function(*records)


def _sum(items: Any, start: Any = 0) -> Any:
    if not isinstance(items, TracedList):
        return NotImplemented
    total = items.stacked().sum(0)
    return start + (total.item() if items.typed.number else total)


def any_(items: Iterable[Any]) -> Any:
    items = items.as_tensor() if isinstance(items, TracedList) else items
    if isinstance(items, Tensor) and items.ndim == 1:
        return truth(items.any())
    found: Any = False
    for item in items:
        if (found := found | truth(item)) is True:
            break
    return found


def all_(items: Iterable[Any]) -> Any:
    items = items.as_tensor() if isinstance(items, TracedList) else items
    if isinstance(items, Tensor) and items.ndim == 1:
        return truth(items.all())
    return not_(any_(map(not_, items)))


def equal(a: Any, b: Any) -> Any:
    """Shapes are tuples, whose `==` asks for the truth of each size's."""
    are_alike = any(isinstance(a, kind) and isinstance(b, kind) for kind in (tuple, list))
    if (
        not are_alike
        or isinstance(a, VaryingList)
        or isinstance(b, VaryingList)
        or not any(map(is_symbolic, (*a, *b)))
    ):
        return a == b
    return len(a) == len(b) and all_(map(equal, a, b))


_SYMBOLIC_VERSIONS: dict[Any, Callable[..., Any]] = {
    len: _len,
    bool: truth,
    range: _range,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    list: functools.partial(_collection, A_LIST),
    tuple: functools.partial(_collection, A_TUPLE),
    sum: _sum,
    any: any_,
    all: all_,
    min: functools.partial(_extreme, min, torch.sym_min, operator.lt),
    max: functools.partial(_extreme, max, torch.sym_max, operator.gt),
    **ARITHMETIC,
}
# By identity, since what a model calls may not be hashable.
REPLACEMENTS = {id(original): version for original, version in _SYMBOLIC_VERSIONS.items()}
