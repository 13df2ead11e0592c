"""Real tensors as initializers. A weight stays the model's own tensor until it is written."""

from collections.abc import Mapping
from typing import NoReturn, TypeAlias

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from fx2onnx.builder import Builder, Type, Value
from fx2onnx.builder.metadata import WEIGHT_NAME
from fx2onnx.capture.environment.module_state import Weight
from fx2onnx.core.dtypes import onnx_dtype
from fx2onnx.core.tensors import as_real

_LARGEST_LITERAL = 1024

# By name, what replaces the model's own tensors. An ONNX tensor may be read only when it is written.
# None makes the weight an input of the graph.
Replacements: TypeAlias = Mapping[str, torch.Tensor | ir.TensorProtocol | None]


def weight_value(g: Builder, weight: Weight, replaced: Replacements) -> Value:
    """The initializer, literal or graph input for a weight."""
    tensor = replaced.get(weight.name, weight.tensor)
    if tensor is None:
        return _as_input(g, weight)
    if not isinstance(tensor, torch.Tensor):
        return g.weight(tensor, weight.name)
    if not has_data(tensor):
        shape = ir.Shape(_stored_dims(tensor))
        return g.weight(_Absent(_no_data, onnx_dtype(tensor.dtype), shape), weight.name or "constant")
    stored = stored_form(tensor)
    if is_copied(weight):
        return g.constant(stored.numpy().copy())
    return g.weight(stored, weight.name or "constant")


def has_data(tensor: torch.Tensor) -> bool:
    """Whether the tensor has elements to read, which a meta or fake tensor has not."""
    return tensor.untyped_storage().device.type != "meta"  # a fake tensor's storage is there too


def is_copied(weight: Weight) -> bool:
    """Whether the graph holds the weight as a literal, and so shares no memory with it."""
    return not weight.name and weight.tensor.numel() <= _LARGEST_LITERAL


def stored_form(tensor: torch.Tensor) -> TorchTensor:
    """The tensor as ONNX stores it, sharing its storage if possible. A complex one gets a last axis of 2."""
    return TorchTensor(as_real(tensor.detach().resolve_neg()))


def weights_without_data(model: ir.Model) -> list[str]:
    """The names of the used weights that are on the meta device. Call this before any weight is folded."""
    initializers = model.graph.initializers.values()
    return [WEIGHT_NAME.of(v) for v in initializers if isinstance(v.const_value, _Absent) and v.uses()]


def _stored_dims(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def _as_input(g: Builder, weight: Weight) -> Value:
    tensor, name = weight.tensor, weight.name
    while any(value.name == name for value in g.model.graph.inputs):
        name += "_"
    value = g.input(name, Type(onnx_dtype(tensor.dtype), _stored_dims(tensor)))
    WEIGHT_NAME.set(value, weight.name)
    return value


class _Absent(ir.LazyTensor):
    """A weight on the meta device. The graph can be built and inspected without it, but not saved or run."""


def _no_data() -> NoReturn:
    raise ValueError("it is on the meta device, and export was given no checkpoint as `weights`")
