"""Meta functions for padding. Torch's specialize the sizes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.shapes.meta_registry import register_meta

aten = torch.ops.aten

_MODES = ("constant", "reflect", "replicate", "circular")


@register_meta(aten.pad)
def _pad(x: Tensor, amounts: Sequence[Any], mode: str = "constant", value: Any = None) -> Tensor:
    count, odd = divmod(len(amounts), 2)
    torch._check(
        not odd and count <= x.ndim, lambda: f"{len(amounts)} amounts cannot pad {x.ndim} dimensions"
    )
    torch._check(mode in _MODES, lambda: f"the padding mode {mode!r} is not one of {_MODES}")
    if mode != "constant":
        torch._check(not value, lambda: f"{mode} padding takes no value")
        torch._check(
            1 <= count <= 3 and x.ndim - count in (1, 2),
            lambda: f"{mode} padding needs one or two dimensions before the one to three that it pads",
        )
    shape = list(x.shape)
    for axis, before, after in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2]):
        if mode in ("reflect", "circular"):
            most = shape[axis] - (mode == "reflect")
            torch._check((before <= most) & (after <= most), lambda: f"{mode} padding exceeds the input")
        shape[axis] += before + after
        torch._check(shape[axis] >= 0, lambda: "the padding crops more than there is")
    return x.new_empty(shape)


register_meta(aten.constant_pad_nd)(lambda x, amounts, value=0: _pad(x, amounts))
register_meta(aten._pad_circular)(functools.partial(_pad, mode="circular"))
register_meta(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(
    functools.partial(_pad, mode="reflect")
)
register_meta(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(
    functools.partial(_pad, mode="replicate")
)
