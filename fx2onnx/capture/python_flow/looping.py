"""Traces a Python loop as one Loop, carrying whatever state its body changes."""

from collections.abc import Callable, Sequence
from typing import Any

from fx2onnx.capture.control_flow import Turn, loop
from fx2onnx.capture.joining import JOINABLE, form_of, join
from fx2onnx.capture.python_flow.merging import branch, condition_in, describe, is_tensor_list, stand_in_for
from fx2onnx.capture.python_flow.reach import UNSET, Reach, Slot, with_reach
from fx2onnx.capture.python_flow.sites import Fallback, Lost, Site, active_sites
from fx2onnx.capture.sequences import Mismatch, TracedList
from fx2onnx.capture.snapshot import MISSING
from fx2onnx.capture.tracer import active_tracer
from fx2onnx.signature import same_constant
from fx2onnx.structure import leaves, map_leaves
from fx2onnx.symbolic import Symbolic

# Runs the turn with this index, and returns whether the loop goes on.
Body = Callable[[Any], Any]
_ONCE = (Fallback.AT_LEAST_ONCE,)
_UNDEFINED = "undefined if the loop does not run"


class _MoreToCarry(BaseException):
    pass


def trace_loop(site: Site, count: Any, starts: Any, body: Body, blocks: Sequence[Callable[..., Any]]) -> None:
    """`count` may be None. `blocks` are the model's own functions that `body` runs."""
    sites, symbols = active_sites.get(), active_tracer().symbols
    runs = condition_in(starts)
    if count is not None:
        runs = runs & condition_in(count > 0)

    def from_the_second_turn() -> None:
        goes_on = body(0)
        rest = None if count is None else count - 1
        with_reach(
            blocks, lambda reach: _Carrier(site, reach).run(rest, goes_on, lambda index: body(index + 1))
        )

    if not sites.uses(site, Fallback.AT_LEAST_ONCE):
        try:
            return with_reach(blocks, lambda reach: _Carrier(site, reach).run(count, starts, body))
        except Mismatch:
            pass  # the first turn may be what gives a variable its form, as with `state = None`
        if isinstance(runs, Symbolic):
            return branch(site, runs, from_the_second_turn, lambda: None, _ONCE, blocks)
    elif isinstance(runs, Symbolic) and _UNDEFINED in sites.fallbacks[site][Fallback.AT_LEAST_ONCE]:
        sites.rule_out((~runs).expr, NameError, is_checked=True)
    elif isinstance(runs, Symbolic):
        symbols.listener.assume(runs.expr, sites.fallbacks[site][Fallback.AT_LEAST_ONCE])
    return from_the_second_turn() if runs is not False else None


class _Carrier:
    def __init__(self, site: Site, reach: Reach) -> None:
        self._site, self._reach = site, reach
        self._tracer = active_tracer()
        self._is_outer = self._tracer.symbols.at_hand()
        self._carried: dict[Slot, Any] = {}  # with their values before the loop
        self._local: dict[Slot, None] = {}
        self._found: dict[Slot, Any] = {}

    def run(self, count: Any, starts: Any, body: Body) -> None:
        while True:
            try:
                firsts = [leaf for value in self._carried.values() for leaf in _variable_leaves(value)]
                finals, _ = loop(
                    count, firsts, lambda index, *carries: self._turn(body, index, carries), starts
                )
                break
            except _MoreToCarry:
                for slot, last in self._found.items():
                    self._carried[slot] = self._first_value(self._reach.initial(slot), last)
        self._fill(finals)
        for slot in self._local:
            name, here = self._reach.variables[slot], self._tracer.locator.here()
            active_sites.get().lost[name] = Lost(self._site, here, f"`{name}` is {_UNDEFINED}", _ONCE)

    def _turn(self, body: Body, index: Any, carries: Sequence[Any]) -> Turn:
        self._fill(carries)
        goes_on = self._tracer.symbols.wrap(condition_in(body(index)))
        changes = self._reach.take_changes()
        local = {s: None for s in changes if s in self._reach.variables and self._reach.initial(s) is MISSING}
        self._local |= local
        self._found = {s: v for s, v in changes.items() if s not in local and not self._is_carried_as(s, v)}
        if self._found:
            raise _MoreToCarry
        lasts = []
        for slot, first in self._carried.items():
            last = changes.get(slot, self._reach.initial(slot))
            last = (
                TracedList.of(self._tracer, last)
                if isinstance(first, TracedList) and type(last) is list
                else last
            )
            self._require_same_form(slot, first, last)
            lasts += _variable_leaves(last)
        return Turn(lasts, goes_on=goes_on)

    def _is_carried_as(self, slot: Slot, last: Any) -> bool:
        return slot in self._carried and not (
            type(first := self._carried[slot]) is list and _is_resized(first, last)
        )

    def _first_value(self, initial: Any, last: Any) -> Any:
        if initial is UNSET:
            return stand_in_for(last, self._is_outer)
        return (
            TracedList.of(self._tracer, initial)
            if type(initial) is list and _is_resized(initial, last)
            else initial
        )

    def _fill(self, carries: Sequence[Any]) -> None:
        given = iter(carries)
        for slot, first in self._carried.items():
            self._reach.set(
                slot, map_leaves(lambda _, leaf: next(given) if isinstance(leaf, JOINABLE) else leaf, first)
            )

    def _require_same_form(self, slot: Slot, first: Any, last: Any) -> None:
        before, after = dict(leaves(first)), dict(leaves(last))
        try:
            if list(before) != list(after):
                raise Mismatch(f"either {describe(first)} or {describe(last)}")
            for a, b in zip(before.values(), after.values()):
                if isinstance(a, JOINABLE) and isinstance(b, JOINABLE):
                    join(self._tracer, form_of(self._tracer, a), form_of(self._tracer, b))
                elif a is not b and (callable(a) or type(a) is not type(b) or not same_constant(a, b)):
                    raise Mismatch(f"either {describe(a)} or {describe(b)}")
        except Mismatch as mismatch:
            raise Mismatch(f"{self._reach.name_of(slot)} is {mismatch}") from None


def _is_resized(first: list[Any], last: Any) -> bool:
    return (
        is_tensor_list(first)
        and is_tensor_list(last)
        and (isinstance(last, TracedList) or len(last) != len(first))
    )


def _variable_leaves(value: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, JOINABLE)]
