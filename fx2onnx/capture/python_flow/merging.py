"""Traces both arms of a symbolic condition, and merges what they did to Python's state."""

import dis
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.control_flow import Branch, condition_of
from fx2onnx.capture.joining import JOINABLE
from fx2onnx.capture.locations import Author, author_of
from fx2onnx.capture.python_flow.jumps import RESULT, RETURNED
from fx2onnx.capture.python_flow.reach import UNSET, Reach, Slot, with_reach
from fx2onnx.capture.python_flow.sites import Fallback, Lost, Site, active_sites
from fx2onnx.capture.scalars import NUMBER_TYPES, kind_of
from fx2onnx.capture.sequences import Mismatch, TracedList, VaryingList
from fx2onnx.capture.snapshot import MISSING
from fx2onnx.capture.tracer import active_tracer
from fx2onnx.errors import brief
from fx2onnx.signature import same_constant
from fx2onnx.structure import map_leaves, open_container
from fx2onnx.symbolic import Symbolic, expr_of

Block = Callable[[], Any]
Pending = Callable[[list[Any]], Any]  # gives a value once the merged leaves are known


class _ArmRaises(Exception):
    def __init__(self, taken: bool, error: Exception) -> None:
        self.taken, self.error = taken, error


def branch(
    site: Site,
    condition: Symbolic,
    if_true: Block,
    if_false: Block,
    fallbacks: tuple[Fallback, ...] = (),
    blocks: Sequence[Callable[..., Any]] = (),
) -> Any:
    """Runs both arms, and returns the merger of their results.

    `fallbacks` apply if a lost variable is read. `blocks` are the model's functions that the arms wrap.
    """
    sites, symbols = active_sites.get(), active_tracer().symbols
    if sites.uses(site, Fallback.AS_THE_EXAMPLE):
        return if_true() if sites.as_the_example(site, lambda: bool(symbols.wrap(condition))) else if_false()
    has_example = symbols.usual_answer(condition.expr) is not None
    fallbacks = fallbacks or (Fallback.UNMERGED, *[Fallback.AS_THE_EXAMPLE] * has_example)
    with sites.attempting(site, has_example):
        try:
            return with_reach(
                [*blocks, if_true, if_false],
                lambda reach: _Merger(site, condition, reach, fallbacks).run(if_true, if_false),
            )
        except _ArmRaises as raising:
            taken, error = raising.taken, raising.error
        if not sites.rule_out((condition if taken else ~condition).expr, type(error), is_checked=True):
            raise Mismatch(f"{type(error).__name__} is raised or not")
    return if_false() if taken else if_true()


def stand_in_for(value: Any, is_outer: Callable[[Any], bool]) -> Any:
    """Something of the same form, for a path on which it is never read."""
    tracer = active_tracer()

    def leaf_like(_: Any, leaf: Any) -> Any:
        if isinstance(leaf, TracedList):
            return TracedList.of(tracer, [], leaf.kinds)
        if isinstance(leaf, Tensor):
            shape = tracer.traced(leaf).window.type.shape
            return torch.zeros(
                [tracer.symbols.wrap(n) if is_outer(expr_of(n)) else 0 for n in shape], dtype=leaf.dtype
            )
        is_inner_number = isinstance(leaf, NUMBER_TYPES) and not is_outer(
            expr_of(tracer.symbols.unwrap(leaf))
        )
        return kind_of(leaf)() if is_inner_number else leaf

    return map_leaves(leaf_like, value)


def describe(value: Any) -> str:
    if value is MISSING:
        return "undefined"
    if isinstance(value, VaryingList):
        return repr(value)
    if isinstance(value, (list, tuple, dict)):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None or isinstance(value, (str, int, float, torch.dtype)):
        return brief(repr(value))[:40]
    return "a tensor" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def is_tensor_list(value: Any) -> bool:
    return isinstance(value, TracedList) or (
        type(value) is list and all(isinstance(x, Tensor) for x in value)
    )


