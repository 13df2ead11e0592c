"""Shape functions of our own, for operators where torch's fix a size, or hold for the example only.

A rule is written like a meta kernel: it takes fake tensors and `SymInt`s, and returns fake tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx2onnx.capture.symbols import Symbols
from fx2onnx.capture.types import contiguous_strides
from fx2onnx.operators import Operators, overloads_of
from fx2onnx.symbolic import expr_of

aten = torch.ops.aten

SHAPE_RULES: dict[OpOverload, Callable[..., Any]] = {}

# Their results' sizes have one formula, whatever their shape functions ask along the way.
_ONE_FORMULA = frozenset(
    overloads_of(
        *(aten.addmm, aten.baddbmm, aten.bmm, aten.linear, aten.matmul, aten.mm, aten.einsum),
        *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.embedding),
        *(aten.batch_norm, aten.group_norm, aten.layer_norm, aten.rms_norm, aten.softmax, aten.log_softmax),
        *(aten.cat, aten.stack, aten.expand, aten.permute, aten.transpose, aten.unsqueeze, aten.flatten),
        *(aten.clone, aten.contiguous, aten.to, aten._to_copy, aten.copy, aten.mean, aten.sum),
    )
)
_END = 2**62


def infers(*operators: Operators) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        SHAPE_RULES.update(dict.fromkeys(overloads_of(*operators), rule))
        return rule

    return register


def has_one_formula(op: OpOverload) -> bool:
    return op in SHAPE_RULES or op in _ONE_FORMULA or torch.Tag.pointwise in op.tags


def symbols_of(fake: Tensor) -> Symbols:
    return fake.fake_mode.shape_env  # type: ignore[attr-defined]


def data_dependent_size(fake: Tensor) -> torch.SymInt:
    """A size that the contents of the arguments decide."""
    size = symbols_of(fake).create_unbacked_symint()
    symbols_of(fake).constrain_symbol_range(size.node.expr, 0, _END)
    return size


def _strided(x: Tensor, shape: Sequence[Any], strides: Sequence[Any]) -> Tensor:
    return x.as_strided(shape, strides, 0)


def _axis(x: Tensor, dim: int) -> int:
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(f"Dimension {dim} is out of range for a tensor of {x.ndim} dimensions")
    return dim % x.ndim


def _resized(x: Tensor, dim: int, length: Any, step: Any = 1) -> Tensor:
    shape, strides = list(x.shape), list(x.stride())
    shape[dim], strides[dim] = length, strides[dim] * step
    return _strided(x, shape, strides)


def _larger(a: Any, b: Any) -> Any:
    return a if statically_known_true(a >= b) else b if statically_known_true(b >= a) else torch.sym_max(a, b)


def _smaller(a: Any, b: Any) -> Any:
    return b if statically_known_true(a >= b) else a if statically_known_true(b >= a) else torch.sym_min(a, b)


def _position(bound: Any, size: Any) -> Any:
    """Where a slice bound falls, or None if not even its sign is known."""
    if statically_known_true(bound >= _END):
        return size
    if statically_known_true(bound >= 0):
        return _smaller(bound, size)
    return _larger(bound + size, 0) if statically_known_true(bound < 0) else None


@infers(aten.slice.Tensor)
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    torch._check(step > 0, lambda: "slice step must be positive")
    dim = _axis(x, dim)
    size, start, end = x.shape[dim], 0 if start is None else start, _END if end is None else end
    first, last = _position(start, size), _position(end, size)
    if first is None or last is None:
        symbols = symbols_of(x)
        hints = [symbols.hint(expr_of(symbols.unwrap(n))) for n in (size, start, end, step)]
        length = symbols.wrap(
            symbols.new_size(None if None in hints else len(range(hints[0])[slice(*hints[1:])]))
        )
    elif statically_known_true(start < 0) and last is size:
        length = (_smaller(-start, size) + step - 1) // step
    else:
        # A start past the end needs no clamping of its own.
        length = (
            _larger(last - (start if statically_known_true(start >= 0) else first), 0) + step - 1
        ) // step
    return _resized(x, dim, length, step)


@infers(aten.narrow.default)
def _narrow(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    dim = _axis(x, dim)
    torch._check(start + length <= x.shape[dim], lambda: "start + length exceeds the dimension's size")
    return _resized(x, dim, length)


@infers(aten.select.int)
def _select(x: Tensor, dim: int, index: Any) -> Tensor:
    dim = _axis(x, dim)
    in_range = (index >= -x.shape[dim]) & (index < x.shape[dim])
    torch._check_index(in_range, lambda: f"index {index} is out of range for dimension {dim}")
    return _strided(x, x.shape[:dim] + x.shape[dim + 1 :], x.stride()[:dim] + x.stride()[dim + 1 :])


def _spelt_out(x: Tensor, shape: Sequence[Any]) -> list[Any]:
    free = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size == -1]
    sizes, others = list(shape), math.prod(size for axis, size in enumerate(shape) if axis not in free)
    if len(free) > 1 or (free and statically_known_true(others == 0)):
        raise RuntimeError(f"the size -1 in shape {sizes} is ambiguous")
    if free:
        sizes[free[0]] = x.numel() // others
    torch._check(math.prod(sizes) == x.numel(), lambda: f"shape {list(shape)} does not fit {list(x.shape)}")
    return sizes


def _view_strides(x: Tensor, shape: Sequence[Any]) -> Sequence[Any] | None:
    """The strides that show x in this shape, or None if it must be copied."""
    runs: list[
        tuple[Any, Any]
    ] = []  # (length, stride) of each stretch of evenly spaced elements, innermost first
    for size, stride in zip(reversed(x.shape), reversed(x.stride())):
        if runs and (size == 1 or stride == runs[-1][0] * runs[-1][1]):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    strides, covered = [], 1
    for size in reversed(shape):
        if len(runs) > 1 and covered == runs[0][0]:
            runs, covered = runs[1:], 1
        strides.append(covered * (runs[0][1] if runs else 1))
        covered *= size
    return strides[::-1] if len(runs) < 2 or (len(runs) == 1 and covered == runs[0][0]) else None


@infers(aten.reshape.default)
def _reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    shape = _spelt_out(x, shape)
    strides = _view_strides(x, shape)
    return x.new_empty(shape) if strides is None else _strided(x, shape, strides)


@infers(aten.view.default, aten._unsafe_view.default)
def _view(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Never refused for its strides: eager's kernels may have laid x out otherwise than its fake."""
    shape = _spelt_out(x, shape)
    symbols = symbols_of(x)
    dense = map(symbols.wrap, contiguous_strides([symbols.unwrap(size) for size in shape]))
    return _strided(x, shape, _view_strides(x, shape) or list(dense))


@infers(aten.scaled_dot_product_attention.default)
def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    torch._check(query.shape[-1] == key.shape[-1], lambda: "queries and keys differ in their last size")
    torch._check(key.shape[-2] == value.shape[-2], lambda: "keys and values differ in length")
    kept = 3 if kwargs.get("enable_gqa") else 2
    batch = torch.broadcast_shapes(*(x.shape[:-kept] for x in (query, key, value)))
    return query.new_empty([*batch, *query.shape[-kept:-1], value.shape[-1]])
