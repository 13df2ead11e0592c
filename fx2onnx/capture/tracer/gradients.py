"""What the tracer keeps for autograd: where it loses track of a tensor, and what `backward` has stored."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fx2onnx.capture.environment.signals import Abort
from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.core.errors import Location, Problem


class GradientCuts:
    """The tensors whose history was cut: autograd follows operators, but not an If, a Loop or a list.

    A derivative that would pass through one of them is refused.
    """

    def __init__(self) -> None:
        self._cuts: list[tuple[Any, Location]] = []  # each an autograd node

    def add(self, values: Iterable[Any], location: Location) -> None:
        """Records that these values' histories end here. Aborts at once for a forward-mode tangent."""
        with torch._C.DisableTorchFunction():
            for value in values:
                if not isinstance(value, Tensor):
                    continue
                if _has_tangent(value):
                    raise _refusal(location)
                if value.requires_grad:
                    self._cuts.append((value.grad_fn or value, location))

    def require_none_after(self, inputs: Iterable[Any]) -> None:
        """Aborts if a tensor that was computed from one of these has been cut."""
        with torch._C.DisableTorchFunction():
            sources = [(x.grad_fn or x) if isinstance(x, Tensor) else x.node for x in inputs]
        self._require_none(lambda source: any(source is wanted for wanted in sources))

    def require_none_after_traced_leaves(self) -> None:
        """Aborts if a cut may be the reason that a tensor does not require a gradient."""
        self._require_none(lambda source: isinstance(source, Traced))

    def require_none(self) -> None:
        """Aborts if any history has been cut."""
        self._require_none(lambda source: True)

    def _require_none(self, is_wanted: Callable[[Any], bool]) -> None:
        seen: dict[int, Any] = {}
        for start, location in self._cuts:
            if any(map(is_wanted, history_of(start, seen))):
                raise _refusal(location)


class StoredGradients:
    """The `.grad` of each leaf as the model sees it, so that none is ever stored in a real tensor."""

    def __init__(self) -> None:
        self.warnings: list[Problem] = []
        self.start_call(1)

    def start_call(self, depth: int) -> None:
        """Forgets the gradients before another call of the model, which starts this many scopes deep."""
        self.depth = depth
        # Tensors are held beside their ids, since `==` on them would be traced.
        self.values: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.used: dict[int, Tensor] = {}  # those whose `.grad` the model has read or set
        self.accumulating: set[int] = set()  # the model's own, if `backward` adds to what the last call left
        self.unknown: dict[int, Tensor] = {}  # those whose `.grad` was changed in a branch or loop


def history_of(start: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """The autograd nodes and the leaves that a node or leaf comes from, but for those already `seen`."""
    waiting = [start]
    while waiting:
        if (source := waiting.pop()) is not None and id(source) not in seen:
            seen[id(source)] = source
            yield source
            if not isinstance(source, Tensor):
                waiting += [getattr(source, "variable", None), *(n for n, _ in source.next_functions)]


def _has_tangent(x: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def _refusal(location: Location) -> Abort:
    what = "A derivative is taken through a branch, a loop, a list or a window that depends on the inputs."
    remedy = "Choose with torch.where, or make the number of iterations or the window static."
    return Abort(Problem(what, location, remedy))
