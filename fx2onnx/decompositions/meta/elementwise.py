"""Fast meta functions for activations and arithmetic, where torch's can take seconds."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.core.op_schemas import overloads_of
from fx2onnx.core.symbolic import SYMBOLIC_TYPES
from fx2onnx.core.types import TensorType
from fx2onnx.decompositions.meta.nn import plain

aten = torch.ops.aten

# Given floats of one dtype, each returns one new tensor of that dtype.
_OPERATORS = (
    *(aten.relu, aten.relu6, aten.leaky_relu, aten.hardtanh, aten.hardswish, aten.hardsigmoid, aten.clamp),
    *(aten.gelu, aten.silu, aten.mish, aten.elu, aten.selu, aten.celu, aten.softplus),
    *(aten.sigmoid, aten.tanh, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor),
)
_PLAIN_SETTINGS = (bool, int, float, str, type(None), *SYMBOLIC_TYPES)


def is_contiguous(x: Tensor) -> bool:
    """Whether the tensor is contiguous at every size. Unlike the method, this evaluates no guard."""
    return TensorType(x.dtype, plain(x.shape), plain(x.stride())).is_contiguous


def _fits_into(operand: Any, x: Tensor) -> bool:
    """Whether the operand leaves the result with the dtype, shape and layout of `x`, at every size."""
    if not isinstance(operand, Tensor):
        return isinstance(operand, _PLAIN_SETTINGS)
    sizes = zip(reversed(plain(operand.shape)), reversed(plain(x.shape)))
    broadcasts = operand.ndim <= x.ndim and all(own in (1, wanted) for own, wanted in sizes)
    return broadcasts and operand.dtype == x.dtype and is_contiguous(operand)


def _register_fast_meta(op: OpOverload) -> None:
    @register_meta(op)
    def meta_function(*args: Any, **kwargs: Any) -> Any:
        operands = [*args, *kwargs.values()]
        for x in operands:
            if isinstance(x, Tensor) and x.is_floating_point() and all(_fits_into(y, x) for y in operands):
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        return op(*args, **kwargs)


for _op in overloads_of(*_OPERATORS):
    _register_fast_meta(_op)
