"""Facts about real tensors and their memory."""

from typing import Any

import torch


def identity_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A key that is equal for tied tensors, whether or not they are one Python object."""
    with torch._C.DisableTorchFunction():  # a trace would answer for the graph's tensor, whose offset is 0
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.untyped_storage()._cdata, tensor.dtype, tensor.is_conj(), tensor.is_neg(), *layout


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors in one storage reach into each other's bytes."""

    def extent(tensor: torch.Tensor) -> tuple[int, int]:
        first = int(tensor.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return first * tensor.itemsize, (last + 1) * tensor.itemsize

    (a_start, a_end), (b_start, b_end) = extent(a), extent(b)
    return a_start < b_end and b_start < a_end


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as ONNX holds it: a complex one gains a last axis for its real and imaginary parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_levels(value: Any) -> Any:
    """A quantized tensor as the graph takes and gives it: its integers. Anything else stays as it is."""
    return value.int_repr() if isinstance(value, torch.Tensor) and value.is_quantized else value


def quantization_of(value: Any) -> tuple[float, int] | None:
    """The scale and zero point of a tensor that is quantized as a whole."""
    is_quantized = isinstance(value, torch.Tensor) and value.is_quantized
    is_whole = is_quantized and value.qscheme() == torch.per_tensor_affine
    return (value.q_scale(), value.q_zero_point()) if is_whole else None
