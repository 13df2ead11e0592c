"""Evenly spaced values, windows, triangles of indices, and shapes as tensors.

With plain numbers for arguments, these are constants that hold eager's own values. Torch takes their lengths
only as plain numbers, so a call with a dynamic length is caught before it is dispatched.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from fx2onnx.capture.function_mode import overrides
from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.capture.tracer.python_data import tensor_of
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import Tracer, active_tracer
from fx2onnx.core.op_schemas import overloads_of
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, ceil_div

aten = torch.ops.aten
Formula = Callable[..., Tensor]

_PLACEMENT = ("layout", "device", "pin_memory", "requires_grad")


def _creates(name: str) -> Callable[[Formula], Formula]:
    """Registers the formula of `torch.NAME`, for calls whose arguments are known only at run time."""

    def register(formula: Formula) -> Formula:
        def override(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
            is_caught = _is_dynamic(args, kwargs) and kwargs.get("out") is None
            return formula(*args, **_unplaced(kwargs)) if is_caught else NotImplemented

        overrides(getattr(torch, name))(override)
        for op in overloads_of(getattr(aten, name)):
            register_decomposition(op)(functools.partial(_create, op, formula))
        return formula

    return register


def _create(op: OpOverload, formula: Formula, *args: Any, **kwargs: Any) -> Tensor:
    if _is_dynamic(args, kwargs):
        return formula(*args, **_unplaced(kwargs))
    with _disable_current_modes():
        known = op(*args, **_unplaced(kwargs), device="cpu")
    return active_tracer().literal(known)


def _is_dynamic(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(arg, (Tensor, *SYMBOLIC_TYPES)) for arg in (*args, *kwargs.values()))


def _unplaced(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: arg for name, arg in kwargs.items() if name not in (*_PLACEMENT, "out")}


def _length(count: Any) -> Any:
    return count.item() if isinstance(count, Tensor) else count


def _spaced(start: Any, end: Any, steps: Any, dtype: torch.dtype, wide: torch.dtype) -> Tensor:
    """Evenly spaced values, counted from the nearer end as in eager, so that both ends are exact."""
    first, last = (
        (bound.to(dtype) if isinstance(bound, Tensor) else torch.full((), bound, dtype=dtype)).to(wide)
        for bound in (start, end)
    )
    index, step = torch.arange(steps), (last - first) / torch.sym_max(steps - 1, 1)
    is_early = index < torch.sym_max(steps // 2, 1)
    return torch.where(is_early, first + step * index.to(wide), last - step * (steps - 1 - index).to(wide))


def _spaced_dtype(start: Any, end: Any, dtype: torch.dtype | None) -> torch.dtype:
    is_complex = any(
        b.is_complex() if isinstance(b, Tensor) else isinstance(b, complex) for b in (start, end)
    )
    return dtype or (torch.get_default_dtype().to_complex() if is_complex else torch.get_default_dtype())


@_creates("linspace")
def linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = _spaced_dtype(start, end, dtype)
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    wide = torch.promote_types(dtype, torch.float64 if is_integer else torch.float32)
    return _spaced(start, end, _length(steps), dtype, wide).to(dtype)


@_creates("logspace")
def logspace(
    start: Any, end: Any, steps: Any, base: Any = 10.0, *, dtype: torch.dtype | None = None
) -> Tensor:
    dtype = _spaced_dtype(start, end, dtype)
    exponents = _spaced(start, end, _length(steps), dtype, torch.promote_types(dtype, torch.float64))
    return torch.pow(base, exponents).to(dtype)


def _arange(op: OpOverload, *bounds: Any, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    """The meta function of `arange`. Torch's has a formula for each of several cases."""
    if not _is_dynamic(bounds, {}):
        return op(*bounds, dtype=dtype, **placement)
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if any(isinstance(bound, (float, torch.SymFloat)) for bound in bounds):
        count, natural = math.ceil((end - start) / step), torch.get_default_dtype()
    else:
        is_rising = statically_known_true(step > 0)
        count, natural = ceil_div(end - start, step) if is_rising else -((start - end) // step), torch.int64
    torch._check(count >= 0, lambda: "the bounds of arange do not fit the sign of its step")
    return torch.empty([count], dtype=dtype or natural, device="cpu")


for _op in overloads_of(aten.arange):
    register_meta(_op)(functools.partial(_arange, _op))


register_decomposition(aten._dim_arange)(lambda like, dim: torch.arange(like.shape[dim]))


def _window(name: str, shape: Callable[..., Tensor]) -> None:
    """Registers a window function. `shape` maps positions from 0 to 1, and further arguments, to heights."""

    @_creates(name)
    def window(
        window_length: Any, periodic: bool = True, *args: Any, dtype: Any = None, **kwargs: Any
    ) -> Tensor:
        length = _length(window_length)
        dtype = dtype or torch.get_default_dtype()
        wide = torch.promote_types(dtype, torch.float32)
        positions = torch.arange(length, dtype=wide) / torch.sym_max(length - (not periodic), 1)
        is_single = torch.scalar_tensor(length, dtype=torch.int64) == 1
        return shape(positions, *args, **kwargs).masked_fill(is_single, 1).to(dtype)


def _hamming(t: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * torch.cos(2 * math.pi * t)


def _kaiser(t: Tensor, beta: float = 12.0) -> Tensor:
    return torch.i0(beta * torch.sqrt(1 - (2 * t - 1) ** 2)) / torch.i0(t.new_full((), beta))


_window("hamming_window", _hamming)
_window("hann_window", lambda t: _hamming(t, 0.5, 0.5))
_window("blackman_window", lambda t: _hamming(t, 0.42, 0.5) + 0.08 * torch.cos(4 * math.pi * t))
_window("bartlett_window", lambda t: 1 - (2 * t - 1).abs())
_window("kaiser_window", _kaiser)


def _triangle(
    keep: Callable[..., Tensor], row: Any, col: Any, offset: Any = 0, *, dtype: Any = None
) -> Tensor:
    inside = keep(torch.ones(_length(row), _length(col), dtype=torch.bool), _length(offset))
    return inside.nonzero().t().to(dtype or torch.int64)


_creates("tril_indices")(functools.partial(_triangle, torch.tril))
_creates("triu_indices")(functools.partial(_triangle, torch.triu))


@register_decomposition(aten._shape_as_tensor)
def shape_as_tensor(x: Tensor) -> Tensor:
    return tensor_of(list(x.shape), torch.int64)


@register_decomposition(aten._reshape_from_tensor)
def reshape_from_tensor(x: Tensor, shape: Tensor) -> Tensor:
    return x.reshape([size.item() for size in shape])


# Under autograd, ATen would take these apart and read the example's sizes.
overrides(torch._shape_as_tensor)(lambda tracer, input: shape_as_tensor(input))
overrides(torch._reshape_from_tensor)(lambda tracer, input, shape: reshape_from_tensor(input, shape))
