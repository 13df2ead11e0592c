"""The operators that compute with a matrix in blocks: standard ones, and ONNX Runtime's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.passes.simplify.constant_folding import lazy_weight

CONTRIB = "com.microsoft"
_INT8_KERNELS = 4  # as an accuracy level: the runtime may round each block of the input to 8 bits


@dataclass(frozen=True)
class StoredMatrix:
    """A `Rounded` matrix whose tensors are out of memory."""

    rows: int
    columns: int
    bits: int
    block: int
    scale_dtype: DType
    codes: Callable[[], torch.Tensor]
    scales: Callable[[], torch.Tensor]
    zeros: Callable[[], torch.Tensor]
    is_by_channel: bool = False  # whether each row is one block, and is written without the notion of blocks
    is_symmetric: bool = False  # whether, at 4 bits too, each zero point is the middle level

    @property
    def has_zeros(self) -> bool:
        """Whether the file must hold the zero points."""
        return self.bits == 4 and not self.is_symmetric

    @property
    def blocks(self) -> int:
        """The number of blocks in a row."""
        return -(-self.columns // self.block)


class BlockMatrix(ABC):
    """A stored matrix in one graph. Its initializers are made on first use, and shared by all its readers."""

    def __init__(self, g: Builder, stored: StoredMatrix, name: str, dtype: DType) -> None:
        self._g, self._stored, self._name, self._dtype = g, stored, name, dtype

    @staticmethod
    @abstractmethod
    def bytes_of(stored: StoredMatrix, dtype: DType) -> int:
        """The bytes of its initializers."""

    @abstractmethod
    def product(self, x: Value) -> Value:
        """`x @ matrix.T`."""

    @abstractmethod
    def rows_at(self, indices: Value) -> Value:
        """`matrix[indices]`."""

    def biased(self, product: Value, bias: Value) -> Value:
        """`product + bias`."""
        return product + bias

    def _weight(self, part: str, read: Callable[[], np.ndarray], dtype: DType, *dims: int) -> Value:
        def compute() -> np.ndarray:
            return read().astype(dtype.numpy(), copy=False).reshape(dims)

        return lazy_weight(self._g, compute, Type(dtype, dims), f"{self._name}.{part}")


class StandardMatrix(BlockMatrix):
    """DequantizeLinear, on codes that are stored by row."""

    _shaped_codes: Value | None = None

    @staticmethod
    def bytes_of(stored: StoredMatrix, dtype: DType) -> int:
        per_block = dtype.bitwidth + (4 if stored.has_zeros else 0)
        return stored.rows * (stored.columns * stored.bits + stored.blocks * per_block) // 8

    def product(self, x: Value) -> Value:
        if not self._g.target.quantized.rearranges_codes:
            return self._g.MatMul(x, self._g.transpose(self.whole()))
        # Blocks along the first axis are the form that runtimes fuse with MatMul.
        return self._g.MatMul(x, self._dequantized(self._transposed_parts(), 0))

    def biased(self, product: Value, bias: Value) -> Value:
        # ONNX Runtime would join an Add and the activation after it into a Gemm that it then cannot fuse.
        return self._g.Sum(product, bias)

    def rows_at(self, indices: Value) -> Value:
        g = self._g
        assert self._stored.bits == 8, "Gather has no 4-bit types"
        if DType.INT8 in g.target.absent_dtypes:
            return g.Gather(self.whole(), indices)
        codes, scales = (g.Gather(part, indices) for part in self._parts)
        if self._stored.is_by_channel:
            return g.cast(codes, self._dtype) * g.unsqueeze(scales, -1)
        return self._dequantized([codes, scales], indices.rank)

    def whole(self) -> Value:
        """The matrix as floats."""
        return self._dequantized(self._parts, 1)

    def shaped(self, dims: tuple) -> Value:
        """The floats in the weight's own shape. DequantizeLinear comes last if it can, as runtimes expect."""
        g, stored = self._g, self._stored
        if not stored.is_by_channel or len(dims) == 2 or dims[0] != stored.rows:
            return g.reshape(self.whole(), dims)
        if self._shaped_codes is None:
            self._shaped_codes = self._weight(
                "codes", partial(_codes_in, stored, DType.INT8), DType.INT8, *dims
            )
        typed = Type(self._dtype, dims)
        return g.DequantizeLinear(self._shaped_codes, self._channel_scales, axis=0, outputs=typed)

    @cached_property
    def _channel_scales(self) -> Value:
        stored = self._stored
        return self._weight("scales", lambda: stored.scales().numpy(), self._dtype, stored.rows)

    def _transposed_parts(self) -> list[Value]:
        """A runtime folds these when it loads the file.

        That gives the product its own copy. ONNX Runtime fuses none that is shared, and fails on one that
        is outside the product's branch or loop.
        """
        return [self._g.transpose(part) if part.rank == 2 else part for part in self._parts]

    def _dequantized(self, parts: list[Value], axis: int) -> Value:
        g, (codes, scales, *_) = self._g, parts
        typed = Type(self._dtype, codes.dims)
        if self._stored.is_by_channel:
            return g.DequantizeLinear(codes, scales, axis=1 - axis, outputs=typed)
        return g.DequantizeLinear(*parts, axis=axis, block_size=self._stored.block, outputs=typed)

    @cached_property
    def _parts(self) -> list[Value]:
        stored = self._stored
        dtype = DType.UINT4 if stored.has_zeros else DType.INT4 if stored.bits == 4 else DType.INT8
        parts = [
            self._part("codes", partial(_codes_in, stored, dtype), dtype, stored.columns),
            self._channel_scales
            if stored.is_by_channel
            else self._part("scales", lambda: stored.scales().numpy(), self._dtype, stored.blocks),
        ]
        if stored.has_zeros:
            parts.append(self._part("zeros", lambda: stored.zeros().numpy(), dtype, stored.blocks))
        return parts

    def _part(self, name: str, read: Callable[[], np.ndarray], dtype: DType, width: int) -> Value:
        return self._weight(name, read, dtype, self._stored.rows, width)


