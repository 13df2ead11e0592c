"""Discrete Fourier transforms, one axis at a time.

ONNX Runtime's float32 DFT is accurate only at powers of two: at 16,000 points it keeps two digits. So other
lengths are a matrix product when they are short and static, and are computed in float64 otherwise.
"""

from collections.abc import Sequence

import numpy as np
import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.core.symbolic import Size
from fx2onnx.lowering.registry import lowers

aten = torch.ops.aten

_MOST_MATRIX_ELEMENTS = 2**18


@lowers(aten._fft_c2c, complex=True)
def complex_to_complex(g: Builder, z: Value, dims: Sequence[int], normalization: int, forward: bool) -> Value:
    for axis in dims:
        z = _transform(g, z, axis, normalization, inverse=not forward)
    return z


@lowers(aten._fft_r2c, complex=True)
def real_to_complex(g: Builder, x: Value, dims: Sequence[int], normalization: int, onesided: bool) -> Value:
    z = _transform(g, g.unsqueeze(x, -1), dims[-1], normalization, onesided=onesided)
    return complex_to_complex(g, z, dims[:-1], normalization, forward=True)


@lowers(aten._fft_c2r, complex=True)
def complex_to_real(g: Builder, z: Value, dims: Sequence[int], normalization: int, length: Size) -> Value:
    """The missing half mirrors the given one, so counting the given bins twice gives the same real part."""
    z, axis = complex_to_complex(g, z, dims[:-1], normalization, forward=False), dims[-1]
    bins = length // 2 + 1
    twice = g.arange(0, bins) * 2
    counts = g.cast((twice > 0) & (twice < length), z.dtype) + 1
    half = g.narrow(z, axis, 0, bins) * g.unsqueeze(counts, *range(1, z.rank - axis))
    pads: list[Size] = [0] * (2 * z.rank)
    pads[z.rank + axis] = length - bins
    return g.Gather(_transform(g, g.Pad(half, pads), axis, normalization, inverse=True), 0, axis=-1)


def _transform(
    g: Builder, x: Value, axis: int, normalization: int, inverse: bool = False, onesided: bool = False
) -> Value:
    """The last axis of x holds one part or two. The sums are divided by `sqrt(length) ** normalization`."""
    length, dtype = x.dims[axis], x.dtype
    bins = length // 2 + 1 if onesided else length
    if not isinstance(length, int) or length & (length - 1):
        if isinstance(length, int) and length * int(x.dims[-1]) * int(bins) * 2 <= _MOST_MATRIX_ELEMENTS:
            return _multiply(g, x, axis, _basis(length, int(bins), inverse) / length ** (normalization / 2))
        if g.supports("DFT"):  # its expansion is accurate as it is
            x = g.cast(x, DType.DOUBLE)

    typed = Type(x.dtype, (*x.dims[:axis], bins, *x.dims[axis + 1 : -1], 2))
    z = g.DFT(x, None, axis, inverse=inverse, onesided=onesided, outputs=typed)
    if power := inverse - normalization / 2:  # ONNX's inverse has divided by the length
        z = z * (length**power if isinstance(length, int) else g.Pow(g.value(length, z.dtype), power))
    return g.cast(z, dtype)


def _basis(length: int, bins: int, inverse: bool) -> np.ndarray:
    """Indexed by sample, its part, bin, and its part."""
    turns = np.outer(np.arange(length), np.arange(bins)) % length / length
    waves = np.exp(2j * np.pi * (turns if inverse else -turns))
    by_part = np.stack([waves, 1j * waves], 1)
    return np.stack([by_part.real, by_part.imag], -1)


def _multiply(g: Builder, x: Value, axis: int, basis: np.ndarray) -> Value:
    x = g.movedim(x, axis, -2)
    *batch, length, parts = x.dims
    matrix = basis[:, : int(parts)].reshape(int(length * parts), -1)
    sums = g.reshape(x, [*batch, length * parts]) @ g.constant(matrix, x.dtype)
    return g.movedim(g.reshape(sums, [*batch, *basis.shape[2:]]), -2, axis)
