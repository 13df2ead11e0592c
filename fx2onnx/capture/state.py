"""The tensors of the model that `forward` updates, in place or by assignment."""

import pickle
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from fx2onnx.capture.snapshot import Snapshot
from fx2onnx.capture.tracer import Tracer
from fx2onnx.capture.weights import Members, identity_of
from fx2onnx.errors import Problem

PYTHON_RANDOMNESS = Problem(
    "forward draws from Python's or NumPy's random numbers. The graph repeats this one draw for ever.",
    None,
    "Draw with torch.rand and its kin, which are exported.",
)


@dataclass(frozen=True)
class Update:
    name: str
    initial: torch.Tensor
    before: fx.Node  # the weight's node
    after: fx.Node

    @property
    def changing_axes(self) -> list[int]:
        old, new = self.initial.shape, self.after.meta["type"].shape
        return [axis for axis, (m, n) in enumerate(zip(old, new)) if m != n]


def find_updates(tracer: Tracer, members: Members) -> Iterator[Update]:
    present = dict(members.present_tensors())
    seen = set()
    for name, initial in members.tensors.items():
        if initial.layout != torch.strided or (identity := identity_of(initial)) in seen:
            continue
        now = present.get(name, initial)
        # An attribute that is assigned without having been read is scratch space.
        if identity in tracer.weights or (now is not initial and members.is_buffer(name)):
            seen.add(identity)
            tracer.traced(initial)
            before, after = tracer.weights[identity][0], tracer.argument(now)
            if after is not before:
                yield Update(name, initial, before, after)


def python_random_state() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state())


def python_state_warnings(members: Members, snapshot: Snapshot) -> Iterator[Problem]:
    """Numbers that `forward` changes are state too, but the graph cannot carry them."""
    changed = {id(holder): content for holder, content in snapshot.changes()}
    for module, prefix in members.modules.items():
        for key, now in changed.get(id(vars(module)), {}).items():
            was = snapshot.before(vars(module)).get(key)
            if isinstance(was, (int, float)) and isinstance(now, (int, float)) and was != now:
                name = f"{prefix}.{key}" if prefix else key
                what = f"forward changes {name} from {was} to {now}. The graph always starts from {was}."
                yield Problem(what, None, "If later calls depend on it, keep it in a buffer.")
