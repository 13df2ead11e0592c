"""Restores the Python state that a call of the model changes, and warns if a result depends on it.

A graph starts every run from the same state. That is no loss for a cache or a log, so the real model is run,
with and without an earlier call, to tell those from state that a result depends on.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fx2onnx.capture.autograph.converter import StateMonitor
from fx2onnx.capture.environment import holders
from fx2onnx.capture.environment.eager import copied, preserving_state
from fx2onnx.capture.environment.holders import Content, Holder
from fx2onnx.capture.environment.locations import Locator
from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.capture.environment.snapshot import Snapshot, can_restore
from fx2onnx.capture.inputs.source import Source
from fx2onnx.capture.state import Update
from fx2onnx.core.equality import same_value
from fx2onnx.core.errors import Location, Problem, WarningKind
from fx2onnx.core.plugins import load_plugins
from fx2onnx.core.pytree import leaves, map_leaves
from fx2onnx.core.signature import Signature

_GLOBAL_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
_MOST_NAMES = 4
_KEEP_IT_IN_A_BUFFER = "If later calls depend on it, keep it in a buffer."


class _Change(NamedTuple):
    name: str
    holder: Holder
    key: Any
    was: Any
    now: Any


class _SecondCall(NamedTuple):
    """What the real model did in a second call."""

    differs: bool  # whether its result differs from that of a first call with the same arguments
    unsettled: set[str]  # the watched numbers and tensors that the second call changed again


class PythonState(StateMonitor):
    """All the state of a model and its arguments, from before a trace."""

    def __init__(
        self, source: Source, module_state: ModuleState, signature: Signature, locator: Locator
    ) -> None:
        self._source, self._module_state, self._locator = source, module_state, locator
        self.roots = [*module_state.modules, source.model, signature.arguments]
        self.snapshot = Snapshot([*self.roots, *_GLOBAL_GENERATORS])
        self._changes: dict[Holder, Content] = {}
        self._unseeded_draw: Location | None = None
        self._has_been_called = False

    def start_call(self) -> None:
        """Restores the state before each traced call of the model but the first."""
        if self._has_been_called:
            self.restore()
        self._has_been_called = True

    def restore(self) -> None:
        """Puts the state back, and remembers the changes for `review`."""
        self._changes |= self.snapshot.restore()

    def on_library_call(self, frame: FrameType) -> None:
        """Notes a random generator, NumPy's included, that takes its seed from the system."""
        if frame.f_code.co_filename != random.__file__:
            return
        code = frame.f_code
        generator, *seed = (
            frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount] or ["self"]
        )
        is_unseeded = code.co_name in ("__init__", "seed") and seed[0] is None
        if is_unseeded or isinstance(generator, random.SystemRandom):
            self._unseeded_draw = self._locator.here()

    def review(self, updates: Sequence[Update]) -> tuple[list[Problem], set[str]]:
        """The warnings about what the trace changed, and the names of those updates that are only caches."""
        warnings = []
        if self._unseeded_draw or any(isinstance(h.target, holders.RANDOM_GENERATORS) for h in self._changes):
            what = "forward draws from Python's or NumPy's random numbers."
            what += " The graph repeats this one draw for ever."
            remedy = "Draw with torch.rand and its kin, which are exported."
            warnings.append(Problem(what, self._unseeded_draw, remedy, WarningKind.RANDOMNESS))
        names = {update.name for update in updates}
        plugins = load_plugins()
        changes = [
            change
            for change in self._each_change()
            if change.name not in names and not any(p.is_lazy_setup(change.key, change.now) for p in plugins)
        ]
        assigned = {update.name for update in updates if update.is_assigned}
        if not changes and not assigned:
            return warnings, set()
        counters = [c for c in changes if {type(c.was), type(c.now)} <= {int, float}]
        second_call = self._call_twice(counters, assigned, reset=())
        caches = set() if second_call.differs else assigned - second_call.unsettled
        if second_call.differs and changes and updates:  # the updates alone may cause the difference
            second_call = self._call_twice(counters, assigned, reset=updates)
        drifting = [change for change in counters if change.name in second_call.unsettled]
        for change in drifting:
            what = f"forward changes {change.name} from {change.was} to {change.now}."
            what += f" The graph always starts from {change.was}."
            warnings.append(Problem(what, None, _KEEP_IT_IN_A_BUFFER, WarningKind.STATE))
        if second_call.differs and changes and not drifting:
            listed = ", ".join(list(dict.fromkeys(change.name for change in changes))[:_MOST_NAMES])
            what = f"forward changes {listed}, so its result may depend on earlier calls."
            what += " The graph always starts from today's state."
            warnings.append(Problem(what, None, _KEEP_IT_IN_A_BUFFER, WarningKind.STATE))
        return warnings, caches

    def _each_change(self) -> Iterator[_Change]:
        prefixes = {
            id(table): f"{prefix}." if prefix else ""
            for module, prefix in self._module_state.modules.items()
            for table in (vars(module), module._buffers, module._parameters)
        }
        for holder, content in self._changes.items():
            if isinstance(holder.target, holders.RANDOM_GENERATORS):
                continue
            for key in content | holder.before:
                was, now = holder.before.get(key), content.get(key)
                if (key in content) != (key in holder.before) or not same_value(was, now):
                    prefix = prefixes.get(id(holder.target))
                    name = holder.describe(key).replace("`", "") if prefix is None else f"{prefix}{key}"
                    yield _Change(name, holder, key, was, now)

    def _call_twice(
        self, counters: Sequence[_Change], tensors: set[str], reset: Sequence[Update]
    ) -> _SecondCall:
        """Runs the example as a first call, and after a call on other data. `reset` is undone in between."""

        def watched() -> dict[str, Any]:
            present = dict(self._module_state.present_tensors())
            numbers = {change.name: change.holder.read().get(change.key) for change in counters}
            return numbers | {name: copied(present.get(name)) for name in tensors}

        example, unknown = self._source.calls[0], _SecondCall(True, {c.name for c in counters} | tensors)
        has_data = not any(tensor.is_meta for tensor in self._module_state.tensors.values())
        if not has_data or not all(map(can_restore, self._changes)):
            return unknown
        try:
            with preserving_state(self._source.model):
                first = self._run(example)
            with preserving_state(self._source.model):
                with self._putting_back(reset):
                    self._run(map_leaves(lambda _, leaf: _other_data(leaf), example))
                before, second, after = watched(), self._run(example), watched()
        except Exception:  # the changes cannot be shown to be harmless
            return unknown
        return _SecondCall(
            not _are_equal(first, second), {n for n in after if not _are_equal(before[n], after[n])}
        )

    def _run(self, call: Any) -> Any:
        args, kwargs = copied(call)
        arguments = Snapshot([args, kwargs])
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            try:
                return [copied(leaf) for _, leaf in leaves(self._source.model(*args, **kwargs))]
            finally:
                arguments.restore()

    @contextmanager
    def _putting_back(self, updates: Sequence[Update]) -> Iterator[None]:
        contents = [update.initial.detach().clone() for update in updates]
        yield
        modules = {prefix: module for module, prefix in self._module_state.modules.items()}
        for update, content in zip(updates, contents):
            prefix, _, key = update.name.rpartition(".")
            update.initial.data.copy_(content)
            setattr(modules[prefix], key, update.initial)


def _other_data(leaf: Any) -> Any:
    """Values that are as valid as the example's: its own in another order, and floats a little smaller."""
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
        return leaf
    return leaf.detach().roll(1) * 0.75 if leaf.is_floating_point() else leaf.roll(1)


def _are_equal(a: Any, b: Any) -> bool:
    numeric = (Tensor, np.ndarray, np.generic, int, float)
    first, second = ([leaf for _, leaf in leaves(side) if isinstance(leaf, numeric)] for side in (a, b))
    if len(first) == len(second) and all(map(_are_identical, first, second)):
        return True
    try:
        torch.testing.assert_close(first, second, equal_nan=True)
    except (AssertionError, TypeError, ValueError):
        return False
    return True


def _are_identical(a: Any, b: Any) -> bool:
    """Whether both are the same dense float32 tensor, which is far quicker to tell than closeness."""
    are_plain = all(
        type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided
        for x in (a, b)
    )
    return are_plain and torch.equal(a, b)
