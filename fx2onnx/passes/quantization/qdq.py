"""Emits QuantizeLinear and DequantizeLinear in the patterns that runtimes turn into integer kernels."""

from collections.abc import Callable

import onnx_ir as ir
from torch import Tensor

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.builder.metadata import MetaKey
from fx2onnx.passes.quantization.grids import Grid
from fx2onnx.passes.simplify.constant_folding import lazy_weight

# On a float value: its levels on a grid, and the graph that they can be read in, or None for all.
_LEVELS = MetaKey[dict[tuple[Grid, ir.Graph | None], Value]]("levels")
_STORED = MetaKey[dict[str, Value]]("stored")  # on a float weight: the initializers that replace it


def enter(g: Builder, x: Value, grid: Grid, axis: int = 1) -> Value:
    """`x / grid.factors` as an integer kernel reads it. Levels that `x` was made from are read directly."""
    known = _LEVELS.setdefault(x, {})
    levels = known.get((grid, None)) or known.get((grid, g.graph))
    if levels is None:
        levels = known[grid, g.graph] = _quantize(g, scaled(g, x, 1 / grid.factors, axis), grid)
    return _dequantize(g, levels, grid)


def rounded_already(g: Builder, x: Value) -> Value:
    """`x` from its levels, if a layer of this graph has rounded it to a grid without factors. Else `x`."""
    grids = (grid for grid, graph in _LEVELS.get(x) or {} if graph is g.graph and (grid.factors == 1).all())
    return next((enter(g, x, grid) for grid in grids), x)


def leave(g: Builder, y: Value, grid: Grid) -> Value:
    """The result `y` of an integer kernel, which is divided by `grid.factors`, as the float graph has it."""
    levels = _quantize(g, y, grid)
    # Also factors of 1: ONNX Runtime would quantize a float layer that it found between a pair.
    result = _dequantize(g, levels, grid) * along(g, grid.factors, 1, y.rank)
    result.retype(y.typed)
    _LEVELS.set(result, {(grid, None): levels})
    return result


def scaled(g: Builder, x: Value, factors: Tensor, axis: int) -> Value:
    """`x` with each channel multiplied by its factor."""
    return x if (factors == 1).all() else g.Mul(x, along(g, factors, axis, x.rank), outputs=x.typed)


def along(g: Builder, vector: Tensor, axis: int, rank: int) -> Value:
    """The vector as a constant that broadcasts along one axis of a tensor of this rank."""
    return g.constant(vector.numpy().reshape(-1, *[1] * (rank - 1 - axis % rank)))


def stored_codes(g: Builder, weight: Value, name: str, read: Callable[[], Tensor], dims: tuple) -> Value:
    """The int8 initializer that replaces a weight, which all its readers share."""
    made = _STORED.setdefault(weight, {})
    if name not in made:
        made[name] = lazy_weight(g, lambda: read().numpy(), Type(DType.INT8, dims), name)
    return made[name]


def by_channel(g: Builder, codes: Value, steps: Tensor, axis: int) -> Value:
    """A weight or a bias as an integer kernel reads it."""
    zeros = g.constant([0] * len(steps), DType.INT8) if codes.dtype == DType.INT8 else None
    typed = Type(DType.FLOAT, codes.dims)
    return g.DequantizeLinear(codes, g.constant(steps.numpy()), zeros, axis=axis, outputs=typed)


def as_floats(g: Builder, codes: Value, steps: Tensor, axis: int) -> Value:
    """A weight as a float kernel reads it."""
    if DType.INT8 in g.target.absent_dtypes:
        return by_channel(g, codes, steps, axis)
    # Runtimes fold these when they load the file, which they do not for DequantizeLinear.
    return g.cast(codes, DType.FLOAT) * along(g, steps, axis, codes.rank)


def _quantize(g: Builder, x: Value, grid: Grid) -> Value:
    step, zero = _parameters(g, grid)
    return g.QuantizeLinear(x, step, zero, outputs=Type(zero.dtype, x.dims))


def _dequantize(g: Builder, levels: Value, grid: Grid) -> Value:
    return g.DequantizeLinear(levels, *_parameters(g, grid), outputs=Type(DType.FLOAT, levels.dims))


def _parameters(g: Builder, grid: Grid) -> tuple[Value, Value]:
    dtype = DType.UINT8 if g.target.quantized.activations == "unsigned" else DType.INT8
    return g.constant(grid.step, DType.FLOAT), g.constant(grid.zero + dtype.min, dtype)
