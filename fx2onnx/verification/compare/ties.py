"""Lets PyTorch settle each near-tie as the graph did, so that what follows can still be compared.

Which of two almost equal scores ranks first is up to rounding, yet it changes all that comes after.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from fx2onnx.core.op_schemas import bind
from fx2onnx.core.pytree import flattened
from fx2onnx.core.types import TensorType
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.verification.compare.comparison import Tolerance, describe_difference, largest_error
from fx2onnx.verification.compare.replay import Replay

_STEPPED = frozenset(("ceil", "floor", "floor_divide", "fmod", "frac", "remainder", "round", "sign", "trunc"))
_RANKING = frozenset(("argmax", "argmin", "argsort", "kthvalue", "max", "median", "min", "sort", "topk"))


class FollowingReplay(Replay):
    """A replay in which discontinuous operators read the graph's values, where those agree with its own."""

    def __init__(self, conversion: Conversion, seen: Iterable[tuple[Any, Tolerance]]) -> None:
        super().__init__(conversion)
        self._seen: defaultdict[int, list[tuple[torch.Tensor, Tolerance]]] = defaultdict(list)
        for tensor, tolerance in seen:
            if isinstance(tensor, torch.Tensor):
                self._seen[tensor.numel()].append((tensor, tolerance))

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The operator's result, with near-ties settled as in the graph."""
        node = self.node
        if not _is_discontinuous(node):
            return self.compute(node, args, kwargs)
        args = [
            self._adopted(arg) if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args
        ]
        result = self.compute(node, args, kwargs)
        if (indices := chosen_indices(node, result)) is not None:
            for other, _ in self._seen[indices.numel()]:
                if (same := with_indices(node, args, kwargs, result, other)) is not None:
                    return same
        return result

    def _adopted(self, own: torch.Tensor) -> torch.Tensor:
        """The closest value of the graph that agrees with `own`, or else `own`."""
        alike = [
            (seen.reshape(own.shape).to(own.dtype), tolerance)
            for seen, tolerance in self._seen[own.numel()]
            if seen.is_floating_point()
        ]
        agreeing = (tensor for tensor, tolerance in alike if not describe_difference(tensor, own, tolerance))
        return min(agreeing, key=lambda tensor: largest_error(tensor, own), default=own)


def chosen_indices(node: fx.Node, result: Any) -> torch.Tensor | None:
    """The indices in the result of an operator that ranks elements."""
    op = node.target
    if not isinstance(op, OpOverload) or op._opname not in _RANKING:
        return None
    return result[1] if isinstance(result, tuple | list) else result if op._opname[:3] == "arg" else None


def with_indices(
    node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any], result: Any, other: torch.Tensor
) -> Any:
    """The ranking's result with other indices, if they differ only where PyTorch leaves the order open."""
    indices, given = chosen_indices(node, result), bind(node.target, args, kwargs)  # type: ignore[arg-type]
    if (
        indices is None
        or given.get("stable")
        or (other.dtype, other.numel()) != (indices.dtype, indices.numel())
    ):
        return None
    x, dim = given["self"], given.get("dim")
    x, dim = (x.flatten(), 0) if dim is None or not x.ndim else (x, dim % x.ndim)
    if not indices.numel() or other.min() < 0 or other.max() >= x.shape[dim]:
        return None
    own, theirs = (i.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :]) for i in (indices, other))
    picked = [x.gather(dim, own), x.gather(dim, theirs)]
    values = [v.sort(dim).values for v in picked] if given.get("sorted") is False else picked
    if not torch.equal(*values) or (theirs.sort(dim).values.diff(dim=dim) == 0).any():
        return None
    other = other.reshape(indices.shape)
    return other if result is indices else [picked[1].reshape(indices.shape), other]


def _is_discontinuous(node: fx.Node) -> bool:
    """Whether a rounding error in the node's inputs can make its result jump."""
    op = node.target
    if not isinstance(op, OpOverload):
        return False
    types = flattened(node.meta["type"])
    is_discrete = any(not isinstance(t, TensorType) or not t.dtype.is_floating_point for t in types)
    return is_discrete or op._opname in _STEPPED or "rounding_mode" in node.kwargs or "roi_pool" in op._opname
