"""What rewritten code calls. With plain conditions each function does just what the statement did."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fx2onnx.capture.python_flow import tables
from fx2onnx.capture.python_flow.built_ins import (
    Rows,
    any_,
    equal,
    is_symbolic,
    not_,
    rows_of,
    truth,
    zip_of_all,
)
from fx2onnx.capture.python_flow.calls import callee
from fx2onnx.capture.python_flow.looping import trace_loop
from fx2onnx.capture.python_flow.merging import Block, choose, condition_in
from fx2onnx.capture.python_flow.reach import UNSET
from fx2onnx.capture.python_flow.sites import SAME_FORM, Fallback, Site, active_sites
from fx2onnx.capture.sequences import TracedList, VaryingList
from fx2onnx.capture.tracer import active_tracer
from fx2onnx.symbolic import Symbolic

__all__ = ["UNSET", "callee", "choose", "not_", "truth", "zip_of_all"]

if_, store = choose, tables.store
_MOST_TURNS_UNROLLED = 16  # of a range with a symbolic break; more become a Loop if they can
_MOST_GUARDED_TURNS = 10_000
_INDEXED = (list, tuple, nn.ModuleList, nn.ParameterList, nn.Sequential)


def avoiding(side: bool, test: Any, raised: Block) -> Any:
    """The test of a statement that raises when it is `side`. If it is symbolic, the other side is taken."""
    condition = condition_in(test)
    if not isinstance(condition, Symbolic):
        return condition
    try:
        kind = raised()
    except NameError:  # it is made just before it is raised
        kind = None
    failure = condition if side else ~condition
    if active_sites.get().rule_out(failure.expr, kind if isinstance(kind, type) else None):
        return not side
    return test


def while_(site: Site, stops: Block, test: Block, body: Block) -> None:
    def goes_on() -> Any:
        return truth(and_(site, not_(stops()), lambda: truth(test())))

    while (running := goes_on()) is True:
        body()
    if running is not False:
        with active_sites.get().attempting(site, can_follow_the_example=False):
            trace_loop(site, None, running, lambda index: (body(), goes_on())[1], [test, body])


def for_(site: Site, stops: Block, items: Any, body: Callable[[Any], None]) -> None:
    sites = active_sites.get(None)
    is_unrolled = sites is None or sites.uses(site, Fallback.AS_THE_EXAMPLE)
    if sites is not None and (rows := rows_of(items)) is not None:
        if not is_unrolled:
            return _for_rows(site, stops, rows, body)
        if not _may_be_fixed(rows.length):
            obstacle = sites.fallbacks[site][Fallback.AS_THE_EXAMPLE]
            active_tracer().abort(f"This loop cannot become a Loop: {obstacle}.", SAME_FORM)
    guarded = 0
    for position, item in enumerate(items):
        stopped = truth(stops())
        if stopped is False:
            body(item)
        elif not is_unrolled and (rest := _long_remainder(items, position, item)) is not None:
            return _for_rows(site, stops, rest, body)
        elif (guarded := guarded + 1) > _MOST_GUARDED_TURNS:
            active_tracer().abort(
                "This loop ends on a tensor's value, and seems endless otherwise.", "Use `while`."
            )
        else:
            _guarded_turn((*site[:2], -1, site[3]), stopped, body, item)
        if stopped is False and truth(stops()) is True:  # before the iterator is advanced
            break
    return None


def _guarded_turn(site: Site, stopped: Any, body: Callable[[Any], None], item: Any) -> None:
    choose(site, stopped, lambda: None, lambda: body(item), blocks=[body])


def _long_remainder(items: Any, position: int, item: Any) -> Rows | None:
    if isinstance(items, itertools.count) and isinstance(item, int):
        step = next(items) - item
        return Rows(None, lambda index: item + index * step)
    if isinstance(items, range) and len(rest := items[position:]) > _MOST_TURNS_UNROLLED:
        return Rows(len(rest), lambda index: rest.start + index * rest.step)
    return None


def _for_rows(site: Site, stops: Block, rows: Rows, body: Callable[[Any], None]) -> None:
    def turn(index: Any) -> Any:
        is_within = rows.length is None or condition_in(rows.length >= index + 1)
        if isinstance(is_within, Symbolic):  # so that `x[index : index + 1]` is known to have one row
            active_tracer().symbols.note(is_within.expr)
        body(rows.at(index))
        return not_(stops())

    with active_sites.get().attempting(
        site, can_follow_the_example=isinstance(rows.length, int) or _may_be_fixed(rows.length)
    ):
        trace_loop(site, rows.length, not_(stops()), turn, [body])


def _may_be_fixed(length: Any) -> bool:
    return length is not None and active_sites.get().may_be_fixed(length.node.expr)


def and_(site: Site, first: Any, *others: Block) -> Any:
    if not others:
        return first
    return choose(site, first, lambda: and_(site, others[0](), *others[1:]), lambda: _as_known(first))


def or_(site: Site, first: Any, *others: Block) -> Any:
    if not others:
        return first
    return choose(site, first, lambda: _as_known(first), lambda: or_(site, others[0](), *others[1:]))


def _as_known(value: Any) -> Any:
    return truth(value) if isinstance(value, torch.SymBool) else value


def compare(site: Site, kinds: tuple[str, ...], left: Any, right: Block, *others: Block) -> Any:
    middle = right()
    result = _COMPARISONS[kinds[0]](left, middle)
    return and_(site, result, lambda: compare(site, kinds[1:], middle, *others)) if others else result


def _not_equal(a: Any, b: Any) -> Any:
    return not_(equal(a, b)) if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)) else a != b


def _is(a: Any, b: Any) -> Any:
    if type(a) is torch.SymBool and isinstance(b, bool):
        return truth(a) if b else not_(a)
    return a is b


def _is_among(item: Any, items: Any) -> Any:
    if isinstance(items, (Tensor, TracedList)):
        return truth(((items.stacked() if isinstance(items, TracedList) else items) == item).any())
    if tables.is_symbolic_access(items, item):
        return tables.has(items, item)
    is_listed = type(items) in (tuple, list, set, frozenset, range, torch.Size)
    if is_listed and (is_symbolic(item) or (not isinstance(items, range) and any(map(is_symbolic, items)))):
        return any_(item == other for other in items)
    return item in items


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": _is,
    "IsNot": lambda a, b: not_(_is(a, b)),
    "Eq": equal,
    "NotEq": _not_equal,
    "In": _is_among,
    "NotIn": lambda item, items: not_(_is_among(item, items)),
}


def subscript(site: Site, items: Any, index: Any) -> Any:
    """A symbolic index into a Python list or dict is a choice among its items."""
    if tables.is_symbolic_access(items, index):
        return tables.look_up(site, items, index)
    if not isinstance(items, _INDEXED) or isinstance(items, VaryingList):
        return items[index]
    index = index.item() if isinstance(index, Tensor) else index
    if not is_symbolic(index) or not len(items):
        return items[index]
    position = index % len(items)

    def among(low: int, high: int) -> Any:
        middle = (low + high) // 2
        if middle == low:
            return items[low]
        return choose(site, position < middle, lambda: among(low, middle), lambda: among(middle, high))

    return among(0, len(items))


def generated(site: Site, items: Any, element: Callable[[Any], Any]) -> Any:
    """For `any` and `all`, which stop early if they can."""
    return map(element, items) if rows_of(items) is None else list_of(site, items, lambda _: True, element)


def list_of(site: Site, items: Any, keeps: Callable[[Any], Any], element: Callable[[Any], Any]) -> Any:
    found: list[Any] = []

    def add(item: Any) -> None:
        choose((*site[:2], -2, site[3]), keeps(item), lambda: found.append(element(item)), lambda: None)

    for_(site, lambda: False, items, add)
    return found
