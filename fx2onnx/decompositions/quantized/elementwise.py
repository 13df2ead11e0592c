"""Arithmetic, activations and normalization of quantized tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from fx2onnx.capture.tracer.quantized import LEVEL_DTYPES, Grid, Quantized, quantized_decomposition, sample_on
from fx2onnx.core.op_schemas import bind, writes
from fx2onnx.decompositions.quantized.conversion import dequantize, quantize

aten = torch.ops.aten


def requantize(op: OpOverload, y: Tensor, like: Quantized, scale: float, zero: int) -> Quantized:
    """The result of an operator on its grid, after the ReLU that the operator's name may have."""
    grid = Grid(scale, zero, like.dtype)
    is_rectified = op._opname.endswith("_relu") and not op._opname.endswith("leaky_relu")
    # Where zero is the lowest level, quantizing rectifies by itself.
    if is_rectified and zero != torch.iinfo(LEVEL_DTYPES[grid.dtype]).min:
        return _clamped(quantize(y, grid), 0.0, None)
    return quantize(y, grid)


def _clamped(x: Quantized, low: float | None, high: float | None) -> Quantized:
    with _disable_current_modes():
        bounds = [
            None
            if n is None
            else torch.quantize_per_tensor(torch.tensor(float(n)), *x.grid[:3]).int_repr().item()
            for n in (low, high)
        ]
    return Quantized(x.levels.clamp(*bounds), x.grid)


def _stored(x: Quantized, y: Quantized, in_place: bool) -> Quantized:
    if in_place:
        x.levels.copy_(y.levels)
    return x if in_place else y


def _register_clamp(names: str, bounds: Callable[..., Any]) -> None:
    @quantized_decomposition(*names.split())
    def clamp(op: OpOverload, x: Quantized, *args: Any, **kwargs: Any) -> Any:
        given = bind(op, (x, *args), kwargs)
        if not x.grid.is_fixed or "out" in given or any(map(torch.is_tensor, args)):
            return NotImplemented
        return _stored(x, _clamped(x, *bounds(given)), writes(op) or given.get("inplace", False))


_register_clamp("aten::relu aten::relu_", lambda given: (0, None))
_register_clamp("aten::relu6 aten::relu6_ quantized::relu6", lambda given: (0, 6))
_register_clamp("aten::hardtanh aten::hardtanh_", lambda given: (given["min_val"], given["max_val"]))
_register_clamp("aten::clamp aten::clip quantized::clamp", lambda given: (given["min"], given["max"]))


def _grid_after(op: OpOverload, x: Quantized, *args: Any, **kwargs: Any) -> Grid:
    """The grid that an elementwise kernel chooses for its result, which the data have no say in."""
    sample = sample_on(x.grid)
    with _disable_current_modes():
        return Grid.of(op(sample.clone(), *args, **kwargs))


@quantized_decomposition(
    *(f"aten::{name}" for name in ("sigmoid", "tanh", "hardsigmoid", "threshold")),
    *(f"aten::{name}{suffix}" for name in ("gelu", "leaky_relu") for suffix in ("", "_")),
    "quantized::threshold",
)
def activation(op: OpOverload, x: Quantized, *args: Any, **kwargs: Any) -> Any:
    if not x.grid.is_fixed or "out" in kwargs:
        return NotImplemented
    y = getattr(aten, op._opname.removesuffix("_"))(dequantize(x), *args, **kwargs)
    return _stored(x, quantize(y, _grid_after(op, x, *args, **kwargs)), writes(op))


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return aten.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, False)


# Each takes the operator's arguments, dequantized, but for the result's scale and zero point.
# PReLU is left out, since torch's quantized kernel computes something else.
_WITH_A_GIVEN_GRID: dict[str, Callable[..., Tensor]] = {
    **{
        f"quantized::batch_norm{n}{fused}": _batch_norm
        for n in ("", "1d", "2d", "3d")
        for fused in ("", "_relu")
    },
    "aten::quantized_batch_norm": _batch_norm,
    "quantized::layer_norm": aten.layer_norm,
    "quantized::group_norm": aten.group_norm,
    "quantized::instance_norm": lambda x, w, b, eps: aten.instance_norm(
        x, w, b, None, None, True, 0.0, eps, False
    ),
    "quantized::celu": aten.celu,
    "quantized::elu": aten.elu,
    "quantized::hardswish": aten.hardswish,
    "quantized::leaky_relu": lambda x, slope, in_place: F.leaky_relu(x, slope),
    "quantized::matmul": aten.matmul,
    "quantized::sigmoid": aten.sigmoid,
    "quantized::softmax": aten.softmax,
}


@quantized_decomposition(*_WITH_A_GIVEN_GRID)
def with_a_given_grid(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    given = bind(op, args, kwargs)
    prefix = "output_" if "output_scale" in given else ""
    scale, zero = given.pop(f"{prefix}scale"), given.pop(f"{prefix}zero_point")
    y = _WITH_A_GIVEN_GRID[op._schema.name](*dequantize(list(given.values())))
    return requantize(op, y, args[0], scale, zero)


@quantized_decomposition(
    *(
        f"quantized::{name}{kind}"
        for name in ("add", "mul")
        for kind in ("", "_relu", "_scalar", "_scalar_relu")
    )
)
def arithmetic(op: OpOverload, a: Any, b: Any, *grid: Any) -> Any:
    is_sum = op._opname.startswith("add")
    if writes(op):
        return NotImplemented
    if grid:
        return requantize(op, (torch.add if is_sum else torch.mul)(*dequantize([a, b])), a, *grid)
    x, number = (a, b) if isinstance(a, Quantized) else (b, a)
    number = number.item() if isinstance(number, Tensor) else number
    if not x.grid.is_fixed or not isinstance(number, (int, float)):  # the result's grid follows from them
        return NotImplemented
    scale, zero, *_ = _grid_after(getattr(torch.ops.quantized, op._opname[:3]).Scalar, x, number)
    y = (
        dequantize(x) + float(np.rint(number / x.grid.scale)) * x.grid.scale
        if is_sum
        else dequantize(x) * number
    )
    return requantize(op, y, x, scale, zero)


@quantized_decomposition("quantized::cat", "quantized::cat_relu")
def cat(op: OpOverload, parts: list[Quantized], dim: int, scale: float | None, zero: int | None) -> Tensor:
    grid: Any = (own if given is None else given for own, given in zip(parts[0].grid, (scale, zero)))
    return requantize(op, torch.cat(dequantize(parts), dim), parts[0], *grid)
