"""Torch's quantized tensors under a trace: plain integer levels, with the grid that gives them values."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.core.op_schemas import name_of
from fx2onnx.core.pytree import flattened

LEVEL_DTYPES = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
# By operator name, such as "quantized::add". Each takes the overload, and then the call's arguments.
QUANTIZED_DECOMPOSITIONS: dict[str | None, Callable[..., Any]] = {}


class Grid(NamedTuple):
    """A level stands for `(level - zero) * scale`. They are tensors if they vary by channel or by run."""

    scale: Any
    zero: Any
    dtype: torch.dtype  # one of `LEVEL_DTYPES`
    axis: int | None = None

    @classmethod
    def of(cls, real: Tensor) -> "Grid":
        """The grid of a real quantized tensor."""
        with _disable_current_modes():
            if real.qscheme() == torch.per_tensor_affine:
                return cls(real.q_scale(), real.q_zero_point(), real.dtype)
            scales, zeros = real.q_per_channel_scales(), real.q_per_channel_zero_points()
            return cls(scales, zeros, real.dtype, real.q_per_channel_axis())

    @property
    def is_fixed(self) -> bool:
        """Whether the scale and the zero point are single numbers that are known now."""
        return not isinstance(self.scale, Tensor)


class Quantized(Tensor):
    """The proxy for a quantized tensor. Only Python sees it as one: C++ would read a quantizer from it."""

    levels: Traced
    grid: Grid

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    is_quantized = True

    @staticmethod
    def __new__(cls: type["Quantized"], levels: Any, grid: Grid) -> "Quantized":
        with torch._C.DisableTorchFunction():
            self = Tensor._make_wrapper_subclass(
                cls, levels.shape, levels.stride(), 0, dtype=levels.dtype, storage_size=0
            )
        self.levels, self.grid = levels, grid
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        decomposition = QUANTIZED_DECOMPOSITIONS.get(name_of(op), lambda *args, **kwargs: NotImplemented)
        if (result := decomposition(op, *args, **(kwargs or {}))) is NotImplemented:
            first = next(x for x in flattened((args, tuple((kwargs or {}).values()))) if isinstance(x, cls))
            first.levels.tracer.abort(
                f"{op} cannot be exported for this quantized tensor.",
                "Put a DeQuantStub before it and a QuantStub after it.",
            )
        return result

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        """The quantized dtype, such as quint8."""
        return self.grid.dtype

    def qscheme(self) -> torch.qscheme:
        """As torch's, whose result cannot pass through a dispatch mode."""
        return torch.per_tensor_affine if self.grid.axis is None else torch.per_channel_affine

    # Torch's own would guard on the sizes.

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> Tensor:
        """As torch's."""
        return Quantized(self.levels.contiguous(memory_format=memory_format), self.grid)

    def __getitem__(self, index: Any) -> Tensor:
        if self.grid.axis is not None:
            return super().__getitem__(index)
        return Quantized(self.levels[index], self.grid)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Quantized({self.levels!r})"


def is_real_quantized(x: Any) -> bool:
    """Whether this is one of torch's own quantized tensors, of a dtype that ONNX has."""
    return isinstance(x, Tensor) and type(x) is not Quantized and x.dtype in LEVEL_DTYPES


def quantized_decomposition(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers `function(op, *args)` for calls of these operators that have a quantized tensor."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        QUANTIZED_DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


@functools.lru_cache(maxsize=256)
def sample_on(grid: Grid) -> Tensor:
    """A real tensor on a fixed grid, from which a kernel can be asked what grid it chooses."""
    with _disable_current_modes():
        return torch.quantize_per_tensor(torch.zeros(1, dtype=torch.float32), *grid[:3])
