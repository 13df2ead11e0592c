"""Operators that count in a tensor's storage, and not in its own elements."""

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


def _storage_size(x: Tensor) -> Any:
    tracer = active_tracer()
    view = tracer.traced(x).storage_view
    while view.parent is not None:
        view = view.parent
    return math.prod(map(tracer.shape_env.wrap, view.type.shape))


def _require_whole_storage(x: Tensor) -> None:
    if not statically_known_true(_storage_size(x) == x.numel()):
        active_tracer().abort(
            "The operator counts in memory of which the tensor is only a part.",
            "Call `.clone()` on it first.",
        )


@register_decomposition(aten.as_strided_scatter)
def as_strided_scatter(
    x: Tensor, src: Tensor, size: Sequence[Any], stride: Sequence[Any], offset: Any = None
) -> Tensor:
    _require_whole_storage(x)
    result = x.clone()
    result.as_strided(size, stride, offset).copy_(src)
    return result


@register_decomposition(aten.resize_.default)
def resize_(x: Tensor, size: Sequence[Any], *, memory_format: torch.memory_format | None = None) -> Tensor:
    """Keeps what the storage holds in its place. Storage that is added holds zeros."""
    tracer = active_tracer()
    if memory_format not in (None, torch.contiguous_format):
        tracer.abort("A tensor is resized to a memory format.", "Make a new one with `torch.empty` instead.")
    if len(size) == x.ndim and all(statically_known_true(new == old) for new, old in zip(size, x.shape)):
        return x
    count, strides = math.prod(size), [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    if statically_known_true(count <= _storage_size(x)):
        return rebind(tracer, x, x.as_strided(size, strides))
    _require_whole_storage(x)
    flat = x.as_strided([x.numel()], [1], 0)
    return rebind(tracer, x, aten.constant_pad_nd(flat, [0, count - x.numel()]).view(size))


register_decomposition(aten.resize_as_.default)(
    lambda x, other, **options: resize_(x, other.shape, **options)
)
register_decomposition(aten.resize.default)(lambda x, size, **options: resize_(x.clone(), size, **options))
register_decomposition(aten.resize_as.default)(
    lambda x, other, **options: resize_(x.clone(), other.shape, **options)
)
