"""The tensors of the model that `forward` updates, in place or by assignment."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.tensors import identity_of


@dataclass(frozen=True)
class Update:
    """A tensor of the model that one call changes, with its nodes before and after."""

    name: str
    initial: torch.Tensor
    before: fx.Node  # the weight's node
    after: fx.Node
    is_assigned: bool  # and not only written in place

    @property
    def changing_axes(self) -> list[int]:
        """The axes whose size the update changes."""
        old, new = self.initial.shape, self.after.meta["type"].shape
        return [axis for axis, (m, n) in enumerate(zip(old, new)) if m != n]


def find_updates(tracer: Tracer, module_state: ModuleState) -> Iterator[Update]:
    """The model's tensors that the trace has written or assigned."""
    present = dict(module_state.present_tensors())
    seen = set()
    for name, initial in module_state.tensors.items():
        if initial.layout != torch.strided or (identity := identity_of(initial)) in seen:
            continue
        now = present.get(name, initial)
        # An attribute that is assigned without having been read is scratch space.
        if identity in tracer.weights or (now is not initial and module_state.is_buffer(name)):
            seen.add(identity)
            tracer.traced(initial)
            before, after = tracer.weights[identity][0], tracer.argument(now)
            if after is not before:
                yield Update(name, initial, before, after, now is not initial)
