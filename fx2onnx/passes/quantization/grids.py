"""Chooses the uint8 grid of each activation: a scale for each channel, and a range by its error.

Integer kernels take one step for a whole tensor. So each channel is divided by a factor of its own, which
the convolution before it and those after it take into their weights (equalization).
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from fx2onnx.builder import Value, inputs_of
from fx2onnx.passes.quantization.regions import (
    SELECTING,
    activated,
    activation_after,
    ceiling_of,
    linked_inputs,
)
from fx2onnx.passes.quantization.statistics import Statistics
from fx2onnx.passes.rewriter.matching import first_input, is_used_once, result_of

LEVELS = 255
# Full equalization would leave no channel any headroom, and would spread the weights that read it.
_STRENGTH = 0.6
# A clipped peak stands for its neighbours too, and their errors add up where those of rounding cancel.
_COST_OF_CLIPPING = 256
_RANGES = torch.linspace(1, 0.25, 31, device="cpu")
# Below these inputs an activation is flat, so no level is spent there.
_FLAT_BELOW = {("HardSwish",): 3.0, ("Gelu",): 4.0, ("Sigmoid",): 8.0, ("Mul", "Sigmoid"): 8.0}


@dataclass(frozen=True, eq=False)
class Grid:
    """The numbers `(level - zero) * step * factors`, for levels from 0 to 255."""

    step: float
    zero: int
    factors: Tensor  # of each channel


def choose_grids(
    layers: Sequence[Sequence[ir.Node]], links: Sequence[ir.Node], statistics: Mapping[Value, Statistics]
) -> dict[Value, Grid]:
    """The grid of each value that the links or the convolutions read or give. A layer's share a weight."""
    convolutions = [node for nodes in layers for node in nodes]
    ceilings = {
        activated(node): ceiling_of(activation) or math.inf
        for node in (*convolutions, *links)
        if (activation := activation_after(node))
    }
    # A clipped value has a say, so that each of its channels can still reach as far as it did.
    leading = [*map(first_input, convolutions), *(x for x, top in ceilings.items() if math.isfinite(top))]
    factors = _equalize(_channel_numbers(layers, links, statistics), leading, statistics)
    grids = {
        value: best_grid(
            statistics[value], factors[value], _depth(value, statistics), ceilings.get(value, math.inf)
        )
        for value in statistics
    }
    for node in links:
        if node.op_type in SELECTING:
            grids[result_of(node)] = grids[first_input(node)]
    return grids


def symmetric_grids(values: Iterable[Value], statistics: Mapping[Value, Statistics]) -> dict[Value, Grid]:
    """A grid around 0 for each value. None has factors, which would come between the layers' kernels."""
    return {x: best_grid(statistics[x], torch.ones(int(x.dims[1])), is_symmetric=True) for x in values}


def best_grid(
    seen: Statistics,
    factors: Tensor,
    depth: Tensor | None = None,
    ceiling: float = math.inf,
    *,
    is_symmetric: bool = False,
) -> Grid:
    """The grid whose rounding and clipping cost least together. Nothing below `-depth` is of any account."""
    lows, highs = seen.expected_peaks()
    lows = lows if depth is None else lows.minimum(depth)
    if is_symmetric:
        lows = highs = lows.maximum(highs)
    ends, clipping = [], []
    for peaks in (lows, highs.clamp(max=ceiling)):
        ends.append((peaks / factors).max() * _RANGES)
        clipping.append((peaks - ends[-1][:, None, None] * factors).relu().square().sum((1, 2)))
    rounded = seen.elements * (seen.activity * factors.square()).sum()
    rounding = rounded * ((ends[0][:, None] + ends[1]) / LEVELS).square() / 12
    costs = rounding + _COST_OF_CLIPPING * (clipping[0][:, None] + clipping[1])
    if is_symmetric:  # the highest level is 127 steps above the middle one
        return Grid(max(float(ends[1][costs.diagonal().argmin()]) / 127, 2.0**-60), 128, factors)
    below, above = divmod(int(costs.argmin()), len(_RANGES))
    low, high = float(ends[0][below]), min(float(ends[1][above]), ceiling)
    step = max((low + high) / LEVELS, 2.0**-60)
    return Grid(step, round(low / step), factors)


def _channel_numbers(
    layers: Sequence[Sequence[ir.Node]], links: Sequence[ir.Node], values: Iterable[Value]
) -> dict[Value, Tensor]:
    """A number for each channel of each value, equal for those that must have the same factor."""
    serial = itertools.count()
    numbers = {value: [next(serial) for _ in range(int(value.dims[1]))] for value in values}
    parents = list(range(next(serial)))

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    def join(some: Iterable[int], others: Iterable[int]) -> None:
        for one, other in zip(some, others, strict=True):
            parents[root(one)] = root(other)

    for nodes in layers:
        for node in nodes[1:]:
            join(numbers[first_input(node)], numbers[first_input(nodes[0])])
    for node in links:
        inputs = [numbers[value] for value in linked_inputs(node)]
        for part in [itertools.chain(*inputs)] if node.op_type == "Concat" else inputs:
            join(numbers[activated(node)], part)
    return {value: torch.tensor([root(number) for number in own]) for value, own in numbers.items()}


def _equalize(
    numbers: Mapping[Value, Tensor], leading: Sequence[Value], statistics: Mapping[Value, Statistics]
) -> dict[Value, Tensor]:
    """The factors, at most 1, from the channels' reach in the leading values, or else in the others."""

    def reach_in(values: Iterable[Value]) -> Tensor:
        reach = torch.zeros(sum(map(len, numbers.values())))
        for value in values:
            reach.scatter_reduce_(0, numbers[value], statistics[value].reach(), "amax")
        return reach

    reach = reach_in(leading)
    factors = reach.where(reach > 0, reach_in(numbers)) ** _STRENGTH
    return {value: factors[own] for value, own in numbers.items()}


def _depth(value: Value, statistics: Mapping[Value, Statistics]) -> Tensor | None:
    """How far below 0 each channel of the value can still make a difference, if there is a limit."""
    readers = sorted(value.consumers(), key=lambda node: node.op_type)
    kinds = tuple(node.op_type for node in readers)
    if value.is_graph_output():
        return None
    if (
        kinds == ("Add",)
        and is_used_once(value)
        and activation_after(readers[0])
        and linked_inputs(readers[0])
    ):
        other = statistics.get(next(x for x in inputs_of(readers[0]) if x is not value))
        return None if other is None else other.highs[0] * other.margin
    if kinds == ("Mul", "Sigmoid") and result_of(readers[1]) not in readers[0].inputs:
        return None
    return torch.tensor(_FLAT_BELOW[kinds]) if kinds in _FLAT_BELOW else None
