"""State that a model keeps in attributes of its modules, as RecurrentGemma does, moved onto its cache."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn


class Attribute(NamedTuple):
    """A plain attribute of a module."""

    module: str
    name: str


def tensor_attributes(model: nn.Module) -> dict[Attribute, Tensor]:
    """The tensors that the modules hold as neither parameters nor buffers."""
    return {
        Attribute(path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }


def store(cache: Any, tensors: Mapping[Attribute, Tensor]) -> None:
    """Gives the cache an attribute of each name, which holds the tensors by their module's path."""
    for attribute, tensor in tensors.items():
        vars(cache).setdefault(attribute.name, {})[attribute.module] = tensor


@contextmanager
def lent_to_modules(model: nn.Module, cache: Any, attributes: tuple[Attribute, ...]) -> Iterator[None]:
    """Has the modules hold what `store` put in the cache. After the block, the cache has what they left."""
    owners = {attribute: model.get_submodule(attribute.module) for attribute in attributes}
    try:
        for (path, name), owner in owners.items():
            setattr(owner, name, getattr(cache, name)[path])
        yield
        store(cache, {attribute: getattr(owner, attribute.name) for attribute, owner in owners.items()})
    finally:
        for attribute, owner in owners.items():
            setattr(owner, attribute.name, None)
