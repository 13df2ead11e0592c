"""Which other sizes to try, and calls that have them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from fx2onnx.core.pytree import Path, leaves, map_leaves
from fx2onnx.core.signature import Call, Input
from fx2onnx.verification.calls.conditions import Conditions
from fx2onnx.verification.compare.reference import ReferenceModel
from fx2onnx.verification.compare.variation import resized

Sizes = dict[str, int]  # of the dynamic dimensions and the integer inputs, by name

# A condition on a size beyond these is not worth the memory it would take to reach.
_LONGEST_AXIS = 4100
_MOST_ELEMENTS = 1 << 22
_MOST_ELEMENTS_INSIDE = 1 << 25
_MOST_GROWTH = 8  # of an example that is large already


class OtherSizes:
    """Variations of the first example's dynamic sizes and integer inputs."""

    def __init__(self, reference_model: ReferenceModel, *, trusts_names: bool = True) -> None:
        """With `trusts_names`, dimensions that the user named apart must work apart."""
        self._parameters, self._first = reference_model.signature.parameters, reference_model.source.calls[0]
        self._conditions = (
            Conditions(reference_model.conversion.captured) if reference_model.conversion else None
        )
        self._arguments = self._parameters.bind(self._first)
        self._inputs: dict[Path, Input] = {}
        self._axes: dict[str, dict[int, str]] = {}  # by input, the dimension of each axis that is varied
        self._dimensions: list[str] = []
        self._trusts_names = trusts_names
        self._mergeable: dict[str, Path] = {}  # dimensions that may be exported as one, each with its input
        self._allowed: dict[str, range] = {}
        self.example: Sizes = {}
        values = list(leaves(self._arguments))
        for entry in reference_model.signature.inputs:
            self._add(entry, {path: value for path, value in values if path[: len(entry.path)] == entry.path})

    def variations(self) -> Iterator[list[Sizes]]:
        """For each thing to check, sizes that would do, best first. The model may reject some."""
        for name in self._dimensions:
            size, least = self.example[name], self._allowed[name].start
            yield self._changing({name: least})
            yield self._changing(*({name: other} for other in (size + 1, 2 * size, size + 2, size - 1)))
        # Sizes may have to move together, and sizes that stay equal hide a graph that confuses them.
        sizes = {name: self.example[name] for name in self._dimensions}
        yield self._changing(
            {name: size + 2 + index for index, (name, size) in enumerate(sizes.items())},
            {name: size + 1 for name, size in sizes.items()},
            {name: 2 * size for name, size in sizes.items()},
        )
        yield self._changing({name: self._allowed[name].start for name in sizes})
        for name, allowed in self._allowed.items():
            if self._conditions and allowed:
                for size in self._conditions.boundaries(self.example, name, allowed):
                    yield self._changing({name: size})

    def is_affordable(self, sizes: Sizes) -> bool:
        """Whether the graph's largest tensor stays small enough at these sizes."""
        if self._conditions is None:
            return True
        largest = self._conditions.largest_tensor
        return largest(sizes) <= max(_MOST_ELEMENTS_INSIDE, _MOST_GROWTH * largest(self.example))

    def may_be_refused(self, sizes: Sizes) -> bool:
        """Whether any failure of the graph is expected at these sizes.

        That holds if they fail a run-time check, since another node may fail before the check, and if they
        split dimensions that may have been exported as one, as may a dimension and a data-dependent size.
        """
        conditions = self._conditions
        if conditions and (conditions.fail_a_check(sizes) or conditions.may_broadcast_to_the_data(sizes)):
            return True
        return bool(self._split_dimensions(sizes))

    def may_broadcast(self, sizes: Sizes) -> bool:
        """Whether eager may broadcast one size to another where the graph takes the two for equal."""
        return any(sizes[name] == 1 for name in self._split_dimensions(sizes))

    def call_with(self, sizes: Sizes) -> Call:
        """The first example, cropped or tiled to these sizes."""
        generator = torch.Generator().manual_seed(0)

        def vary(path: Path, value: Any) -> Any:
            if (entry := self._inputs.get(path)) is None:
                return value
            if entry.kind == "number":
                return sizes[entry.name]
            changed = {axis: sizes[name] for axis, name in self._axes[entry.name].items()}
            return resized(value, [changed.get(axis, n) for axis, n in enumerate(value.shape)], generator)

        return self._parameters.unbind(map_leaves(vary, self._arguments), self._first)

    def _split_dimensions(self, sizes: Sizes) -> set[str]:
        """The mergeable dimensions that differ from another input's, though equal in the example."""
        return {
            m
            for (m, x), (n, y) in itertools.permutations(self._mergeable.items(), 2)
            if x != y and self.example[m] == self.example[n] and sizes[m] != sizes[n]
        }

    def _add(self, entry: Input, values: dict[Path, Any]) -> None:
        """Records the sizes of one input that can be varied. `values` are the input's leaves.

        In a list, only the axes on which all tensors agree are varied.
        """
        value = next(iter(values.values()), None)
        if entry.kind == "number" and type(value) is int:
            self._inputs[entry.path], self.example[entry.name] = entry, value
            self._allowed[entry.name] = range(value - _LONGEST_AXIS, value + _LONGEST_AXIS)
        if not isinstance(value, torch.Tensor):
            return
        self._inputs |= dict.fromkeys(values, entry)
        self._axes[entry.name] = {}
        for axis, dimension in entry.dimensions.items():
            name, size = dimension.name, value.shape[axis]
            if any(other.shape[axis] != size for other in values.values()):
                continue
            self._axes[entry.name][axis] = name
            per_step = math.prod(n or 1 for other, n in enumerate(value.shape) if other != axis)
            affordable = max(2 * size + 2, min(_LONGEST_AXIS, _MOST_ELEMENTS // per_step))
            most = affordable if dimension.most is None else min(affordable, dimension.most)
            if name not in self.example:
                self._dimensions.append(name)
            if not (dimension.declared and self._trusts_names):
                self._mergeable[name] = entry.path
            known = self._allowed.get(name, range(1, most + 1))
            self.example[name] = size
            self._allowed[name] = range(max(known.start, dimension.least), min(known.stop, most + 1))

    def _changing(self, *changes: Sizes) -> list[Sizes]:
        return [
            self.example | change
            for change in changes
            if all(size in self._allowed[name] for name, size in change.items())
        ]
