"""Pooling: meta functions that hold at every size, and windows that are dynamic or irregular."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.function_mode import overrides, with_overrides_inside
from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.conv_geometry import per_axis, pooling_windows
from fx2onnx.core.op_schemas import arguments_of, bind
from fx2onnx.core.pytree import flattened, map_nested
from fx2onnx.core.symbolic import Size
from fx2onnx.decompositions.meta.nn import new_images, plain, require_rank, require_some

aten = torch.ops.aten


def _output_sizes(x: Tensor, rank: int, given: dict[str, Any]) -> Sequence[Size]:
    if "output_size" in given:
        return per_axis(plain(given["output_size"]), rank)
    kernel, stride, padding = plain((given["kernel_size"], given["stride"], given["padding"]))
    require_rank(x, rank)
    windows = pooling_windows(
        rank, kernel, stride, padding, plain(given.get("dilation", 1)), given["ceil_mode"]
    )
    if any(isinstance(excess := 2 * w.before - w.span, int) and excess > 0 for w in windows):
        raise RuntimeError(f"the padding {given['padding']} is more than half of the kernel")
    sizes = [window.count(size) for window, size in zip(windows, plain(x.shape[-rank:]))]
    require_some(x, sizes)
    return sizes


def _register_pooling_meta(op: OpOverload, rank: int) -> None:
    @register_meta(op)
    def meta_function(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        shape = [*plain(x.shape[:-rank]), *_output_sizes(x, rank, bind(op, (x, *args), kwargs))]
        values = new_images(x, shape)
        return values if len(op._schema.returns) == 1 else (values, new_images(x, shape, dtype=torch.int64))


def _allow_dynamic_windows(function: Any, op: OpOverload, rank: int, values_only: bool = False) -> None:
    """Overrides a pooling function, whose `int[]` arguments torch would specialize."""

    @overrides(function)
    def override(tracer: Tracer, *args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
        given = bind(op, args, {"self": kwargs.get("input"), **kwargs})
        if isinstance(given.get("output_size"), Sequence) and len(given["output_size"]) == rank:
            wanted = zip(given["output_size"], given["self"].shape[-rank:])
            given["output_size"] = [size if count is None else count for count, size in wanted]
        is_static = not any(isinstance(number, torch.SymInt) for number in flattened(list(given.values())))
        if is_static and not (rank == 1 and tracer.has_autograd):
            return NotImplemented
        for name in (argument.name for argument in arguments_of(op) if argument.length):
            is_left_out = given[name] is None or (isinstance(given[name], Sequence) and not given[name])
            given[name] = per_axis(given["kernel_size" if is_left_out else name], rank)
        if is_static:
            result = _as_images(op, given)
        else:
            tracer.cut_gradients(given["self"])
            result = tracer.record(op, tuple(given.values()), {})
        return result[0] if values_only else result if isinstance(result, Tensor) else tuple(result)


def _as_images(op: OpOverload, given: dict[str, Any]) -> Any:
    """Pools sequences as images of one row. Above autograd, torch does so too, but specializes sizes."""
    (_, x), *others = given.items()
    settings = (
        [int(name != "padding"), *value] if isinstance(value, list) else value for name, value in others
    )
    result = getattr(aten, op._opname.replace("1d", "2d"))(x.unsqueeze(-2), *settings)
    return map_nested(lambda y: y.squeeze(-2), result)


def _register(rank: int) -> None:
    names = ("avg_pool{}d", "max_pool{}d", "max_pool{}d_with_indices", "adaptive_avg_pool{}d")
    for name in (name.format(rank) for name in (*names, "adaptive_max_pool{}d")):
        op = getattr(aten, name).default
        _register_pooling_meta(op, rank)
        if name.startswith("adaptive_max"):
            _allow_dynamic_windows(getattr(F, name), op, rank, values_only=True)
            _allow_dynamic_windows(getattr(F, f"{name}_with_indices"), op, rank)
        else:
            _allow_dynamic_windows(getattr(F, name), op, rank)
        if hasattr(torch, name):
            _allow_dynamic_windows(getattr(torch, name), op, rank)
    lp_pool = getattr(F, f"lp_pool{rank}d")
    overrides(lp_pool)(functools.partial(with_overrides_inside, lp_pool))


for _rank in (1, 2, 3):
    _register(_rank)
_register_pooling_meta(aten._adaptive_avg_pool2d.default, 2)
_register_pooling_meta(aten._adaptive_avg_pool3d.default, 3)


@register_meta(aten.max_unpool2d, aten.max_unpool3d)
def _max_unpool(x: Tensor, indices: Tensor, sizes: Sequence[Any], *window: Any) -> Tensor:
    return new_images(x, plain((*x.shape[: -len(sizes)], *sizes)))


def fractional_max_pool(
    rank: int, x: Tensor, kernel: Sequence[int], counts: Sequence[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Each channel has its own irregular windows, which one random sample for each axis places."""
    leading = x.shape[:-rank]
    samples = samples[: leading[0] if len(leading) == 2 else 1].reshape(*leading, 1, rank)
    offsets = samples.unbind(-1)[:: -1 if rank == 2 else 1]  # for images, the first is the width's
    positions = torch.zeros([1] * 2 * rank, dtype=torch.int64)
    axes: Any = zip(x.shape[-rank:], per_axis(kernel, rank), per_axis(counts, rank), offsets)
    for axis, (size, length, count, offset) in enumerate(axes):
        ordinals = torch.arange(count)
        step = offset.new_full((), size - length) / max(count - 1, 1)
        starts = ((ordinals + offset) * step).long() - (offset * step).long()
        starts = torch.where(ordinals == count - 1, size - length, starts)
        shape: list[Any] = [1] * 2 * rank
        shape[axis], shape[rank + axis] = count, length
        positions = positions * size + (starts[..., None] + torch.arange(length)).view(*leading, *shape)
    positions = positions.flatten(-rank)
    values, best = x.flatten(-rank).gather(-1, positions.flatten(len(leading))).view_as(positions).max(-1)
    return values, positions.gather(-1, best[..., None])[..., 0]


register_decomposition(aten.fractional_max_pool2d.default)(functools.partial(fractional_max_pool, 2))
register_decomposition(aten.fractional_max_pool3d.default)(functools.partial(fractional_max_pool, 3))
