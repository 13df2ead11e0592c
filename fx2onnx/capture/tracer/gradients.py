"""Where autograd loses track of a traced tensor: it follows operators, but not an If, a Loop or a list."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fx2onnx.capture.environment.signals import Abort
from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.core.errors import Location, Problem


class GradientCuts:
    """The tensors whose history was cut. A derivative that would pass through one of them is refused."""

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

    def _require_none(self, is_wanted: Callable[[Any], bool]) -> None:
        seen: dict[int, Any] = {}
        for start, location in self._cuts:
            waiting = [start]
            while waiting:
                if (source := waiting.pop()) is None or id(source) in seen:
                    continue
                seen[id(source)] = source
                if is_wanted(source):
                    raise _refusal(location)
                if not isinstance(source, Tensor):
                    waiting += [getattr(source, "variable", None), *(n for n, _ in source.next_functions)]


def _has_tangent(x: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None


def _refusal(location: Location) -> Abort:
    what = "A derivative is taken through a branch, a loop or a list that depends on the inputs."
    return Abort(Problem(what, location, "Choose with torch.where, or make the number of iterations static."))
