"""ONNX operators in NumPy, for constant folding. Each takes a node's inputs, then its attributes."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fx2onnx.builder import DType

Array: TypeAlias = np.ndarray


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return a / b
    return (a - np.fmod(a, b)) // b  # truncates


def _cast(x: Array, to: int, **_: Any) -> Array:
    return x.astype(DType(to).numpy())


def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)])


def _slice(x: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        # Unlike Python, ONNX starts a backward slice at the first element when the start lies before it.
        start = max(int(starts[i]), -x.shape[axis])
        index[axis] = slice(start, int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _split(x: Array, split: Array | None = None, axis: int = 0, num_outputs: int = 1) -> list[Array]:
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else split
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _gather_elements(x: Array, indices: Array, axis: int = 0) -> Array:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return x[tuple(index)]


def _scatter_nd(x: Array, indices: Array, updates: Array) -> Array:
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def _range(start: Array, limit: Array, delta: Array) -> Array:
    return np.arange(int(start), int(limit), int(delta))


def _trilu(x: Array, k: Any = 0, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, int(np.reshape(k, ())))


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def evaluate(x: Array, axes: Any = (), keepdims: int = 1) -> Array:
        return reduce(x, axis=tuple(axes) or None, keepdims=bool(keepdims))

    return evaluate


def _sum(x: Array, **options: Any) -> Array:
    return np.sum(x, dtype=None if x.dtype.kind in "iu" else np.float64, **options)


def _rounded_once(function: Callable[..., Array]) -> Callable[..., Array]:
    """Computes in float64, so that the result does not depend on this machine's vector instructions."""
    return lambda *arrays: function(*(array.astype(np.float64) for array in arrays))


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        return np.power(base, exponent.astype(base.dtype))
    return _rounded_once(np.power)(base, exponent)


EVALUATORS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Cast": _cast,
    "Ceil": np.ceil,
    "Clip": _clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": lambda shape, value=0: np.full(shape, np.asarray(value).reshape(())),
    "Cos": _rounded_once(np.cos),
    "Div": _divide,
    "Equal": np.equal,
    "Exp": _rounded_once(np.exp),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "GatherND": lambda x, indices: x[tuple(np.moveaxis(indices, -1, 0))],
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": _rounded_once(np.log),
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": _power,
    "Range": _range,
    "Reciprocal": _rounded_once(np.reciprocal),
    "ReduceL1": _reduction(lambda x, **options: _sum(np.abs(x), **options)),
    "ReduceL2": _reduction(lambda x, **options: np.sqrt(_sum(np.square(x, dtype=np.float64), **options))),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceSum": _reduction(_sum),
    "Reshape": _reshape,
    "Round": np.rint,
    "ScatterND": _scatter_nd,
    "Sigmoid": _rounded_once(lambda x: 1 / (1 + np.exp(-x))),
    "Sin": _rounded_once(np.sin),
    "Slice": _slice,
    "Split": _split,
    "Sqrt": np.sqrt,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes)),
    "Sub": np.subtract,
    "Tanh": _rounded_once(np.tanh),
    "Tile": np.tile,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Trilu": _trilu,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Where": np.where,
    "Xor": np.logical_xor,
}
# The functions above take these attributes only at their defaults.
DEFAULTS_ONLY = {"batch_dims": 0, "noop_with_empty_axes": 0, "reduction": "none"}
