"""How far a quantized graph's outputs are from the float graph's, and how far is too far."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import onnx_ir as ir
import torch
from torch import Tensor

KL_DIVERGENCE, RELATIVE_ERROR = "KL divergence", "relative error"

# Beyond these a file counts as ruined, unless the user sets a budget.
_BUDGETS = {
    KL_DIVERGENCE: {"int4": 1.0, "int8": 0.25, "float16": 0.02},
    RELATIVE_ERROR: {"int4": 0.5, "int8": 0.25, "float16": 0.05},
}
_ELEMENTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Metric:
    """The KL divergence of a language model's tokens in nats, or else the worst output's relative error."""

    name: str
    outputs: tuple[int, ...]  # the positions of those that count

    @classmethod
    def of(cls, graph: ir.Graph) -> Self:
        """The metric for a finished graph. Integer outputs count only if there are no others."""
        for index, value in enumerate(graph.outputs):
            dims = list(value.shape or ())
            if value.name == "logits" and _is_float(value) and len(dims) == 3 and dims[2] != 1:
                return cls(KL_DIVERGENCE, (index,))
        floats = tuple(index for index, value in enumerate(graph.outputs) if _is_float(value))
        return cls(RELATIVE_ERROR, floats or tuple(range(len(graph.outputs))))

    def default_budget(self, precision: str) -> float:
        """The error beyond which a file of this precision is ruined."""
        return _BUDGETS[self.name][precision]

    def error(self, calls: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> float:
        """The error over calls, each given as the outputs that count and their references.

        It is infinite if a finite result has been lost.
        """
        sums = torch.zeros(len(self.outputs), 2, dtype=torch.float64)
        terms = _divergence if self.name == KL_DIVERGENCE else _distance
        for results, references in calls:
            for index, pair in enumerate(zip(results, references, strict=True)):
                for got, wanted in _comparable(*pair):
                    sums[index] += torch.tensor(terms(got, wanted), dtype=torch.float64)
        ratios = [part / whole if whole else math.inf if part else 0.0 for part, whole in sums.tolist()]
        worst = max((math.inf if math.isnan(ratio) else max(ratio, 0.0) for ratio in ratios), default=0.0)
        return worst if self.name == KL_DIVERGENCE else math.sqrt(worst)

    def loss(self, error: float) -> float:
        """The error in a form in which those of several layers add up."""
        return error if self.name == KL_DIVERGENCE else error * error


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _comparable(got: Any, wanted: Any) -> Iterable[tuple[Tensor, Tensor]]:
    """The pairs of tensors in two results. Of a size that depends on data, what both have is compared."""
    if isinstance(wanted, list):
        return [pair for items in zip(got, wanted) for pair in _comparable(*items)]
    if wanted is None or got is None or got.ndim != wanted.ndim:
        return []
    common = tuple(slice(min(sizes)) for sizes in zip(got.shape, wanted.shape))
    return [(got[common], wanted[common])] if wanted[common].numel() else []


def _distance(got: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The squared norms of the difference and of the reference. For integers, counts of those that differ."""
    if not wanted.is_floating_point():
        return float((got != wanted).sum()), wanted.numel()
    # A huge number is a mask's way to write infinity.
    counted = wanted.float().abs() < torch.finfo(wanted.dtype).max / 2
    got, wanted = got[counted].double(), wanted[counted].double()
    return float((got - wanted).square().sum()), float(wanted.square().sum())


def _divergence(got: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The sum of the tokens' divergences, and their number."""
    total, count, rows = 0.0, 0, max(1, _ELEMENTS_AT_ONCE // wanted.shape[-1])
    for ours, theirs in zip(got.flatten(0, -2).split(rows), wanted.flatten(0, -2).split(rows)):
        q, p = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
        weights = p.exp()
        # A token that cannot occur, or a row that is NaN in the reference, adds nothing.
        total += float(torch.where(weights > 0, weights * (p - q), 0).sum())
        count += len(p)
    return total, count
