"""The real modules and tensors that a model uses, and their names."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fx2onnx.capture.environment.holders import read_cell
from fx2onnx.capture.environment.script_state import attributes_of, is_scripted
from fx2onnx.core.tensors import identity_of


@dataclass(eq=False)
class Weight:
    """A real tensor that the graph reads: a parameter, a buffer or a constant."""

    tensor: torch.Tensor
    name: str  # empty for a tensor that is no part of any module
    is_baked_in: bool = False  # the model's Python saw its value


class ModuleState:
    """The modules and tensors of a model. For a function, those of the modules that it refers to."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self.modules: dict[nn.Module, str] = {}
        self.names: dict[tuple[Any, ...], str] = {}
        for prefix, root in _roots(model):
            if isinstance(root, nn.Module):
                self.modules |= {module: name for name, module in root.named_modules(prefix=prefix)}
            elif isinstance(root, torch.Tensor):
                self._add(prefix, root)
        self.tensors = dict(self.present_tensors())
        # Registered tensors come first, so that a tensor with several names has its state-dict one.
        for name, tensor in sorted(self.tensors.items(), key=lambda item: item[0] not in self._registered):
            self._add(name, tensor)

    def present_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that the modules hold now, by name."""
        for module, prefix in self.modules.items():
            attributes = attributes_of(module) if is_scripted(module) else vars(module)
            for table in (module._parameters, module._buffers, attributes):
                for key, value in table.items():
                    if isinstance(value, torch.Tensor):
                        yield _join(prefix, key), value

    def is_buffer(self, name: str) -> bool:
        """Whether the name is that of a registered buffer."""
        return self._registered.get(name) == "buffer"

    @functools.cached_property
    def _registered(self) -> dict[str, str]:
        return {
            _join(prefix, key): kind
            for module, prefix in self.modules.items()
            for kind, table in (("parameter", module._parameters), ("buffer", module._buffers))
            for key, _ in table.items()
        }

    def _add(self, name: str, tensor: torch.Tensor) -> None:
        if is_traceable_wrapper_subclass(tensor):  # such as torchao's weights, which hold plain tensors
            for key in tensor.__tensor_flatten__()[0]:
                if isinstance(inner := getattr(tensor, key), torch.Tensor):
                    self._add(f"{name}.{key}", inner)
        elif tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
            self.names.setdefault(identity_of(tensor), name)


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def _roots(model: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(model, functools.partial):
        yield from _roots(model.func)
        yield from (("", argument) for argument in model.args if isinstance(argument, nn.Module))
        yield from model.keywords.items()
    elif isinstance(owner := getattr(model, "__self__", model), nn.Module):
        yield "", owner
    elif inspect.isfunction(function := inspect.unwrap(model)):
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        yield from ((name, read_cell(cell).get(0)) for name, cell in cells)
        yield from ((name, function.__globals__.get(name)) for name in function.__code__.co_names)
    else:
        yield from getattr(owner, "__dict__", {}).items()
