"""Shims for Python's built-ins, which keep a symbol symbolic. NotImplemented has the original called."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.autograph.paths.branches import choose, condition_in
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.paths import Paths, active_paths
from fx2onnx.capture.autograph.shims.arithmetic import ARITHMETIC, is_symbolic, larger, smaller
from fx2onnx.capture.autograph.shims.iteration import (
    ITERABLES,
    SymbolicIterable,
    SymbolicIterator,
    as_symbolic_iterable,
    next_,
)
from fx2onnx.capture.autograph.shims.unguarded import IDENTITY
from fx2onnx.capture.control_flow.join import storage_of
from fx2onnx.capture.control_flow.lists import A_LIST, DynamicList, TracedList
from fx2onnx.capture.tracer.python_data import tensor_of
from fx2onnx.capture.tracer.scalars import DTYPE_OF_KIND, NUMBER_TYPES, number_type_of
from fx2onnx.capture.tracer.tensors import Traced, mark_may_alias
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.symbolic import Symbolic, expr_of

IMPLEMENTS_PYTHON = True  # see `exceptions.implements_python`


def truth(value: Any = False) -> Any:
    """As `bool(value)`, but a SymBool if that is known only at run time."""
    condition = condition_in(value.length if type(value) is SymbolicIterable else value)
    return active_tracer().shape_env.wrap(condition) if isinstance(condition, Symbolic) else condition


def not_(value: Any) -> Any:
    """As `not value`."""
    return torch.sym_not(truth(value))


def is_(a: Any, b: Any) -> Any:
    """As `a is b`. Paths are kept apart if that holds on some of them only."""
    if a is b or (paths := active_paths.get(None)) is None:
        return a is b
    if (is_symbolic(a) or is_symbolic(b)) and {type(a), type(b)} <= set(NUMBER_TYPES):
        return number_type_of(a) is number_type_of(b) and truth(a == b)
    for proxy, other in ((a, b), (b, a)):
        if isinstance(other, (Tensor, *NUMBER_TYPES)):
            paths.promotions.observe(proxy)
        if (joined := paths.joined.get(id(proxy))) is None:
            continue
        own, others = _origins(paths, proxy), _origins(paths, other)
        may_be_one = issubclass(type(other), Tensor) if own is None or others is None else own & others
        if may_be_one:
            joined.escalate(IDENTITY)
    is_joined = id(a) in paths.joined or id(b) in paths.joined
    if (
        not is_joined
        and type(a) is type(b) is Traced
        and b.storage_view.storage in a.storage_view.storage.may_alias
    ):
        paths.tracer.abort(f"Here {IDENTITY}.", "Keep a flag that tells which it is.")
    return False


def _origins(paths: Paths, value: Any) -> set[int] | None:
    """The ids of the objects that a value may be in eager. None if it may be any tensor."""
    found, waiting = set(), [value]
    while waiting:
        if (key := id(waiting.pop())) not in found and (joined := paths.joined.get(key)) is not None:
            if joined.sources is None:
                return None
            waiting += joined.sources
        found.add(key)
    return found


def _id(value: Any) -> Any:
    if (joined := active_paths.get().joined.get(id(value))) is not None:
        joined.escalate(IDENTITY)
    return NotImplemented


def _len(items: Any) -> Any:
    return elements.length if (elements := as_symbolic_iterable(items)) is not None else NotImplemented


def extreme(site: Site, builtin: Any, *values: Any) -> Any:
    """As `min` or `max`: the first of the values stays unless a later one beats it."""
    beats, of_numbers = (operator.gt, larger) if builtin is max else (operator.lt, smaller)
    if len(values) == 1 and (elements := as_symbolic_iterable(values[0])) is not None:
        is_column = isinstance(values[0], (Tensor, TracedList))
        return _extreme_row(builtin, values[0], elements) if is_column else NotImplemented

    def better(best: Any, value: Any) -> Any:
        are_numbers = isinstance(best, NUMBER_TYPES) and isinstance(value, NUMBER_TYPES)
        varies = are_numbers and (is_symbolic(best) or is_symbolic(value))
        if varies and (result := of_numbers(best, value)) is not NotImplemented:
            return result
        return choose(site, beats(value, best), lambda: value, lambda: best)

    items = iter(values[0] if len(values) == 1 else values)
    for first in items:
        return functools.reduce(better, items, first)
    return builtin(())


def _extreme_row(builtin: Any, column: Any, elements: SymbolicIterable) -> Any:
    tracer = active_tracer()
    is_empty = expr_of(tracer.shape_env.unwrap(elements.length == 0))
    tracer.shape_env.raises_if(is_empty, ValueError, f"{builtin.__name__}() arg is an empty sequence")
    stack = column.stacked() if isinstance(column, TracedList) else column
    if stack.is_floating_point():  # NaN beats nothing, and nothing beats it
        rest = stack.masked_fill(stack.isnan(), -math.inf if builtin is max else math.inf)
        best = torch.where(stack[0].isnan(), stack[0], rest.amax(0) if builtin is max else rest.amin(0))
    else:
        best = stack.amax(0) if builtin is max else stack.amin(0)
    mark_may_alias(storage_of(tracer, best), storage_of(tracer, column))
    return best.item() if isinstance(column, TracedList) and column.typed.number else best


def sum_(site: Site, items: Any, start: Any = 0) -> Any:
    """As `sum`, for a list of varying length."""
    if not isinstance(items, TracedList) or None in items.typed.shape:
        return NotImplemented
    if items.typed.is_empty:
        return start

    def total() -> Any:
        stack = items.stacked()
        part = stack.sum(0, dtype=torch.int64 if stack.dtype == torch.bool else stack.dtype)
        return start + (part.item() if items.typed.number else part)

    is_alike_if_empty = items.typed.number in (int, bool) or (
        items.typed.number and not isinstance(start, int)
    )
    return total() if is_alike_if_empty else choose(site, items.length() > 0, total, lambda: start)


def collection(site: Site, kinds: frozenset[type], items: Any = ()) -> Any:
    """As `list` or `tuple`."""
    if isinstance(items, DynamicList):
        return items.as_a(kinds)
    if type(items) is SymbolicIterator:
        items = items.rest()
    if isinstance(items, SymbolicIterable):
        return items if is_symbolic(items.length) else list(items) if kinds == A_LIST else tuple(items)
    elements = as_symbolic_iterable(items)
    return elements if elements is not None and _stays_dynamic(site, elements.length) else NotImplemented


def _stays_dynamic(site: Site, length: Any) -> bool:
    """Whether to make a list of this length. If it may be specialized instead, that is the fallback."""
    paths = active_paths.get()
    return not paths.guards.may_specialize(length.node.expr) or paths.may_try(site)


def repeated(site: Site, items: Any, count: Any) -> Any:
    """As `items * count`, for a list or tuple that is written out."""
    if type(count) is Traced and count.ndim == 0 and count.dtype in (torch.int32, torch.int64):
        count = count.item()
    if active_paths.get(None) is None or not is_symbolic(count) or type(count) is not torch.SymInt:
        return items * count
    are_numbers = (
        all(type(item) in NUMBER_TYPES for item in items) and len(set(map(number_type_of, items))) == 1
    )
    if not (are_numbers or list(map(type, items)) == [Traced]) or not _stays_dynamic(site, count):
        return items * count
    tracer, count, kinds = active_tracer(), torch.sym_max(count, 0), frozenset([type(items)])
    if are_numbers:
        vector = tensor_of(items, DTYPE_OF_KIND[number_type_of(items[0])])
        return TracedList.of_numbers(tracer, vector.repeat(count), kinds)
    copies = TracedList.of(tracer, [], kinds)
    copies.append_each(count, lambda index: items[0])
    return copies


def any_(items: Iterable[Any]) -> Any:
    """As `any`. It reads on past an item whose truth is symbolic, so iterating must have no side effect."""
    items = items.as_tensor() if isinstance(items, TracedList) else items
    if isinstance(items, Tensor) and items.ndim == 1:
        return truth(items.any())
    found: Any = False
    for item in items:
        if (found := found | truth(item)) is True:
            break
    return found


def all_(items: Iterable[Any]) -> Any:
    """As `all`, with the same requirement as `any_`."""
    items = items.as_tensor() if isinstance(items, TracedList) else items
    if isinstance(items, Tensor) and items.ndim == 1:
        return truth(items.all())
    return not_(any_(map(not_, items)))


def _of_a_collection(quantifier: Callable[[Any], Any], items: Any) -> Any:
    return NotImplemented if isinstance(items, Iterator) else quantifier(items)


def equal(a: Any, b: Any) -> Any:
    """As `a == b`, with no guard on each item of tuples or lists, such as shapes."""
    are_alike = any({type(a).__eq__, type(b).__eq__} == {kind.__eq__} for kind in (tuple, list))
    if not are_alike or not any(map(is_symbolic, (*a, *b))):
        return a == b
    return len(a) == len(b) and all_(x is y or equal(x, y) for x, y in zip(a, b))


_SHIMS: dict[Any, Callable[..., Any]] = {
    len: _len,
    bool: truth,
    id: _id,
    operator.is_: is_,
    operator.is_not: lambda a, b: not_(is_(a, b)),
    next: next_,
    any: functools.partial(_of_a_collection, any_),
    all: functools.partial(_of_a_collection, all_),
    **ITERABLES,
    **ARITHMETIC,
}
# By identity, since what a model calls may not be hashable.
REPLACEMENTS = {id(original): shim for original, shim in _SHIMS.items()}