class _Merger:
    def __init__(
        self, site: Site, condition: Symbolic, reach: Reach, fallbacks: tuple[Fallback, ...]
    ) -> None:
        self._site, self._reach, self._fallbacks = site, reach, fallbacks
        self._tracer = active_tracer()
        self._branch = Branch(self._tracer, condition)
        self._is_outer = self._tracer.symbols.at_hand()
        self._pairs: list[tuple[Any, Any]] = []

    def run(self, if_true: Block, if_false: Block) -> Any:
        (first, changed_if_true), (second, changed_if_false) = (
            self._arm(True, if_true),
            self._arm(False, if_false),
        )
        result = self._named_pair("the value", first, second)
        pending = {}
        for slot in changed_if_true | changed_if_false:
            a, b = (self._final(slot, changes) for changes in (changed_if_true, changed_if_false))
            pending[slot] = self._slot_pair(slot, a, b)
        merged = self._branch.merge(self._pairs)
        for slot, finish in pending.items():
            self._reach.set(slot, finish(merged))
        return result(merged)

    def _arm(self, taken: bool, block: Block) -> tuple[Any, dict[Slot, Any]]:
        with self._branch.arm(taken):
            try:
                result = block()
            except Exception as error:
                if _is_deliberate(error):
                    raise _ArmRaises(taken, error) from None
                raise
            changes = self._reach.take_changes()
            for slot, name in self._reach.variables.items():
                if (
                    name == RETURNED
                    and condition_of(self._tracer, changes.get(slot, self._reach.initial(slot))) is True
                ):
                    outliving = (RETURNED, RESULT, *self._site[3])
                    changes |= {
                        s: UNSET for s, other in self._reach.variables.items() if other not in outliving
                    }
        return result, changes

    def _final(self, slot: Slot, changes: dict[Slot, Any]) -> Any:
        return changes[slot] if slot in changes else self._reach.initial(slot)

    def _slot_pair(self, slot: Slot, a: Any, b: Any) -> Pending:
        initial, count = self._reach.initial(slot), len(self._pairs)
        if all(value is UNSET or value is initial for value in (a, b)):
            return lambda merged: initial
        try:
            return self._named_pair(self._reach.name_of(slot), a, b)
        except Mismatch as mismatch:
            name = self._reach.variables.get(slot)
            if name in (None, RESULT):
                raise
            del self._pairs[count:]
            lost = active_sites.get().lost
            is_still_lost = name in lost and initial is MISSING and (a is MISSING or b is MISSING)
            if not is_still_lost:  # or else an earlier statement is to blame
                lost[name] = Lost(self._site, self._tracer.locator.here(), str(mismatch), self._fallbacks)
            return lambda merged: MISSING

    def _named_pair(self, name: str, a: Any, b: Any) -> Pending:
        try:
            return self._pair(a, b)
        except Mismatch as mismatch:
            raise Mismatch(f"{name} is {mismatch}") from None

    def _pair(self, a: Any, b: Any) -> Pending:
        if a is b:
            return lambda merged: a
        if a is UNSET or b is UNSET:
            with self._branch.arm(a is UNSET):
                other = stand_in_for(b if a is UNSET else a, self._is_outer)
            return self._pair(other, b) if a is UNSET else self._pair(a, other)
        if is_tensor_list(a) and is_tensor_list(b) and (TracedList in (type(a), type(b)) or len(a) != len(b)):
            a, b = self._as_traced_list(True, a), self._as_traced_list(False, b)
        if isinstance(a, JOINABLE) and isinstance(b, JOINABLE):
            self._branch.form_of(a, b)
            self._pairs.append((a, b))
            position = len(self._pairs) - 1
            return lambda merged: merged[position]
        first, second = open_container(a), open_container(b)
        if first and second and type(a) is type(b) and list(first.items) == list(second.items):
            parts = list(map(self._pair, first.items.values(), second.items.values()))
            return lambda merged: first.rebuild([part(merged) for part in parts])
        if callable(a) and callable(b) and a != b:
            return lambda merged: self._either_function(a, b)
        if first or second or type(a) is not type(b) or not (same_constant(a, b) and _same_attributes(a, b)):
            raise Mismatch(f"either {describe(a)} or {describe(b)}")
        return lambda merged: a

    def _as_traced_list(self, taken: bool, items: Any) -> TracedList:
        with self._branch.arm(taken):
            return items if isinstance(items, TracedList) else TracedList.of(self._tracer, items)

    def _either_function(self, a: Callable[..., Any], b: Callable[..., Any]) -> Callable[..., Any]:
        site, test = self._site, self._tracer.symbols.wrap(self._branch.condition)
        return lambda *args, **kwargs: choose(
            site, test, lambda: a(*args, **kwargs), lambda: b(*args, **kwargs)
        )


def choose(
    site: Site, test: Any, if_true: Block, if_false: Block, blocks: Sequence[Callable[..., Any]] = ()
) -> Any:
    condition = condition_in(test)
    if isinstance(condition, Symbolic):
        return branch(site, condition, if_true, if_false, blocks=blocks)
    return if_true() if condition else if_false()


def condition_in(test: Any) -> bool | Symbolic:
    """The truth of any object, left symbolic where it is."""
    if isinstance(test, VaryingList):
        test = test.length()
    is_traced = isinstance(test, (Tensor, *NUMBER_TYPES)) and not isinstance(test, (int, float))
    # Another thread may run a patched function, with no trace of its own.
    return (
        condition_of(active_tracer(), test)
        if is_traced and active_sites.get(None) is not None
        else bool(test)
    )


def _same_attributes(a: Any, b: Any) -> bool:
    return getattr(a, "__dict__", None) == getattr(b, "__dict__", None) and not hasattr(a, "__next__")


def _is_deliberate(error: Exception) -> bool:
    """Whether a `raise` of the model's threw this, and not a limit of the trace."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_next is not None:
        traceback = traceback.tb_next
    if traceback is None or author_of(traceback.tb_frame.f_code.co_filename) is Author.PLUMBING:
        return False
    return dis.opname[traceback.tb_frame.f_code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"
