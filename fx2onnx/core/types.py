"""What a traced node holds: the `"type"` in its meta is one of these, a `Symbolic`, or a tuple of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fx2onnx.core.symbolic import Size


@dataclass(frozen=True)
class TensorType:
    """A tensor's dtype, sizes and strides. Strides never reach ONNX, but decide which operators alias."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    @classmethod
    def contiguous(cls, dtype: torch.dtype, shape: Sequence[Size]) -> "TensorType":
        """The type of a new row-major tensor."""
        return cls(dtype, tuple(shape), contiguous_strides(shape))

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether the tensor is contiguous at every size."""
        expected = contiguous_strides(self.shape)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, expected))

    @cached_property
    def _hash(self) -> int:
        return hash((self.dtype, self.shape, self.strides))

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True)
class SequenceType:
    """A list of tensors. None is a size that may differ between them."""

    dtype: torch.dtype
    shape: tuple[Size | None, ...]
    is_empty: bool = False  # then nothing is known of the elements to come
    number: type | None = None  # set if the model sees Python numbers, which the graph holds as 0-d tensors
    is_mixed: bool = False  # set if any item may be an int or a 0-d tensor of one
    kinds: frozenset[type] = frozenset()  # of the `DynamicList` that crosses a graph's boundary as this

    def keeping(self, is_kept: Callable[[Size], bool]) -> "SequenceType":
        """The type with each size that fails the test made unknown."""
        return replace(self, shape=tuple(n if n is not None and is_kept(n) else None for n in self.shape))


@dataclass(frozen=True)
class OptionalType:
    """A tensor or None."""

    content: TensorType


def contiguous_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    """The strides of a row-major tensor, as PyTorch computes them also where a size is 0."""
    strides: list[Size] = []
    step: Size = 1
    for size in reversed(shape):
        strides.append(step)
        step = step if size == 0 else step * size
    return tuple(reversed(strides))
