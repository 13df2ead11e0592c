"""A graph under test, and which of its inputs and outputs are which of the model's."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import onnx_ir as ir
import torch

from fx2onnx.runtime.probe import visible_values
from fx2onnx.verification.compare.tolerances import ErrorBudgets, is_discontinuous

_CHOOSING_OPERATORS = ("ArgMax", "ArgMin", "TopK")


@dataclass(frozen=True)
class GraphUnderTest:
    """An ONNX model, with its inputs and outputs matched to the PyTorch model's."""

    model: ir.Model
    inputs: dict[str, ir.Value]  # by the name that our export gives the input
    outputs: dict[int, ir.Value]  # by the position that our export gives the output

    @classmethod
    def of(cls, model: ir.Model) -> Self:
        """Wraps a graph that we exported, whose inputs and outputs need no matching."""
        inputs = {value.name or "": value for value in model.graph.inputs}
        return cls(model, inputs, dict(enumerate(model.graph.outputs)))

    @functools.cached_property
    def error_budgets(self) -> ErrorBudgets:
        """The error budget of each value."""
        return ErrorBudgets(self.model.graph)

    @functools.cached_property
    def around_discontinuities(self) -> list[ir.Value]:
        """What the graph's comparisons, roundings and rankings read, and the indices that they choose."""
        nodes = [node for node in self.model.graph if is_discontinuous(node)]
        values = {value for node in nodes for value in node.inputs}
        values |= {node.outputs[-1] for node in nodes if node.op_type in _CHOOSING_OPERATORS}
        return [value for value in visible_values(self.model.graph) if value in values]

    def given(self, feeds: Mapping[str, Any]) -> dict[ir.Value, Any]:
        """The feeds by the graph's input values, from feeds by our names."""
        return {value: feeds.get(name) for name, value in self.inputs.items()}

    def named_sizes(self, feeds: Mapping[str, Any]) -> dict[str, int]:
        """The size that each named input dimension has in these feeds."""
        return {n.value: size for _, n, size in self._sizes(feeds) if not isinstance(n, int) and n.value}

    def fixed_otherwise(self, feeds: Mapping[str, Any]) -> ir.Value | None:
        """An input whose declared shape rules out this call."""
        return next((x for x, n, size in self._sizes(feeds) if isinstance(n, int) and 0 <= n != size), None)

    def _sizes(self, feeds: Mapping[str, Any]) -> list[tuple[ir.Value, int | ir.SymbolicDim, int]]:
        return [
            (value, declared, size)
            for value, feed in self.given(feeds).items()
            if isinstance(feed, torch.Tensor)
            for declared, size in zip(value.shape or (), feed.shape)
        ]
