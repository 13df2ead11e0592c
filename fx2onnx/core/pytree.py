"""Takes nested Python values apart into their leaves, and puts them together again."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils import _pytree as pytree

Path: TypeAlias = tuple[Any, ...]


class Container(NamedTuple):
    """A value's items by key, and how to make its like from other items in the same order."""

    items: Mapping[Any, Any]
    rebuild: Callable[[Sequence[Any]], Any]
    # Where `dynamic_shapes` need not mirror the value: from its entry to one part for each item.
    spread: Callable[[Any], Any] | None = None


class NamedKey(str):
    """The key of an item that has a customary name in graphs, whatever leads to it."""

    input_name: str
    output_name: str


# For classes, and their subclasses, that the general rules below would take apart wrongly.
PYTREE_REGISTRY: dict[type, Callable[[Any], Container]] = {}

_ATOMS = (
    torch.Tensor,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    torch.SymInt,
    torch.SymFloat,
    torch.SymBool,
)
_DEEPEST_TENSOR_IN_AN_OBJECT = 6


def flatten_one_level(value: Any) -> Container | None:
    """The value's items, or None for a leaf. An object that holds tensors is never a leaf."""
    kind = type(value)
    if isinstance(value, _ATOMS) or hasattr(kind, "is_traced"):
        return None
    if opener := next((PYTREE_REGISTRY[base] for base in kind.__mro__ if base in PYTREE_REGISTRY), None):
        return opener(value)
    if isinstance(value, (tuple, list)):
        return _open_sequence(value)
    if kind is not dict and kind in pytree.SUPPORTED_NODES:
        return _open_registered(value)
    if isinstance(value, MutableMapping):
        return Container(value, lambda items: _copy_with(value, value, items, kind.__setitem__))
    if isinstance(value, Mapping):
        return Container(value, lambda items: dict(zip(value, items)))
    if dataclasses.is_dataclass(kind):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif _holds_tensors(value, _DEEPEST_TENSOR_IN_AN_OBJECT):
        fields = vars(value)
    else:
        return None
    return Container(fields, lambda items: _copy_with(value, fields, items, object.__setattr__))


def leaves(
    value: Any, path: Path = (), is_leaf: Callable[[Path], bool] = lambda path: False
) -> Iterator[tuple[Path, Any]]:
    """Each leaf with the keys that lead to it, in order."""
    container = None if is_leaf(path) else flatten_one_level(value)
    if container is None:
        yield path, value
    else:
        for key, item in container.items.items():
            yield from leaves(item, (*path, key), is_leaf)


def map_leaves(
    function: Callable[[Path, Any], Any],
    value: Any,
    path: Path = (),
    is_leaf: Callable[[Path], bool] = lambda path: False,
) -> Any:
    """A copy with each leaf replaced by `function(path, leaf)`."""
    container = None if is_leaf(path) else flatten_one_level(value)
    if container is None:
        return function(path, value)
    return container.rebuild(
        [map_leaves(function, v, (*path, k), is_leaf) for k, v in container.items.items()]
    )


def describe_path(path: Path) -> str:
    """A path as Python spells it, such as `boxes[0]['scores']`."""
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def _open_sequence(value: tuple[Any, ...] | list[Any]) -> Container:
    kind: Any = type(value)
    if hasattr(kind, "_fields") and hasattr(kind, "_make"):
        return Container(dict(zip(kind._fields, value)), kind._make)
    names = getattr(kind, "__match_args__", None)  # torch.return_types
    return Container(dict(zip(names, value) if names else enumerate(value)), kind)


def _open_registered(value: Any) -> Container:
    node = pytree.SUPPORTED_NODES[type(value)]
    children, context = node.flatten_fn(value)
    keys: Any = range(len(children))
    if node.flatten_with_keys_fn is not None:
        entries: list[Any] = [entry for entry, _ in node.flatten_with_keys_fn(value)[0]]
        keys = [getattr(entry, dataclasses.fields(entry)[0].name) for entry in entries]
    return Container(dict(zip(keys, children)), lambda items: node.unflatten_fn(items, context))


def _copy_with(
    original: Any, keys: Any, items: Sequence[Any], assign: Callable[[Any, Any, Any], None]
) -> Any:
    duplicate = copy.copy(original)
    for key, item in zip(keys, items):
        assign(duplicate, key, item)
    return duplicate


def _holds_tensors(value: Any, depth: int) -> bool:
    if isinstance(value, _ATOMS) or depth == 0:
        return isinstance(value, torch.Tensor)
    if callable(value) or isinstance(value, ModuleType):  # a module's tensors are weights
        return False
    inside = value if isinstance(value, (tuple, list, Mapping)) else getattr(value, "__dict__", ())
    return any(
        _holds_tensors(item, depth - 1)
        for item in (inside.values() if isinstance(inside, Mapping) else inside)
    )


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Maps over an operator's arguments or results. Lists become tuples, so that the result can be a key."""
    if isinstance(value, (tuple, list)):
        return tuple([map_nested(function, item) for item in value])
    return function(value)


def flattened(value: Any) -> Iterator[Any]:
    """The leaves of nested tuples and lists, such as an operator's arguments."""
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from flattened(item)
    else:
        yield value
