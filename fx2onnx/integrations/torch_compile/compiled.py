"""One of Dynamo's graphs. It is exported at its first call, which brings real tensors and their layouts."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fx2onnx.core.errors import ExportError, SaveError
from fx2onnx.integrations.torch_compile.aot import size_name, version_of
from fx2onnx.integrations.torch_compile.kernel import Kernel
from fx2onnx.integrations.torch_compile.partition import partition
from fx2onnx.integrations.torch_compile.settings import Settings

_MOST_STATIC_KERNELS = 16
_exporting = threading.RLock()  # a trace changes settings of the whole process


class CompiledGraph:
    """One kernel serves all sizes. Only if an operator needs its sizes fixed is there one for each."""

    def __init__(self, module: fx.GraphModule, weights: Sequence[int], settings: Settings) -> None:
        self._module, self._settings, self._part = module, settings, partition(module)
        placeholders = module.graph.find_nodes(op="placeholder")
        self._positions = [placeholders.index(node) for node in self._part.inputs]
        self._frozen = [i for i in self._positions if settings.freeze and i in weights]
        self._frozen_nodes = [placeholders[i] for i in self._frozen]
        self._versions: list[Any] = []
        self._frozen_tensors: list[torch.Tensor] = []
        self._is_dynamic = any(map(_is_variable, self._part.inputs))
        self._kernels: dict[Any, Kernel] = {}

    def __call__(self, *args: Any) -> Any:
        if not self._part.computed:
            return self._part.finish.forward(*args)
        if self._frozen:
            self._follow_weights([args[position] for position in self._frozen])
        values = [args[position] for position in self._positions]
        return self._part.finish.forward(*args, *self._kernel_for(values)(values))

    def _follow_weights(self, weights: list[torch.Tensor]) -> None:
        if (versions := list(map(version_of, weights))) != self._versions:
            # They are held, so that no other tensor can come to have the address of one.
            self._versions, self._frozen_tensors, self._kernels = versions, [w.detach() for w in weights], {}

    def _kernel_for(self, values: Sequence[Any]) -> Kernel:
        key = None if self._is_dynamic else _sizes_of(values)
        if (kernel := self._kernels.get(key)) is not None:
            return kernel
        frozen = dict(zip(self._frozen_nodes, self._frozen_tensors))
        with _exporting:
            try:
                kernel = Kernel(self._module, self._part, values, frozen, self._is_dynamic, self._settings)
            except ExportError as error:
                if not self._is_dynamic or isinstance(error, SaveError):
                    raise
        if kernel is None:
            self._is_dynamic = False
            return self._kernel_for(values)
        if len(self._kernels) == _MOST_STATIC_KERNELS:
            del self._kernels[next(iter(self._kernels))]
        self._kernels[key] = kernel
        return kernel


def _is_variable(placeholder: fx.Node) -> bool:
    traced = placeholder.meta.get("val")
    return any(map(size_name, traced.shape)) if isinstance(traced, torch.Tensor) else True


def _sizes_of(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(value.shape if isinstance(value, torch.Tensor) else repr(value) for value in values)
