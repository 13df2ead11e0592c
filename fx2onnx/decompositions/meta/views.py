"""Meta functions for views, by formulas that hold at every size."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx2onnx.capture.shapes.meta_registry import LARGEST_SIZE, register_meta, shape_env_of
from fx2onnx.core.symbolic import ceil_div, expr_of
from fx2onnx.core.types import contiguous_strides

aten = torch.ops.aten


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


@register_meta(aten.permute.default)
def _permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [_axis(x, dim) for dim in dims]
    torch._check(sorted(order) == list(range(x.ndim)), lambda: f"{dims} is no order of {x.ndim} dimensions")
    return _strided(x, [x.shape[axis] for axis in order], [x.stride(axis) for axis in order])


@register_meta(aten.transpose.int)
def _transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[_axis(x, dim0)], order[_axis(x, dim1)] = dim1, dim0
    return _permute(x, order)


@register_meta(aten.unsqueeze.default)
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    if not -x.ndim - 1 <= dim <= x.ndim:
        raise IndexError(f"Dimension {dim} is out of range for a tensor of {x.ndim + 1} dimensions")
    dim %= x.ndim + 1
    shape, strides = list(x.shape), list(x.stride())
    strides.insert(dim, shape[dim] * strides[dim] if dim < x.ndim else 1)
    shape.insert(dim, 1)
    return _strided(x, shape, strides)


def _larger(a: Any, b: Any) -> Any:
    return a if statically_known_true(a >= b) else b if statically_known_true(b >= a) else torch.sym_max(a, b)


def _smaller(a: Any, b: Any) -> Any:
    return b if statically_known_true(a >= b) else a if statically_known_true(b >= a) else torch.sym_min(a, b)


def _is_negative(bound: Any) -> bool:
    """Whether a slice bound is certainly below 0, as `-n` is where the model has made sure of `n > 0`."""
    if not isinstance(is_below := bound < 0, torch.SymBool):
        return is_below
    shape_env: Any = is_below.node.shape_env  # the trace's own
    return bool(shape_env.implied(is_below.node.expr))


def _position(bound: Any, size: Any) -> Any:
    """Where a slice bound falls, or None if not even its sign is known."""
    if statically_known_true(bound >= LARGEST_SIZE):
        return size
    if statically_known_true(bound >= 0):
        return _smaller(bound, size)
    return _larger(bound + size, 0) if _is_negative(bound) else None


@register_meta(aten.slice.Tensor)
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    torch._check(step > 0, lambda: "slice step must be positive")
    dim = _axis(x, dim)
    size, start, end = x.shape[dim], 0 if start is None else start, LARGEST_SIZE if end is None else end
    first, last = _position(start, size), _position(end, size)
    if first is None or last is None:
        shape_env = shape_env_of(x)
        hints = [shape_env.hint(expr_of(shape_env.unwrap(n))) for n in (size, start, end, step)]
        length = shape_env.wrap(
            shape_env.new_size(None if None in hints else len(range(hints[0])[slice(*hints[1:])]))
        )
    elif isinstance(start, int) and start == 0 and last is size:  # its formula need not show that size >= 0
        length = (size + step - 1) // step
    elif _is_negative(start) and last is size:
        length = (_smaller(-start, size) + step - 1) // step
    else:
        # A start past the end needs no clamping of its own.
        length = (
            _larger(last - (start if statically_known_true(start >= 0) else first), 0) + step - 1
        ) // step
    return _resized(x, dim, length, step)


@register_meta(aten.narrow.default)
def _narrow(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    dim = _axis(x, dim)
    torch._check(start + length <= x.shape[dim], lambda: "start + length exceeds the dimension's size")
    return _resized(x, dim, length)


@register_meta(aten.select.int)
def _select(x: Tensor, dim: int, index: Any) -> Tensor:
    dim = _axis(x, dim)
    in_range = (index >= -x.shape[dim]) & (index < x.shape[dim])
    torch._check_index(in_range, lambda: f"index {index} is out of range for dimension {dim}")
    return _strided(x, x.shape[:dim] + x.shape[dim + 1 :], x.stride()[:dim] + x.stride()[dim + 1 :])


def _inferred_shape(x: Tensor, shape: Sequence[Any]) -> list[Any]:
    """The shape with its -1 worked out, after checking that it fits x."""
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
    runs: list[tuple[Any, Any]] = []  # (length, stride) of each evenly spaced stretch, innermost first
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


@register_meta(aten.reshape.default)
def _reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    shape = _inferred_shape(x, shape)
    strides = _view_strides(x, shape)
    return x.new_empty(shape) if strides is None else _strided(x, shape, strides)


@register_meta(aten.flatten.using_ints)
def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    if not x.ndim:
        return _reshape(x, [1])
    first, last = _axis(x, start_dim), _axis(x, end_dim)
    torch._check(first <= last, lambda: "start_dim cannot come after end_dim")
    merged = math.prod(x.shape[first : last + 1])
    return x if first == last else _reshape(x, [*x.shape[:first], merged, *x.shape[last + 1 :]])


@register_meta(aten.view.default, aten._unsafe_view.default)
def _view(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """Accepts any strides, since eager's kernels may have laid x out otherwise than its fake tensor."""
    shape = _inferred_shape(x, shape)
    shape_env = shape_env_of(x)
    dense = map(shape_env.wrap, contiguous_strides([shape_env.unwrap(size) for size in shape]))
    return _strided(x, shape, _view_strides(x, shape) or list(dense))


