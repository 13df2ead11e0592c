"""Operators that count in the memory under a tensor, and not in its own elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx2onnx.capture.tracer.functionalize import rebind
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import active_tracer

aten = torch.ops.aten


def _memory_size(x: Tensor) -> Any:
    tracer = active_tracer()
    window = tracer.traced(x).storage_view
    while window.parent is not None:
        window = window.parent
    return math.prod(map(tracer.shape_env.wrap, window.type.shape))


def _require_all_its_memory(x: Tensor) -> None:
    if not statically_known_true(_memory_size(x) == x.numel()):
        active_tracer().abort(
            "The operator counts in memory of which the tensor is only a part.",
            "Call `.clone()` on it first.",
        )


@register_decomposition(aten.as_strided_scatter)
def as_strided_scatter(
    x: Tensor, src: Tensor, size: Sequence[Any], stride: Sequence[Any], offset: Any = None
) -> Tensor:
    _require_all_its_memory(x)
    result = x.clone()
    result.as_strided(size, stride, offset).copy_(src)
    return result


@register_decomposition(aten.resize_.default)
def resize_(x: Tensor, size: Sequence[Any], *, memory_format: torch.memory_format | None = None) -> Tensor:
    """What was in memory stays where it is. Memory that is added holds zeros."""
    tracer = active_tracer()
    if memory_format not in (None, torch.contiguous_format):
        tracer.abort("A tensor is resized to a memory format.", "Make a new one with `torch.empty` instead.")
    if len(size) == x.ndim and all(statically_known_true(new == old) for new, old in zip(size, x.shape)):
        return x
    count, strides = math.prod(size), [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    if statically_known_true(count <= _memory_size(x)):
        return rebind(tracer, x, x.as_strided(size, strides))
    _require_all_its_memory(x)
    memory = x.as_strided([x.numel()], [1], 0)
    return rebind(tracer, x, aten.constant_pad_nd(memory, [0, count - x.numel()]).view(size))


register_decomposition(aten.resize_as_.default)(
    lambda x, other, **options: resize_(x, other.shape, **options)
)
register_decomposition(aten.resize.default)(lambda x, size, **options: resize_(x.clone(), size, **options))
register_decomposition(aten.resize_as.default)(
    lambda x, other, **options: resize_(x.clone(), other.shape, **options)
)
