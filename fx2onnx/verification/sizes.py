"""Which other sizes to try, and calls that have them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from fx2onnx.signature import Call, Input
from fx2onnx.structure import Path, leaves, map_leaves
from fx2onnx.verification.conditions import Conditions
from fx2onnx.verification.reference import Original
from fx2onnx.verification.variation import resized

Sizes = dict[str, int]  # of the dynamic dimensions and the integer inputs, by name

# A condition on a size beyond these is not worth the memory it would take to reach.
_LONGEST_AXIS = 4100
_MOST_ELEMENTS = 1 << 22
_MOST_ELEMENTS_INSIDE = 1 << 25
_MOST_GROWTH = 8  # of an example that is large already


class OtherSizes:
    """Variations on the first example."""

    def __init__(self, original: Original) -> None:
        self._parameters, self._first = original.signature.parameters, original.source.calls[0]
        self._conditions = Conditions(original.conversion.captured) if original.conversion else None
        self._arguments = self._parameters.bind(self._first)
        self._inputs: dict[Path, Input] = {}
        self._dimensions: list[str] = []
        self._owners: dict[str, Path] = {}  # of each dimension, an input that has it
        self._nameless: dict[str, Path] = {}  # those of them that the user did not name
        self._allowed: dict[str, range] = {}
        self.example: Sizes = {}
        values = dict(leaves(self._arguments))
        for entry in original.signature.inputs:
            self._add(entry, values.get(entry.path))

    def trials(self) -> Iterator[list[Sizes]]:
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
        if self._conditions is None:
            return True
        largest = self._conditions.largest_tensor
        return largest(sizes) <= max(_MOST_ELEMENTS_INSIDE, _MOST_GROWTH * largest(self.example))

    def may_be_refused(self, sizes: Sizes, *, named_too: bool = False) -> bool:
        """Where the graph's own check fails, another node may fail before it.

        And two inputs' sizes that are equal in the example may be exported as one, if the user never named
        them. With `named_too` any two count, since an operator that broadcasts them takes them for equal.
        """
        owners = self._owners if named_too else self._nameless
        return (self._conditions is not None and self._conditions.fail_a_check(sizes)) or any(
            x != y and self.example[m] == self.example[n] and sizes[m] != sizes[n]
            for (m, x), (n, y) in itertools.combinations(owners.items(), 2)
        )

    def call_with(self, sizes: Sizes) -> Call:
        generator = torch.Generator().manual_seed(0)

        def vary(path: Path, value: Any) -> Any:
            if (entry := self._inputs.get(path)) is None:
                return value
            if entry.kind == "number":
                return sizes[entry.name]
            changed = {axis: sizes[dimension.name] for axis, dimension in entry.dimensions.items()}
            return resized(value, [changed.get(axis, n) for axis, n in enumerate(value.shape)], generator)

        return self._parameters.unbind(map_leaves(vary, self._arguments), self._first)

    def _add(self, entry: Input, value: Any) -> None:
        if entry.kind == "number" and type(value) is int:
            self._inputs[entry.path], self.example[entry.name] = entry, value
            self._allowed[entry.name] = range(value - _LONGEST_AXIS, value + _LONGEST_AXIS)
        if not isinstance(value, torch.Tensor):
            return
        self._inputs[entry.path] = entry
        for axis, dimension in entry.dimensions.items():
            name, size = dimension.name, value.shape[axis]
            per_step = math.prod(n or 1 for other, n in enumerate(value.shape) if other != axis)
            affordable = max(2 * size + 2, min(_LONGEST_AXIS, _MOST_ELEMENTS // per_step))
            most = affordable if dimension.most is None else min(affordable, dimension.most)
            if name not in self.example:
                self._dimensions.append(name)
            self._owners[name] = entry.path
            if not dimension.declared:
                self._nameless[name] = entry.path
            known = self._allowed.get(name, range(1, most + 1))
            self.example[name] = size
            self._allowed[name] = range(max(known.start, dimension.least), min(known.stop, most + 1))

    def _changing(self, *changes: Sizes) -> list[Sizes]:
        return [
            self.example | change
            for change in changes
            if all(size in self._allowed[name] for name, size in change.items())
        ]
