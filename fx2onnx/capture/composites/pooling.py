"""Pooling: shape rules that hold at every size, and windows whose own size is dynamic."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.composites.layers import new_images, plain, require_rank, require_some
from fx2onnx.capture.inference import flattened
from fx2onnx.capture.overrides import overrides
from fx2onnx.capture.shape_rules import infers
from fx2onnx.capture.tracer import Tracer
from fx2onnx.operators import arguments_of, bind
from fx2onnx.symbolic import Size
from fx2onnx.windows import per_axis, pooling_windows

aten = torch.ops.aten


def _output_sizes(x: Tensor, rank: int, given: dict[str, Any]) -> Sequence[Size]:
    if "output_size" in given:
        return per_axis(plain(given["output_size"]), rank)
    settings = plain((given["kernel_size"], given["stride"], given["padding"], given.get("dilation", 1)))
    require_rank(x, rank)
    windows = pooling_windows(rank, *settings, given["ceil_mode"])
    if any(isinstance(excess := 2 * w.before - w.span, int) and excess > 0 for w in windows):
        raise RuntimeError(f"the padding {given['padding']} is more than half of the kernel")
    sizes = [window.count(size) for window, size in zip(windows, plain(x.shape[-rank:]))]
    require_some(x, sizes)
    return sizes


def _infer_pooling(op: OpOverload, rank: int) -> None:
    @infers(op)
    def rule(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        shape = [*plain(x.shape[:-rank]), *_output_sizes(x, rank, bind(op, (x, *args), kwargs))]
        values = new_images(x, shape)
        return values if len(op._schema.returns) == 1 else (values, new_images(x, shape, dtype=torch.int64))


def _allow_dynamic_windows(function: Any, op: OpOverload, rank: int, values_only: bool = False) -> None:
    """The schema says `int[]`, so torch would fix a dynamic size. The tracer itself takes one."""

    @overrides(function)
    def override(tracer: Tracer, *args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
        given = bind(op, args, {"self": kwargs.get("input"), **kwargs})
        if not any(isinstance(number, torch.SymInt) for number in flattened(list(given.values()))):
            return NotImplemented
        for name in (argument.name for argument in arguments_of(op) if argument.length):
            numbers = given["kernel_size"] if given[name] in (None, [], ()) else given[name]
            given[name] = per_axis(numbers, rank)
        if "output_size" in given:
            wanted = zip(given["output_size"], given["self"].shape[-rank:])
            given["output_size"] = [size if count is None else count for count, size in wanted]
        result = tracer.record(op, tuple(given.values()), {})
        return result[0] if values_only else result if isinstance(result, Tensor) else tuple(result)


def _register(rank: int) -> None:
    names = ("avg_pool{}d", "max_pool{}d", "max_pool{}d_with_indices", "adaptive_avg_pool{}d")
    for name in (name.format(rank) for name in (*names, "adaptive_max_pool{}d")):
        op = getattr(aten, name).default
        _infer_pooling(op, rank)
        if name.startswith("adaptive_max"):
            _allow_dynamic_windows(getattr(F, name), op, rank, values_only=True)
            _allow_dynamic_windows(getattr(F, f"{name}_with_indices"), op, rank)
        else:
            _allow_dynamic_windows(getattr(F, name), op, rank)
        if hasattr(torch, name):
            _allow_dynamic_windows(getattr(torch, name), op, rank)


for _rank in (1, 2, 3):
    _register(_rank)
_infer_pooling(aten._adaptive_avg_pool2d.default, 2)
_infer_pooling(aten._adaptive_avg_pool3d.default, 3)


@infers(aten.max_unpool2d, aten.max_unpool3d)
def _max_unpool(x: Tensor, indices: Tensor, sizes: Sequence[Any], *window: Any) -> Tensor:
    return new_images(x, plain((*x.shape[: -len(sizes)], *sizes)))
