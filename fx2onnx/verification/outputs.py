"""Judges one output of the graph on one call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from fx2onnx.verification.comparison import describe_difference, largest_error
from fx2onnx.verification.lineage import Lineage, lineage_of_outputs
from fx2onnx.verification.reference import Reference


@dataclass(frozen=True)
class GraphOutput:
    index: int
    name: str
    declared_shape: ir.Shape | None
    lineage: Lineage

    def is_random(self, reference: Reference) -> bool:
        return self.lineage.is_random and reference.drew_random_numbers

    def largest_error(self, result: Any, reference: Reference) -> float:
        return max(map(largest_error, _tensors(result), self._expected(reference, result)), default=0.0)

    def difference(
        self,
        result: Any,
        reference: Reference,
        sizes: Mapping[str, int],
        neighbours: Callable[[], list[Reference]],
    ) -> str | None:
        """What is wrong with `result`, if anything. `neighbours` runs eager on nudged inputs."""
        actuals, expecteds = _tensors(result), self._expected(reference, result)
        if len(actuals) != len(expecteds):
            return f"is {len(actuals)} tensor(s), where PyTorch gives {len(expecteds)}"
        is_random, tolerance = self.is_random(reference), self.lineage.tolerance
        for position, (actual, expected) in enumerate(zip(actuals, expecteds)):
            if fault := self._type_difference(actual, expected, sizes, is_random):
                return fault
            if is_random or not describe_difference(actual, expected, tolerance):
                continue
            nearby = [t for near in neighbours() for t in self._expected(near, result)[position:][:1]]
            nearby = [tensor for tensor in nearby if tensor.shape == expected.shape]
            if fault := describe_difference(actual, expected, tolerance, nearby):
                return f"differs {fault}"
        return None

    def _expected(self, reference: Reference, result: Any) -> list[torch.Tensor]:
        output = reference.outputs[self.index]
        if isinstance(output, int | float) and isinstance(result, torch.Tensor):
            # A Python number has no width, so it takes the result's.
            fits = result.is_floating_point() or not isinstance(output, float)
            return [torch.tensor(output, dtype=result.dtype if fits else None)]
        return _tensors(output)

    def _type_difference(
        self, actual: torch.Tensor, expected: torch.Tensor, sizes: Mapping[str, int], is_random: bool
    ) -> str | None:
        if actual.dtype != expected.dtype:
            return f"is {actual.dtype}, where PyTorch gives {expected.dtype}"
        promised: list[int | None] = [None] * actual.ndim
        if self.declared_shape is not None:
            promised = [n if isinstance(n, int) else sizes.get(n.value or "") for n in self.declared_shape]
        # How many elements a random mask selects is itself random.
        by_chance = is_random and None in promised and actual.ndim == expected.ndim
        if actual.shape != expected.shape and not by_chance:
            return f"has the shape {list(actual.shape)}, where PyTorch gives {list(expected.shape)}"
        for shape in (actual.shape, expected.shape):
            if len(promised) != len(shape) or any(n not in (None, true) for n, true in zip(promised, shape)):
                return f"has the shape {list(shape)}, but is declared as {self.declared_shape}"
        return None


def outputs_of(graph: ir.Graph) -> list[GraphOutput]:
    pairs = enumerate(zip(graph.outputs, lineage_of_outputs(graph)))
    return [GraphOutput(index, value.name or "", value.shape, lineage) for index, (value, lineage) in pairs]


def _tensors(output: Any) -> list[torch.Tensor]:
    """A tensor or a sequence of them, in the graph's form."""
    if output is None:
        return []
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in _tensors(item)]
    tensor = torch.as_tensor(output).cpu().resolve_conj()
    return [torch.view_as_real(tensor) if tensor.is_complex() else tensor]
