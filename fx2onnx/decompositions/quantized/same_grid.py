"""Operators whose results are on the grid of their input: views, indexing, pooling and resizing."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.tracer.quantized import Quantized, quantized_decomposition
from fx2onnx.core.op_schemas import bind, writes
from fx2onnx.core.pytree import flattened
from fx2onnx.decompositions.quantized.conversion import dequantize, quantize

aten = torch.ops.aten

_COPIES = "alias clone contiguous detach"
_MOVES = """
    _unsafe_view channel_shuffle chunk expand flatten flip index index_select movedim narrow permute
    pixel_shuffle pixel_unshuffle repeat reshape select slice split split_with_sizes squeeze swapaxes t
    transpose unbind unflatten unfold unsqueeze view
"""
_POOLS = [
    f"{kind}_pool{rank}d"
    for kind in ("avg", "adaptive_avg", "_adaptive_avg", "max", "quantized_max")
    for rank in "123"
]
_ON_VALUES = """
    _upsample_nearest_exact2d _upsample_nearest_exact3d cat concat constant_pad_nd eq ge gt le lt
    masked_fill max mean min ne pad reflection_pad1d reflection_pad2d sort stack topk upsample_bilinear2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
"""


def _each(function: Any, result: Any) -> Any:
    return type(result)(map(function, result)) if isinstance(result, (list, tuple)) else function(result)


@quantized_decomposition(*(f"aten::{name}" for name in (_COPIES + _MOVES).split()))
def on_levels(op: OpOverload, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Moves the levels themselves, so that a view of a quantized tensor shares its memory."""
    is_plain = isinstance(x, Quantized) and not writes(op) and op is not aten.view.dtype
    if not is_plain or (x.grid.axis is not None and op._opname not in _COPIES.split()):
        return NotImplemented
    return _each(lambda levels: Quantized(levels, x.grid), op(x.levels, *args, **kwargs))


@quantized_decomposition(
    *(f"aten::{name}" for name in (*_POOLS, *_ON_VALUES.split())),
    "quantized::max_pool1d",
    "quantized::max_pool2d",
)
def on_values(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    grid = next(x.grid for x in flattened((args, tuple(kwargs.values()))) if isinstance(x, Quantized))
    if writes(op) or grid.axis is not None:
        return NotImplemented
    function = getattr(aten, op._opname.removeprefix("quantized_")) if "max_pool" in op._opname else op

    def on_the_grid(y: Tensor) -> Tensor:
        return quantize(y, grid) if y.is_floating_point() else y

    return _each(on_the_grid, function(*dequantize(args), **kwargs))


@quantized_decomposition(
    *(f"aten::{name}dropout{suffix}" for name in ("", "feature_") for suffix in ("", "_"))
)
def dropout(op: OpOverload, x: Quantized, p: float, is_training: bool) -> Any:
    return NotImplemented if is_training and p else x


@quantized_decomposition("aten::to")
def to(op: OpOverload, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Only to another device, which means nothing here."""
    given = bind(op, (x, *args), kwargs)
    return NotImplemented if given.get("dtype") or given.get("copy") or "other" in given else x