class TransposedMatrix(StandardMatrix):
    """The same, stored as its one product in the main graph reads it."""

    def product(self, x: Value) -> Value:
        return self._g.MatMul(x, self._dequantized(self._parts, 0))

    def _part(self, name: str, read: Callable[[], np.ndarray], dtype: DType, width: int) -> Value:
        return self._weight(name, lambda: read().T, dtype, width, self._stored.rows)


class ContribMatrix(BlockMatrix):
    """MatMulNBits and GatherBlockQuantized, which read the same bytes."""

    accuracy_level = _INT8_KERNELS

    @staticmethod
    def bytes_of(stored: StoredMatrix, dtype: DType) -> int:
        zeros = -(-stored.blocks // 2) if stored.bits == 4 else 0
        per_block = stored.block * stored.bits + stored.scale_dtype.bitwidth
        return stored.rows * (stored.blocks * per_block // 8 + zeros)

    def product(self, x: Value) -> Value:
        stored = self._stored
        return self._emit(
            "MatMulNBits",
            [x, self._codes],
            (*x.dims[:-1], stored.rows),
            K=stored.columns,
            N=stored.rows,
            accuracy_level=self.accuracy_level,
        )

    def rows_at(self, indices: Value) -> Value:
        g, stored = self._g, self._stored
        rows = self._emit(
            "GatherBlockQuantized",
            [g.reshape(self._codes, [stored.rows, -1]), indices],
            (*indices.dims, stored.blocks * stored.block),
            gather_axis=0,
            quantize_axis=1,
        )
        return g.narrow(rows, -1, 0, stored.columns)

    def _emit(self, op_type: str, operands: list[Value], dims: tuple, **attributes: int) -> Value:
        g, stored = self._g, self._stored
        # The runtime folds this cast when it loads the file.
        operands = [
            *operands,
            g.cast(self._scales, self._dtype),
            *([self._zeros] if stored.bits == 4 else []),
        ]
        attributes |= {"bits": stored.bits, "block_size": stored.block}
        return g.custom_op(CONTRIB, op_type, *operands, outputs=Type(self._dtype, dims), **attributes)

    @cached_property
    def _codes(self) -> Value:
        stored = self._stored

        def read() -> np.ndarray:
            padding = (0, 0), (0, -stored.columns % stored.block)
            codes = np.pad(stored.codes().numpy(), padding, constant_values=2 ** (stored.bits - 1))
            return _in_pairs(codes) if stored.bits == 4 else codes

        return self._weight(
            "codes", read, DType.UINT8, stored.rows, stored.blocks, stored.block * stored.bits // 8
        )

    @cached_property
    def _scales(self) -> Value:
        stored = self._stored
        return self._weight(
            "scales", lambda: stored.scales().numpy(), stored.scale_dtype, stored.rows, stored.blocks
        )

    @cached_property
    def _zeros(self) -> Value:
        stored = self._stored
        width = -(-stored.blocks // 2)
        return self._weight(
            "zeros", lambda: _in_pairs(stored.zeros().numpy()), DType.UINT8, stored.rows, width
        )


def _codes_in(stored: StoredMatrix, dtype: DType) -> np.ndarray:
    """The codes as the dtype counts them. A signed one has the middle level at 0."""
    return (stored.codes().numpy() - np.uint8(-dtype.min)).view(np.int8)


def _in_pairs(nibbles: np.ndarray) -> np.ndarray:
    """Each row with two numbers to a byte, the first in the low bits."""
    even = np.pad(nibbles, ((0, 0), (0, nibbles.shape[1] % 2)))
    return even[:, ::2] | even[:, 1::2] << 4
