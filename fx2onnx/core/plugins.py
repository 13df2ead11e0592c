"""The hooks by which a model library, such as transformers, takes part in every export."""

import importlib
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Plugin(Protocol):
    """A module with these functions.

    On import it may also add the library's containers to `PYTREE_REGISTRY`, and to `ARGUMENT_FIXUPS`.
    """

    def computed_buffers(self, modules: Mapping[Any, str]) -> dict[str, Any]:
        """By name, the buffers of modules on the meta device that the library computes instead of saving."""

    def verify_generation(self, graph: Any, source: Any, signature: Any) -> int:
        """Compares the tokens that a decoder and its graph generate. Returns how many, if any."""

    def trace_patches(self) -> AbstractContextManager[None]:
        """The changes to the library under which a trace runs."""

    def is_lazy_setup(self, key: Any, value: Any) -> bool:
        """Whether the library stores this in a model on first use, and no result depends on it."""


_TRIGGERS: dict[str, str] = {}


def register_plugin(module: str, once_imported: str) -> None:
    """Has a plugin loaded once the program has imported its library. Until then it has no such model."""
    _TRIGGERS[module] = once_imported


def load_plugins() -> list[Plugin]:
    """The plugins whose libraries are in use, imported."""
    return [
        importlib.import_module(module) for module, library in _TRIGGERS.items() if library in sys.modules
    ]
