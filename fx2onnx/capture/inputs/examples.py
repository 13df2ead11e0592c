"""Works out the graph's inputs from the example calls: whatever differs between them stays variable."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from fx2onnx.capture.inputs.dynamic_shapes import Declared, declare_axes
from fx2onnx.core.equality import Frozen, same_value
from fx2onnx.core.errors import InputError, brief
from fx2onnx.core.pytree import Path, describe_path, flatten_one_level
from fx2onnx.core.signature import Dimension, Input, default_name
from fx2onnx.core.tensors import quantization_of


def find_inputs(
    calls: Sequence[dict[str, Any]],
    declared: Declared,
    dynamic_axes: Mapping[str, Any],
    input_names: Sequence[str],
) -> list[Input]:
    """The graph's inputs. Each of `calls` holds the same parameters by name, and the first is traced."""
    found = [pair for name in calls[0] for pair in _inputs([call[name] for call in calls], (name,), declared)]
    inputs = [entry for entry, _ in found]
    _name(inputs, input_names)
    declare_axes(dynamic_axes, inputs)

    shared: dict[tuple[Any, ...], Dimension] = {}
    for entry, values in found:
        for axis, sizes in _varying_sizes(entry, values):
            dimension = entry.dimensions.get(axis, Dimension("", declared=False))
            dimension = replace(dimension, name=dimension.name or f"{entry.name}_dim{axis}", required=True)
            first = shared.setdefault(sizes, dimension)
            entry.dimensions[axis] = dimension if dimension.declared else replace(first, declared=False)
        for axis, dimension in entry.dimensions.items():
            entry.dimensions[axis] = replace(dimension, name=dimension.name or f"{entry.name}_dim{axis}")
    return inputs


def _inputs(values: list[Any], path: Path, declared: Declared) -> Iterator[tuple[Input, list[Any]]]:
    def entry(kind: Any, example: Any, **more: Any) -> tuple[Input, list[Any]]:
        dimensions = dict(declared.get(path, {}))
        if kind != "number" and example.is_quantized and (kind != "tensor" or not quantization_of(example)):
            raise InputError(
                f"{describe_path(path)} is quantized by channel, optional or in a list of varying length. "
                "Pass it dequantized, and quantize it in the model."
            )
        return Input(default_name(path, is_input=True), path, kind, example, dimensions, **more), values

    first, present = values[0], [value for value in values if value is not None]
    if present and all(isinstance(value, torch.Tensor) for value in present):
        _require_alike(present, path)
        yield entry("tensor" if len(present) == len(values) else "optional", present[0])
    elif all(isinstance(value, (int, float)) and not isinstance(value, enum.Enum) for value in values):
        if path in declared or not all(same_value(first, value) for value in values):
            kinds = {next(kind for kind in (bool, int, float) if isinstance(value, kind)) for value in values}
            yield entry("number", next(kind for kind in (float, int, bool) if kind in kinds)(first))
    elif (
        all(isinstance(value, (list, tuple)) for value in values)
        and len({len(value) for value in values}) > 1
    ):
        elements = [element for value in values for element in value]
        if not all(isinstance(element, torch.Tensor) for element in elements):
            _refuse(path, "in length, and holds more than tensors")
        _require_alike(elements, path)
        containers = frozenset(list if isinstance(value, list) else tuple for value in values)
        yield entry("sequence", elements[0], containers=containers)
    elif (container := flatten_one_level(first)) is not None:
        others = [flatten_one_level(value) for value in values]
        is_alike = all(type(value) is type(first) for value in values) or isinstance(first, (list, tuple))
        if not is_alike or any(o is None or o.items.keys() != container.items.keys() for o in others):
            _refuse(path, "in structure")
        for key in container.items:
            yield from _inputs([other.items[key] for other in others if other], (*path, key), declared)
    elif not all(Frozen(first) == Frozen(value) for value in values[1:] if value is not first):
        _refuse(path, f"({brief(' and '.join(dict.fromkeys(type(v).__name__ for v in values)))})")


def _varying_sizes(entry: Input, values: list[Any]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The axes whose size differs between the examples, each with its sizes."""
    if entry.kind == "number":
        return
    for axis in range(entry.example.ndim):
        if entry.kind == "sequence":
            sizes = tuple(element.shape[axis] for value in values for element in value)
        else:
            sizes = tuple(None if value is None else value.shape[axis] for value in values)
        # An optional tensor seen once says nothing of which of its sizes vary.
        is_unknown = entry.kind == "optional" and len(sizes) - sizes.count(None) == 1
        if len(set(sizes) - {None}) > 1:
            yield axis, (*sizes, entry.name) if entry.kind == "sequence" else sizes
        elif is_unknown and axis not in entry.dimensions:
            entry.dimensions[axis] = Dimension("", required=False, declared=False)


def _require_alike(tensors: list[torch.Tensor], path: Path) -> None:
    if len({(tensor.dtype, tensor.ndim) for tensor in tensors}) > 1:
        _refuse(path, "in dtype or rank")
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        raise InputError(f"{describe_path(path)} is sparse or nested. Pass a plain dense tensor.")
    if len(set(map(quantization_of, tensors))) > 1:
        _refuse(path, "in scale or zero point")


def _refuse(path: Path, how: str) -> NoReturn:
    raise InputError(
        f"{describe_path(path)} differs between the examples {how}, which one graph cannot express. "
        "Make it alike in all of them, or export one graph for each."
    )


def _name(inputs: list[Input], names: Sequence[str]) -> None:
    if len(names) > len(inputs):
        raise InputError(
            f"There are {len(names)} input_names for {len(inputs)} inputs. Give at most one each."
        )
    taken = set(names)
    for entry, name in zip(inputs, names):
        entry.name = name
    for entry in inputs[len(names) :]:
        while entry.name in taken:
            entry.name += "_"
        taken.add(entry.name)
