"""The nested tensors of a scripted `nn.TransformerEncoder`, which it makes when given a padding mask."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fx2onnx.capture.torchscript.runtime import truth

aten = torch.ops.aten

PADDING_MASK = 1  # the `mask_type` of [batch, key]. The others broadcast against the scores as they are.


@dataclass(frozen=True)
class Nested:
    """Sequences of several lengths, kept padded. It is no tensor, so any other use of it fails the trace."""

    is_model_state = True  # see `reachability.kind_of_class`
    is_nested = True

    padded: Tensor
    is_padding: Tensor

    def __getattr__(self, name: str) -> Any:
        if name not in ("dim", "device", "dtype", "requires_grad"):
            raise AttributeError(f"a nested tensor's {name} cannot be exported")
        return getattr(self.padded, name)


def _is_padding(is_kept: Tensor) -> Tensor:
    """The padding if each row's kept positions come first, as the kernels take them to."""
    return torch.arange(is_kept.shape[1]) >= is_kept.sum(1, keepdim=True)


def is_left_aligned(x: Tensor, is_kept: Tensor) -> Any:
    """As `torch._nested_tensor_from_mask_left_aligned`."""
    return truth((_is_padding(is_kept) != is_kept).all())


def from_mask(x: Tensor, is_kept: Tensor, checks_mask: bool) -> Nested:
    """As `torch._nested_tensor_from_mask`."""
    return Nested(x, _is_padding(is_kept))


def encoder_layer(x: Tensor | Nested, *args: Any) -> Tensor | Nested:
    """As `torch._transformer_encoder_layer_fwd`, whose last arguments are a mask and its type."""
    layer = aten._transformer_encoder_layer_fwd.default
    if not isinstance(x, Nested):
        return layer(x, *args)
    return replace(x, padded=layer(x.padded, *args[:-2], x.is_padding, PADDING_MASK))


def to_padded(x: Nested, padding: float, sizes: list[int] | None) -> Tensor:
    """As `to_padded_tensor`."""
    padded = x.padded.masked_fill(x.is_padding[..., None], padding)
    if sizes is None:
        return padded[:, : (~x.is_padding).sum(1).max()]
    return F.pad(padded, (0, sizes[2] - padded.shape[2], 0, sizes[1] - padded.shape[1]), value=padding)
