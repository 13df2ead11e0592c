"""Expansions of the Fourier transforms, as products with matrices of waves.

A short static length takes one matrix. Any other takes two small ones, so that memory stays linear in it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import Size, ceil_div, is_static, minimum, product
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import first_input, integers, operand, result_of

_LONGEST_SIDE = 1024  # of a matrix that is stored in the file
_DIGIT = 128  # the base in which squares are reduced


class _Complex(NamedTuple):
    """A complex tensor as two real ones."""

    real: Value
    imaginary: Value | None  # None for zeros

    def map(self, function: Callable[[Value], Value]) -> "_Complex":
        return _Complex(function(self.real), self.imaginary and function(self.imaginary))

    def times(
        self, other: "_Complex", multiply: Callable[[Value, Value], Value] = Value.__mul__
    ) -> "_Complex":
        (a, b), (c, d) = self, other
        real = multiply(a, c) - multiply(b, d) if b and d else multiply(a, c)
        crossed = [multiply(p, q) for p, q in ((a, d), (b, c)) if p and q]
        return _Complex(real, sum(crossed[1:], crossed[0]))

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, self.imaginary and -self.imaginary)


@expands("STFT", since=17)
def transform_frames(g: Builder, node: ir.Node) -> Value | None:
    """Gathers the frames, and takes the DFT of each."""
    signal, steps, window = first_input(node), integers(operand(node, 1)), operand(node, 2)
    lengths = integers(operand(node, 3)) if window is None else window.dims
    if not (steps and lengths):
        return None
    signal = signal if signal.rank == 3 else g.unsqueeze(signal, -1)
    starts = g.arange(0, signal.dims[1] - lengths[0] + 1, steps[0])
    frames = g.Gather(signal, g.unsqueeze(starts, 1) + g.arange(0, lengths[0]), axis=1)
    frames = frames if window is None else frames * g.unsqueeze(window, 1)
    return g.DFT(frames, None, 2, onesided=attribute(node, "onesided", 1), outputs=result_of(node).typed)


@expands("DFT", since=17)
def multiply_by_waves(g: Builder, node: ir.Node) -> Value | None:
    """Multiplies the real and the imaginary parts by cosines and sines."""
    x, inverse, onesided = first_input(node), attribute(node, "inverse", 0), attribute(node, "onesided", 0)
    default = [attribute(node, "axis", 1)] if g.spelling < 20 else [-2]
    axes = default if operand(node, 2) is None else integers(operand(node, 2))
    if axes is None or operand(node, 1) is not None or (inverse and onesided):
        return None
    axis, dtype = axes[0] % x.rank, x.dtype
    x = g.movedim(g.cast(x, dtype if dtype == DType.DOUBLE else DType.FLOAT), axis, -2)
    *batch, length, parts = x.dims
    bins, turn = length // 2 + 1 if onesided else length, math.tau if inverse else -math.tau
    z = _Complex(g.Gather(x, 0, axis=-1), g.Gather(x, 1, axis=-1) if parts == 2 else None)
    if isinstance(length, int) and length <= _LONGEST_SIDE:
        z = z.times(_waves(g, length, bins, length, turn, x.dtype), Value.__matmul__)
    else:
        z = z.map(lambda part: g.reshape(part, [product(batch), length]))
        factor = _factor_of(length)
        z = _in_two_steps(g, factor, length // factor, turn, x.dtype)(z) if factor else _by_chirps(g, z, turn)
        z = z.map(lambda part: g.reshape(g.narrow(part, 1, 0, bins), [*batch, bins]))
    result = g.movedim(g.stack(list(filter(None, z)), -1), -2, axis)
    return g.cast(result / length if inverse else result, dtype)


def _factor_of(length: Size) -> int | None:
    """The larger of two factors that are both short enough for a stored matrix, as close as can be."""
    if not isinstance(length, int):
        return None
    return next((n for n in range(math.isqrt(length - 1) + 1, _LONGEST_SIDE + 1) if not length % n), None)


def _in_two_steps(
    g: Builder, rows: Size, columns: Size, turn: float, dtype: DType
) -> Callable[[_Complex], _Complex]:
    """Cooley and Tukey's transform of signals of `rows * columns` samples: down the columns, then across."""
    length = rows * columns
    down, across = (_waves(g, size, size, size, turn, dtype) for size in (rows, columns))
    twiddles = _waves(g, rows, columns, length, turn, dtype)

    def transform(z: _Complex) -> _Complex:
        count = z.real.dims[0]
        z = down.times(z.map(lambda part: g.reshape(part, [count, rows, columns])), Value.__matmul__)
        z = z.times(twiddles).times(across, Value.__matmul__)
        return z.map(lambda part: g.reshape(g.transpose(part), [count, length]))

    return transform


def _by_chirps(g: Builder, z: _Complex, turn: float) -> _Complex:
    """Bluestein's transform, as a convolution whose length is ours to choose. Only the first bins count."""
    length, dtype = z.real.dims[1], z.real.dtype
    # Near the square root, yet in the integer arithmetic that runtimes accept for shapes.
    rows = math.isqrt(2 * length) if isinstance(length, int) else minimum(length // 32 + 8, _LONGEST_SIDE)
    columns = ceil_div(2 * length, rows)
    total, transform = rows * columns, _in_two_steps(g, rows, columns, -math.tau, dtype)
    lags = g.unsqueeze(g.arange(0, total), 0)
    chirp = _phases(g, _squares(g, g.Min(lags, total - lags), 2 * length), 2 * length, turn, dtype)
    padded = z.map(lambda part: g.Pad(part, [0, 0, 0, total - length]))
    spectrum = transform(padded.times(chirp)).times(transform(chirp.conjugate()))
    return transform(spectrum.conjugate()).conjugate().times(chirp.map(lambda part: part / total))


def _squares(g: Builder, x: Value, modulus: Size) -> Value:
    """`x * x % modulus`, digit by digit, so that it fits the runtimes that compute in 32 bits."""
    rest = g.Mod(x * (x / _DIGIT**2), modulus)
    for digit in g.Mod(x / _DIGIT, _DIGIT), g.Mod(x, _DIGIT):
        rest = g.Mod(rest * _DIGIT + x * digit, modulus)
    return rest


def _waves(g: Builder, rows: Size, columns: Size, period: Size, turn: float, dtype: DType) -> _Complex:
    """The matrix of `exp(i * turn * row * column / period)`."""
    if is_static(rows, columns, period) and max(rows, columns) <= _LONGEST_SIDE:
        angles = np.outer(np.arange(int(rows)), np.arange(int(columns))) % period * (turn / period)
        return _Complex(g.constant(np.cos(angles), dtype), g.constant(np.sin(angles), dtype))
    steps = g.Mod(g.unsqueeze(g.arange(0, rows), 1) * g.arange(0, columns), period)
    return _phases(g, steps, period, turn, dtype)


def _phases(g: Builder, steps: Value, period: Size, turn: float, dtype: DType) -> _Complex:
    angles = g.cast(steps, dtype) * (turn / g.value(period, dtype))
    return _Complex(g.Cos(angles), g.Sin(angles))
