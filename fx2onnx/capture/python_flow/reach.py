"""The Python state that a block of rewritten code can change, as slots that can be read and set."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CellType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from fx2onnx.capture.python_flow.jumps import RESULT
from fx2onnx.capture.python_flow.sites import active_sites
from fx2onnx.capture.records import can_vary, varying_list
from fx2onnx.capture.sequences import Elsewhere, Mismatch
from fx2onnx.capture.snapshot import MISSING, Snapshot, content_of, refill
from fx2onnx.capture.tracer import active_tracer

T = TypeVar("T")


class _Unset:
    """The result of a function that has not returned, or a variable of one that has. It is never read."""


UNSET = _Unset()


class ListGrows(BaseException):
    """A Python list changes length on some paths, so it must be a `VaryingList` before they part."""

    def __init__(self, items: list[Any], sample: Any) -> None:
        self.items, self.sample = items, sample


class Slot(NamedTuple):
    """A variable, an attribute, or an item of a list or dict."""

    holder_id: int
    key: Any


class Reach:
    def __init__(self, blocks: Sequence[Callable[..., Any]]) -> None:
        self.snapshot = Snapshot(blocks, follow_globals=True)
        self._holders = {id(holder): holder for holder in self.snapshot.holders()}
        self.variables = {
            Slot(id(cell), 0): name
            for block in blocks
            for name, cell in zip(block.__code__.co_freevars, block.__closure__ or ())
        }

    def name_of(self, slot: Slot) -> str:
        name = self.variables.get(slot) or (
            slot.key if isinstance(slot.key, str) else "an item of a list or dict"
        )
        return "the returned value" if name == RESULT else f"`{name}`" if name.isidentifier() else name

    def initial(self, slot: Slot) -> Any:
        content = self.snapshot.before(self._holders[slot.holder_id])
        return content.get(slot.key, MISSING) if isinstance(content, dict) else content[slot.key]

    def set(self, slot: Slot, value: Any) -> None:
        holder = self._holders[slot.holder_id]
        content = content_of(holder)
        content[slot.key] = value
        if value is MISSING and isinstance(content, dict):
            del content[slot.key]
        refill(holder, content)

    def take_changes(self) -> dict[Slot, Any]:
        """The new values of the slots that have changed, which are then put back as they were."""
        changes = self.snapshot.changes()
        self.snapshot.restore()
        if (spent := self.snapshot.changed_beyond_repair()) is not None:
            raise Mismatch(f"a {type(spent).__name__} has been changed or not")
        return {slot: value for holder, now in changes for slot, value in self._differences(holder, now)}

    def _differences(self, holder: Any, now: Any) -> Iterator[tuple[Slot, Any]]:
        before = self.snapshot.before(holder)
        if isinstance(holder, dict):
            keys = [key for key in before | now if key != "__warningregistry__"]
            pairs = [(key, before.get(key, MISSING), now.get(key, MISSING)) for key in keys]
        elif isinstance(holder, (list, deque, CellType)) and len(before) == len(now):
            pairs = list(zip(range(len(now)), before, now))
        elif type(holder) is list and _may_vary(items := [*before, *now]):
            raise ListGrows(holder, items[0])
        else:
            raise Mismatch(f"a Python {type(holder).__name__} has other items")
        return ((Slot(id(holder), key), new) for key, old, new in pairs if new is not old)


def _may_vary(items: list[Any]) -> bool:
    """A list of numbers is often a shape, which is better served by the example's path, if there is one."""
    are_tensors = all(isinstance(item, Tensor) for item in items)
    return are_tensors or (can_vary(items) and not active_sites.get().can_follow_the_example)


def with_reach(blocks: Sequence[Callable[..., Any]], trace: Callable[[Reach], T]) -> T:
    """Calls `trace`, again after each list that it finds growing has been made a `VaryingList`."""
    while True:
        reach = Reach(blocks)
        try:
            with _opened(reach.snapshot):
                return trace(reach)
        except ListGrows as growth:
            if any(outer.covers(growth.items) for outer in active_sites.get().open_snapshots):
                raise
            _trace_list(growth.items, growth.sample, blocks)


@contextmanager
def _opened(snapshot: Snapshot) -> Iterator[None]:
    snapshots = active_sites.get().open_snapshots
    snapshots.append(snapshot)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise
    finally:
        snapshots.pop()


def _trace_list(items: list[Any], sample: Any, blocks: Sequence[Callable[..., Any]]) -> None:
    tracer = active_tracer()
    traced = varying_list(tracer, items, sample)
    frames = list(tracer.locator.frames())
    for holder in Snapshot(
        [*blocks, *(v for frame in frames for v in frame.f_locals.values())], True
    ).holders():
        content = content_of(holder)
        keys = [
            k for k, v in (content.items() if isinstance(content, dict) else enumerate(content)) if v is items
        ]
        for key in keys:
            content[key] = traced
            refill(holder, content)
    items[:] = [Elsewhere()]
    if any(value is items for frame in frames for value in frame.f_locals.values()):
        tracer.abort(
            "A list whose length depends on the run is also known by another name, which would go stale.",
            "Build the list in this function, under one name, and return it or its `torch.stack`.",
        )
