"""The callable that the backend returns for one of Dynamo's graphs."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fx2onnx.core.errors import ExportError, SaveError
from fx2onnx.integrations.torch_compile.aot import size_name, version_of
from fx2onnx.integrations.torch_compile.exported_partition import ExportedPartition
from fx2onnx.integrations.torch_compile.partition import partition
from fx2onnx.integrations.torch_compile.settings import Settings

_MOST_STATIC_EXPORTS = 16
_exporting = threading.RLock()  # a trace changes settings of the whole process


class CompiledGraph:
    """One of Dynamo's graphs, exported at its first call, which brings real tensors and their layouts.

    One export serves all sizes, unless an operator needs static sizes: then each set of sizes gets its own.
    """

    def __init__(self, module: fx.GraphModule, weights: Sequence[int], settings: Settings) -> None:
        self._module, self._settings, self._part = module, settings, partition(module)
        placeholders = module.graph.find_nodes(op="placeholder")
        self._positions = [placeholders.index(node) for node in self._part.inputs]
        self._frozen = [i for i in self._positions if settings.freeze and i in weights]
        self._frozen_nodes = [placeholders[i] for i in self._frozen]
        self._versions: list[Any] = []
        self._frozen_tensors: list[torch.Tensor] = []
        self._is_dynamic = any(map(_is_variable, self._part.inputs))
        self._exports: dict[Any, ExportedPartition] = {}

    def __call__(self, *args: Any) -> Any:
        if not self._part.computed:
            return self._part.finish.forward(*args)
        if self._frozen:
            self._invalidate_if_changed([args[position] for position in self._frozen])
        values = [args[position] for position in self._positions]
        return self._part.finish.forward(*args, *self._export_for(values)(values))

    def _invalidate_if_changed(self, weights: list[torch.Tensor]) -> None:
        if (versions := list(map(version_of, weights))) != self._versions:
            # The weights are kept alive, so that no other tensor can reuse the address of one.
            self._versions, self._frozen_tensors, self._exports = versions, [w.detach() for w in weights], {}

    def _export_for(self, values: Sequence[Any]) -> ExportedPartition:
        key = None if self._is_dynamic else _sizes_of(values)
        if (exported := self._exports.get(key)) is not None:
            return exported
        frozen = dict(zip(self._frozen_nodes, self._frozen_tensors))
        with _exporting:
            try:
                exported = ExportedPartition(
                    self._module, self._part, values, frozen, self._is_dynamic, self._settings
                )
            except ExportError as error:
                if not self._is_dynamic or isinstance(error, SaveError):
                    raise
        if exported is None:
            self._is_dynamic = False
            return self._export_for(values)
        if len(self._exports) == _MOST_STATIC_EXPORTS:
            del self._exports[next(iter(self._exports))]
        self._exports[key] = exported
        return exported


def _is_variable(placeholder: fx.Node) -> bool:
    traced = placeholder.meta.get("val")
    return any(map(size_name, traced.shape)) if isinstance(traced, torch.Tensor) else True


def _sizes_of(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(value.shape if isinstance(value, torch.Tensor) else repr(value) for value in values)