@register_meta(aten.unflatten.int)
def _unflatten(x: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    dim = _axis(x, dim)
    sizes = _inferred_shape(x.new_empty([x.shape[dim]]), sizes)
    strides = [x.stride(dim) * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return _strided(
        x,
        [*x.shape[:dim], *sizes, *x.shape[dim + 1 :]],
        [*x.stride()[:dim], *strides, *x.stride()[dim + 1 :]],
    )


@register_meta(aten.unfold.default)
def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    torch._check(step > 0 and size >= 0, lambda: "the step must be positive, and the size not negative")
    if not x.ndim:
        torch._check(size <= 1, lambda: "a window is larger than the tensor")
        return _strided(x, [size], [1])
    dim = _axis(x, dimension)
    torch._check(size <= x.shape[dim], lambda: f"a window of {size} does not fit dimension {dim}")
    starts = _resized(x, dim, (x.shape[dim] - size) // step + 1, step)
    return _strided(x, [*starts.shape, size], [*starts.stride(), x.stride(dim)])


@register_meta(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    first, second = _axis(x, dim1), _axis(x, dim2)
    torch._check(first != second, lambda: "a diagonal needs two different dimensions")
    length = _larger(_smaller(x.shape[first] + min(offset, 0), x.shape[second] - max(offset, 0)), 0)
    kept = [axis for axis in range(x.ndim) if axis not in (first, second)]
    strides = [*(x.stride(axis) for axis in kept), x.stride(first) + x.stride(second)]
    return _strided(x, [*(x.shape[axis] for axis in kept), length], strides)


@register_meta(aten.as_strided.default)
def _as_strided(x: Tensor, size: Sequence[Any], stride: Sequence[Any], offset: Any = None) -> Tensor:
    torch._check(len(size) == len(stride), lambda: "sizes and strides differ in number")
    return _strided(x, size, stride)


# Splitting. A graph has a fixed number of pieces, so that is as in the example, and checked at run time.


@register_meta(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def _pieces(x: Tensor, sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    dim = _axis(x, dim)
    torch._check(sum(sizes) == x.shape[dim], lambda: f"sizes {list(sizes)} do not add up to {x.shape[dim]}")
    for size in sizes:
        torch._check(size >= 0, lambda: f"sizes {list(sizes)} must not be negative")
    return [_resized(x, dim, size) for size in sizes]


@register_meta(aten.split, aten.unsafe_split)
def _split(x: Tensor, size: Any, dim: int = 0) -> list[Tensor]:
    if isinstance(size, Sequence):
        return _pieces(x, size, dim)
    total = x.shape[_axis(x, dim)]
    if statically_known_true(total == 0):
        return _pieces(x, [0], dim)
    torch._check(size > 0, lambda: "the size of a piece must be positive")
    count = max(_as_in_example(x, ceil_div(total, size)), 1)
    if not statically_known_true(total == size * count):
        _assume(x, (total <= size * count) & (count == 1 or total > size * (count - 1)))
    return _even_pieces(x, dim, size, count)


@register_meta(aten.chunk, aten.unsafe_chunk)
def _chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    """There are fewer pieces than asked for where the last would be empty."""
    torch._check(chunks > 0, lambda: "the number of chunks must be positive")
    shape_env, total = shape_env_of(x), x.shape[_axis(x, dim)]
    if chunks == 1 or statically_known_true(total % chunks == 0):
        return _even_pieces(x, dim, total // chunks, chunks)
    size, example = ceil_div(total, chunks), shape_env.hint(expr_of(shape_env.unwrap(total)))
    count = ceil_div(example, ceil_div(example, chunks)) if example else chunks
    if count < chunks:
        _assume(x, (total > size * (count - 1)) & (total <= size * count))
    else:
        _assume(x, total != 1 if chunks == 2 else (total > size * (count - 1)) | (total == 0))
    return _even_pieces(x, dim, size, int(count))


@register_meta(aten.tensor_split.sections)
def _sections(x: Tensor, sections: Any, dim: int = 0) -> list[Tensor]:
    torch._check(sections > 0, lambda: "the number of sections must be positive")
    dim, count = _axis(x, dim), int(sections)
    return [_resized(x, dim, ceil_div(x.shape[dim] - index, count)) for index in range(count)]


@register_meta(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    count = int(x.shape[_axis(x, dim)])
    return [_select(x, dim, 0)] * count if count else []


def _even_pieces(x: Tensor, dim: int, size: Any, count: int) -> list[Tensor]:
    dim = _axis(x, dim)
    return [_resized(x, dim, size)] * (count - 1) + [_resized(x, dim, x.shape[dim] - size * (count - 1))]


def _as_in_example(x: Tensor, number: Any) -> int:
    shape_env = shape_env_of(x)
    hint = shape_env.hint(expr_of(shape_env.unwrap(number)))
    return int(number) if hint is None else hint


def _assume(x: Tensor, condition: Any) -> None:
    if not statically_known_true(condition):
        shape_env_of(x).guard_handler.assume_with_check(condition.node.expr)
