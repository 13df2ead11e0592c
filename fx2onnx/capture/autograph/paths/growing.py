"""Watches the state of a branch or loop, and replaces each list that grows in it by one of varying length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from fx2onnx.capture.autograph.paths.pairing import ListGrows
from fx2onnx.capture.autograph.paths.paths import Paths
from fx2onnx.capture.control_flow.lists import JoinError, OpaqueElements
from fx2onnx.capture.control_flow.record_lists import dynamic_list_of
from fx2onnx.capture.environment import holders
from fx2onnx.capture.environment.holders import Content, Holder
from fx2onnx.capture.environment.monitoring import reporting_to
from fx2onnx.capture.environment.signals import Restart
from fx2onnx.capture.environment.snapshot import Snapshot, can_restore

T = TypeVar("T")


@contextmanager
def watching(paths: Paths, roots: Sequence[Any]) -> Iterator[Snapshot]:
    """Yields a snapshot of what the roots reach, and restores it if the block fails."""
    snapshot, warnings = Snapshot(roots, holders.modes()), len(paths.guards.warnings)
    try:
        with reporting_to(snapshot):
            yield snapshot
    except BaseException:
        snapshot.restore()
        del paths.guards.warnings[warnings:]
        raise


def take_changes(snapshot: Snapshot) -> dict[Holder, Content]:
    """Restores the snapshot and returns what had changed. Raises `Irreversible` if that is impossible."""
    changes = snapshot.restore()
    for holder in changes:
        if not can_restore(holder):
            raise Irreversible(f"{holder.describe(0)} has been changed or not")
    for value, name in snapshot.used_unreadable():
        raise Irreversible(f"the {type(value).__name__} `{name}` may have been changed or not")
    return changes


class Irreversible(JoinError):
    """A change of state cannot be undone, so no other path may be traced from the same start."""


def with_varying_lists(paths: Paths, blocks: Sequence[Any], trace: Callable[[Snapshot], T]) -> T:
    """Calls `trace`, again after each list that it finds growing has been made a `DynamicList`."""
    while True:
        try:
            with watching(paths, blocks) as snapshot:
                paths.open_snapshots.append(snapshot)
                try:
                    return trace(snapshot)
                finally:
                    paths.open_snapshots.pop()
        except ListGrows as growth:
            if is_watched_further_out(paths, growth):
                raise
            _replace(paths, growth, blocks, snapshot)


def is_watched_further_out(paths: Paths, growth: ListGrows) -> bool:
    """Whether an enclosing branch or loop also reaches the list, and so must be the one to replace it."""
    return any(outer.has_seen(growth.items) for outer in paths.open_snapshots)


def _replace(paths: Paths, growth: ListGrows, blocks: Sequence[Any], snapshot: Snapshot) -> None:
    """Puts a `DynamicList` in every place that holds the growing list."""
    items, frames = growth.items, list(paths.tracer.locator.frames())
    nearby = Snapshot([*blocks, *paths.iterators, *(v for frame in frames for v in frame.f_locals.values())])
    scans = nearby, snapshot, paths.model_state
    contents = {h: h.read() for scan in scans for h in scan.parts if not isinstance(h, holders.State)}
    owners = {h: content for h, content in contents.items() if any(v is items for v in content.values())}
    traced = dynamic_list_of(paths.tracer, items, growth.sample)
    for holder, content in owners.items():
        holder.write({key: traced if value is items else value for key, value in content.items()})
    is_local = any(value is items for frame in frames for value in frame.f_locals.values())
    here = paths.tracer.locator.here()
    if is_local or here in paths.sites.shared_lists or any(id(items) in scan.pinned for scan in scans):
        for holder, content in owners.items():
            holder.write(content)
        raise JoinError("a list that also has another name has other items")
    items[:] = [OpaqueElements()]
    paths.replaced_lists.append((items, here))


def restart_if_a_list_was_shared(paths: Paths) -> None:
    """Restarts if a replaced list proved reachable in another way, such as through a default argument."""
    state = paths.model_state
    older = [(items, place) for items, place in paths.replaced_lists if state.has_seen(items)]
    contents = (
        holder.read().values() for holder in state.parts if older and not isinstance(holder, holders.State)
    )
    held = state.pinned.union(*(map(id, values) for values in contents))
    if shared := {place for items, place in older if id(items) in held}:
        paths.sites.shared_lists |= shared
        places = ", ".join(sorted(place.source for place in shared))
        raise Restart(f"the list that grows at {places} has another name")
