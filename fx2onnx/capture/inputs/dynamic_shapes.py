"""Reads `dynamic_shapes` and `dynamic_axes`, in all their spellings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.export import Dim
from torch.export.dynamic_shapes import _DimHint, _DimHintType

from fx2onnx.core.errors import InputError, brief
from fx2onnx.core.pytree import Path, describe_path, flatten_one_level, leaves
from fx2onnx.core.signature import Dimension, Input, Parameters

# For each tensor its dynamic axes, and for each variable number no axes. A nameless dimension is named later.
Declared: TypeAlias = dict[Path, dict[int, Dimension]]

_AUTO = Dimension("", required=False, declared=False)


def declared_by_shapes(spec: Any, parameters: Parameters, arguments: dict[str, Any]) -> Declared:
    """The dynamic axes and variable numbers that `dynamic_shapes` declares, by path."""
    if spec is None:
        return {}
    if isinstance(spec, str):
        if spec != "auto":
            raise InputError(
                f'dynamic_shapes cannot be {spec!r}. Give "auto", or an entry for each argument.'
            )
        tensors = ((path, leaf) for path, leaf in leaves(arguments) if isinstance(leaf, torch.Tensor))
        return {path: dict.fromkeys(range(tensor.ndim), _AUTO) for path, tensor in tensors}
    by_name = _by_name(spec, parameters, arguments)
    return {
        path: axes for name, part in by_name.items() for path, axes in _walk(part, arguments[name], (name,))
    }


def declare_axes(dynamic_axes: Mapping[str, Any], inputs: Sequence[Input]) -> None:
    """Applies the entries of `dynamic_axes` that name inputs."""
    for entry in inputs:
        if (axes := dynamic_axes.get(entry.name)) is not None and isinstance(entry.example, torch.Tensor):
            named = axes if isinstance(axes, Mapping) else dict.fromkeys(axes, Dim.DYNAMIC)
            entry.dimensions |= _axes(named, entry.example, (entry.name,))


def _by_name(spec: Any, parameters: Parameters, arguments: dict[str, Any]) -> Mapping[str, Any]:
    if isinstance(spec, Mapping):
        if parameters.star_kwargs in spec and parameters.star_kwargs not in arguments:
            spec = {**spec, **(spec[parameters.star_kwargs] or {})}
            del spec[parameters.star_kwargs]
        for name in spec:
            if name not in arguments and (spec[name] is not None or name not in parameters.names):
                raise InputError(
                    f"dynamic_shapes names {name!r}, which is not among {brief(list(arguments))}. "
                    "Use the names of the model's parameters, or a tuple in their order."
                )
        return {name: part for name, part in spec.items() if name in arguments}
    if not isinstance(spec, (tuple, list)):
        raise InputError(f"dynamic_shapes must be a dict or a tuple, not {type(spec).__name__}.")
    parts, rest = list(spec), arguments.get(parameters.star_args or "")
    if rest is not None and len(parts) == len(arguments) - 1 + len(rest):
        first = list(arguments).index(parameters.star_args or "")
        if len(rest) > 1 or not isinstance(rest[0], torch.Tensor) or not _holds_axes(parts[first]):
            parts[first : first + len(rest)] = [parts[first : first + len(rest)]]
    if len(parts) != len(arguments):
        raise InputError(
            f"dynamic_shapes has {len(spec)} entries for {len(arguments)} arguments. "
            "Give one for each, with None for those that are static."
        )
    return dict(zip(arguments, parts))


def _holds_axes(spec: Any) -> bool:
    """Whether this is a tuple around a tensor's entry, and not the entry itself."""
    return isinstance(spec, (tuple, list)) and any(isinstance(part, (Mapping, tuple, list)) for part in spec)


def _walk(spec: Any, value: Any, path: Path) -> Iterator[tuple[Path, dict[int, Dimension]]]:
    if spec is None:
        return
    if isinstance(value, torch.Tensor):
        yield path, _axes(spec, value, path)
    elif (container := flatten_one_level(value)) is not None:
        spec = container.spread(spec) if container.spread else spec
        for key, part in _matched(spec, container.items, path):
            yield from _walk(part, container.items[key], (*path, key))
    elif isinstance(value, (int, float)) and not isinstance(spec, (Mapping, tuple, list)):
        if _dimension(spec, None, path):
            yield path, {}
    elif spec not in ({}, (), []) and value is not None:
        raise InputError(
            f"dynamic_shapes has axes for {describe_path(path)}, which is no tensor. Give None for it."
        )


def _matched(spec: Any, items: Mapping[Any, Any], path: Path) -> Iterator[tuple[Any, Any]]:
    parts = container.items if (container := flatten_one_level(spec)) else None
    if parts is not None and isinstance(spec, (tuple, list)) and len(parts) == len(items):
        return zip(items, parts.values())
    if parts is not None and not isinstance(spec, (tuple, list)) and parts.keys() <= items.keys():
        return iter(parts.items())
    raise InputError(
        f"The dynamic_shapes entry for {describe_path(path)} does not mirror it. "
        f"Give one part for each of its items: {brief(list(items))}."
    )


def _axes(spec: Any, tensor: torch.Tensor, path: Path) -> dict[int, Dimension]:
    if isinstance(spec, (tuple, list)) and len(spec) == tensor.ndim:
        spec = dict(enumerate(spec))
    if not isinstance(spec, Mapping) or not all(a in range(-tensor.ndim, tensor.ndim) for a in spec):
        raise InputError(
            f"{brief(spec)} does not describe the axes of {describe_path(path)}, which has {tensor.ndim}. "
            'Write, for example, {0: "batch"}.'
        )
    found = {axis % tensor.ndim: _dimension(part, tensor.shape[axis], path) for axis, part in spec.items()}
    return {axis: dimension for axis, dimension in sorted(found.items()) if dimension}


def _dimension(spec: Any, size: int | None, path: Path) -> Dimension | None:
    if spec is None or (isinstance(spec, int) and size in (spec, None)):
        return None
    if isinstance(spec, (str, Dimension)):
        return Dimension(spec) if isinstance(spec, str) else spec
    if isinstance(spec, _DimHint):
        if spec.type == _DimHintType.STATIC:
            return None
        dimension = Dimension("", spec.type == _DimHintType.DYNAMIC, False, spec.min or 0, spec.max)
    elif isinstance(spec, Dim) and spec.min == spec.max:
        return None
    elif isinstance(spec, Dim):
        dimension = Dimension(
            spec.__name__, least=spec.min, most=spec.max if isinstance(spec.max, int) else None
        )
    else:
        raise InputError(
            f"{brief(repr(spec))} cannot describe a size of {describe_path(path)}. Use a name, a Dim or None."
        )
    if size is not None and not dimension.least <= size <= (
        size if dimension.most is None else dimension.most
    ):
        raise InputError(
            f"{describe_path(path)} has size {size}, outside the range of {spec}. Widen the range."
        )
    return dimension
