"""Calls that have the sizes of a given call, and other values."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fx2onnx.core.pytree import leaves, map_leaves
from fx2onnx.core.signature import Call, Input
from fx2onnx.core.tensors import as_levels, quantization_of
from fx2onnx.verification.calls.roles import Role
from fx2onnx.verification.compare.reference import ReferenceModel

Change = Callable[[torch.Tensor], torch.Tensor]  # of a tensor in float64 or complex128

SHIFTED, SCALED = "{names} {amount:+.6g}", "{names} * {amount:.6g}"  # how such changes are described

_MOST_INPUTS_APART = 3
_MOST_CALLS_PER_TABLE = 32
_CALLS_PER_LARGE_TABLE = 2
_SMALL_COUNT = 4


@dataclass(frozen=True)
class Variant:
    """A call, with the words that describe it in reports and errors."""

    description: str
    call: Call


class OtherValues:
    """Variations of a call's values, within what the role of each input allows."""

    def __init__(self, reference_model: ReferenceModel, roles: Mapping[str, Role]) -> None:
        self._signature, self._roles = reference_model.signature, roles
        self._first = reference_model.source.calls[0]

    def variable_inputs(self, call: Call) -> list[Input]:
        """The inputs whose values may be changed in this call."""
        values = self._values_in(call)
        return [
            entry
            for entry in self._signature.inputs
            if values[entry.name] and not self._roles.get(entry.name, Role()).is_address
        ]

    def set_sizes(self, inputs: Sequence[Input]) -> bool:
        """Whether the values of any of these inputs become sizes."""
        return any(self._roles.get(entry.name, Role()).sets_sizes for entry in inputs)

    def changed(self, call: Call, inputs: Sequence[Input], change: Change) -> Call:
        """The call with each tensor and number of these inputs changed, and rounded to its own type."""

        def vary(path: tuple[Any, ...], leaf: Any) -> Any:
            entry = next((entry for entry in inputs if path[: len(entry.path)] == entry.path), None)
            if entry is None or not _is_variable(leaf):
                return leaf
            return _changed(leaf, change, self._roles.get(entry.name, Role()).rows)

        parameters = self._signature.parameters
        return parameters.unbind(map_leaves(vary, parameters.bind(call)), call)

    def variant(
        self,
        start: Variant,
        inputs: Sequence[Input],
        text: str,
        change: Callable[[float], Change],
        amount: float,
    ) -> Variant:
        """`start` with these inputs changed by `amount`.

        `text` describes the change, with places for the inputs' names and the amount.
        """
        described = text.format(names=" and ".join(entry.name for entry in inputs), amount=amount)
        return Variant(f"{start.description}, {described}", self.changed(start.call, inputs, change(amount)))

    def spread(self) -> Iterator[list[Variant]]:
        """A few calls of other sign and magnitude, to find a condition that the graph has lost."""
        start, inputs = Variant("the example", self._first), self.variable_inputs(self._first)
        values = self._values_in(self._first)
        inputs = [e for e in inputs if torch.as_tensor(values[e.name][0]).is_floating_point()] or inputs
        if not inputs:
            return
        changes = [(SCALED, scale, -1), (SHIFTED, shift, 4), (SHIFTED, shift, -4), (SCALED, scale, 0.01)]
        if not self.set_sizes(inputs):
            changes.append((SCALED, scale, 32))
        for change in changes:
            yield [self.variant(start, inputs, *change)]
        for entry in inputs[:_MOST_INPUTS_APART] if len(inputs) > 1 else ():
            yield from ([self.variant(start, [entry], SHIFTED, shift, amount)] for amount in (4, -4))

    def variations(self) -> Iterator[list[Variant]]:
        """For each thing that the first example leaves untested, calls that would do, best first."""
        values = self._values_in(self._first)
        for entry in self.variable_inputs(self._first):
            role, tensors = self._roles.get(entry.name, Role()), values[entry.name]
            if entry.kind == "number" or role.sets_sizes:
                continue
            if role.rows and not any(x.is_floating_point() or x.dtype == torch.bool for x in tensors):
                yield from self._across_the_table(entry, role.rows, tensors[0].numel())
            elif not any(
                as_levels(x).any() for x in tensors
            ):  # zeros hide every weight that they are multiplied by
                top = 1 if tensors[0].is_floating_point() else _SMALL_COUNT
                call = self.changed(self._first, [entry], _uniform(top))
                yield [Variant(f"{entry.name} at random", call)]

    def _across_the_table(self, entry: Input, rows: int, per_call: int) -> Iterator[list[Variant]]:
        """Calls that index every row of a table, or a sample if that takes too many.

        Each has alternatives with lower bounds, for a model that adds an offset to the indices.
        """
        calls = math.ceil(rows / per_call)
        calls = calls if calls <= _MOST_CALLS_PER_TABLE else _CALLS_PER_LARGE_TABLE
        for part in range(calls):
            yield [
                Variant(
                    f"{entry.name} below {bound}" + (f", part {part + 1}" if calls > 1 else ""),
                    self.changed(self._first, [entry], _indices(bound, part * per_call)),
                )
                for bound in dict.fromkeys((rows, (rows + 1) // 2, (rows + 7) // 8))
            ]

    def _values_in(self, call: Call) -> dict[str, list[Any]]:
        """By input, the tensors and numbers that can be varied. An optional one may have none."""
        found = [pair for pair in leaves(self._signature.parameters.bind(call)) if _is_variable(pair[1])]
        return {
            entry.name: [leaf for path, leaf in found if path[: len(entry.path)] == entry.path]
            for entry in self._signature.inputs
        }


def shift(amount: float) -> Change:
    """A change that adds `amount`."""
    return lambda x: x + amount


def scale(factor: float) -> Change:
    """A change that multiplies by `factor`."""
    return lambda x: x * factor


def _is_variable(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return leaf.layout == torch.strided and leaf.numel() > 0
    return type(leaf) in (bool, int, float)


def _changed(leaf: Any, change: Change, rows: int | None) -> Any:
    if not isinstance(leaf, torch.Tensor):
        as_tensor = torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
        return _changed(as_tensor, change, rows).item()
    if grid := quantization_of(leaf):
        return torch.quantize_per_tensor(_changed(leaf.dequantize(), change, None), *grid, leaf.dtype)
    wide = change(leaf.detach().to("cpu", torch.complex128 if leaf.is_complex() else torch.float64))
    if not (leaf.is_floating_point() or leaf.is_complex()):
        info = None if leaf.dtype == torch.bool else torch.iinfo(leaf.dtype)
        least, most = (info.min, info.max) if info else (0, 1)
        least, most = (0, min(most, rows - 1)) if rows else (least, most)
        wide = wide.nan_to_num(0, 0, 0).round().clamp(float(least), float(most))
    return wide.to(leaf).requires_grad_(leaf.requires_grad)


def _uniform(top: float) -> Change:
    return lambda x: top * torch.rand(x.shape, generator=torch.Generator().manual_seed(0), dtype=x.dtype)


def _indices(bound: int, start: int) -> Change:
    """A stretch of one shuffle of the indices below `bound`. The last and the first come first."""

    def change(x: torch.Tensor) -> torch.Tensor:
        inner = torch.randperm(max(bound - 2, 0), generator=torch.Generator().manual_seed(0)) + 1
        order = torch.cat([torch.tensor([bound - 1, 0]), inner])
        return order[(start + torch.arange(x.numel())) % len(order)].view(x.shape).to(x)

    return change
