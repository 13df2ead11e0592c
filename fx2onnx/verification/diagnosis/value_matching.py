"""Finds where a computation diverges from the trace by its values alone, whatever its structure."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from fx2onnx.core.fx_graph import bodies_of, with_inner_nodes
from fx2onnx.core.pytree import flattened
from fx2onnx.verification.compare.comparison import Tolerance, describe_difference, tensors_of

_ROUGHLY = 0.02


class ValueIndex:
    """A set of tensors that can be searched for an approximate match."""

    def __init__(self, values: Iterable[tuple[Any, float]]) -> None:
        """Takes each value with its relative tolerance."""
        self._by_count: defaultdict[int, list[tuple[torch.Tensor, float, float]]] = defaultdict(list)
        for value, rtol in values:
            for tensor in tensors_of(value):
                self._by_count[tensor.numel()].append((tensor, rtol, _magnitude(tensor)))

    def holds(self, value: Any) -> bool:
        """Whether each tensor of the value has a match, possibly reshaped or transposed."""
        return all(map(self._holds, tensors_of(value)))

    def _holds(self, wanted: torch.Tensor) -> bool:
        magnitude = _magnitude(wanted)
        for tensor, rtol, other in self._by_count[wanted.numel()]:
            if abs(other - magnitude) <= (_ROUGHLY + rtol) * magnitude:
                a, b, tolerance = tensor.to(wanted.dtype).flatten(), wanted.flatten(), Tolerance(rtol)
                if not describe_difference(a, b, tolerance):
                    return True
                is_transposed = tensor.shape != wanted.shape and sorted(tensor.shape) == sorted(wanted.shape)
                if is_transposed and not describe_difference(a.sort()[0], b.sort()[0], tolerance):
                    return True
        return False


class Recording(TorchFunctionMode):
    """Keeps what each call of torch returns in eager."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        written = args[0] if func is torch.Tensor.__setitem__ else result
        self.tensors += (x.detach().clone() for x in flattened(written) if type(x) is torch.Tensor)
        return result


def first_unmatched(
    wrong: Iterable[fx.Node], values: Mapping[fx.Node, Any], value_index: ValueIndex
) -> fx.Node | None:
    """The step from which on the path to the `wrong` outputs has no value in the index.

    A value may also be missing because it was fused away, but then a later one is there.
    """
    wrong = list(wrong)
    depths = _depths(wrong[0].graph)
    starts: dict[fx.Node, int] = {}
    missing = {step: True for step in wrong if depths[step]}
    waiting = list(missing)
    while waiting:
        step = waiting.pop()
        sources = [source for source in _inputs_of(step) if depths[source]]
        for source in sources:
            if source not in missing:
                is_there = source.op == "placeholder" or value_index.holds(values[source])
                missing[source] = not is_there
                if not is_there:
                    waiting.append(source)
        if not any(missing[source] for source in sources):
            starts[step] = depths[step]
    # A mask that the other side spells differently is missing too, but at a smaller depth.
    first = max(starts, key=starts.__getitem__, default=None)
    while first is not None and _only_rearranges(first):
        users = [user for user in first.users if missing.get(user)]
        if not users:
            break
        first = users[0]
    return first


def _depths(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each step, the computing steps on the longest path from an input, plus 1. 0 if there is no path."""
    depths: dict[fx.Node, int] = {}
    for step in graph.nodes:
        deepest = max((depths[source] for source in _inputs_of(step)), default=0)
        depths[step] = 1 if step.op == "placeholder" else deepest and deepest + (not _only_rearranges(step))
    return depths


def _inputs_of(step: fx.Node) -> list[fx.Node]:
    consumers = with_inner_nodes([step]) if bodies_of(step) else [step]
    return [
        source for consumer in consumers for source in consumer.all_input_nodes if source.graph is step.graph
    ]


def _only_rearranges(step: fx.Node) -> bool:
    return step.target is operator.getitem or getattr(step.target, "is_view", False)


def _magnitude(tensor: torch.Tensor) -> float:
    return float(tensor.float().nan_to_num(0, 0, 0).abs().clamp(max=1e30).mean()) if tensor.numel() else 0.0
