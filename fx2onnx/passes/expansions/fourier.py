"""The expansion of the discrete Fourier transform, as a product with its matrix."""

import math

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import Size, is_static
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import first_input, integers, operand, result_of

# The matrix grows with the square of the length. It is stored up to the first, and computed up to the second.
_LONGEST_STORED, _LONGEST = 1024, 8192


@expands("DFT", since=17)
def multiply_by_waves(g: Builder, node: ir.Node) -> Value | None:
    """Multiplies the real and the imaginary parts by the cosines and sines."""
    x, inverse = first_input(node), attribute(node, "inverse", 0)
    default = [attribute(node, "axis", 1)] if g.spelling < 20 else [-2]
    axes = default if operand(node, 2) is None else integers(operand(node, 2))
    if axes is None or operand(node, 1) is not None or (inverse and attribute(node, "onesided")):
        return None
    axis = axes[0] % x.rank
    length, bins = x.dims[axis], result_of(node).dims[axis]
    if is_static(length) and length > _LONGEST:
        return None
    cos, sin = _waves(g, length, bins, inverse, x.dtype)
    x = g.movedim(x, axis, -2)
    a = g.Gather(x, 0, axis=-1)
    real, imaginary = a @ cos, a @ sin
    if x.dims[-1] == 2:
        b = g.Gather(x, 1, axis=-1)
        real, imaginary = real - b @ sin, imaginary + b @ cos
    z = g.movedim(g.stack([real, imaginary], -1), -2, axis)
    return z / length if inverse else z


def _waves(g: Builder, length: Size, bins: Size, inverse: bool, dtype: DType) -> list[Value]:
    """The cosines and the sines, by sample and by bin."""
    turn = math.tau if inverse else -math.tau
    if isinstance(length, int) and length <= _LONGEST_STORED:
        table = np.outer(np.arange(length), np.arange(int(bins))) % length * (turn / length)
        return [g.constant(wave(table), dtype) for wave in (np.cos, np.sin)]
    steps = g.Mod(g.unsqueeze(g.arange(0, length), 1) * g.arange(0, bins), length)
    angles = g.cast(steps, dtype) * (turn / g.value(length, dtype))
    return [g.Cos(angles), g.Sin(angles)]
