"""Rebuilds the operators that take sizes as operands, so that their results' sizes are exact.

A rule gets inputs with exact sizes. It returns None if the node is right as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from fx2onnx.builder import DType, Type, Value, inputs_of, outputs_of
from fx2onnx.builder.builder import END
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import Size, ceil_div, certainly, is_static, maximum, minimum
from fx2onnx.passes.rewriter.driver import Replacement, emit_like
from fx2onnx.passes.rewriter.matching import first_input, integers, operand, result_of
from fx2onnx.passes.tract.forms import Form
from fx2onnx.passes.tract.scope import Scope, as_data

Rule: TypeAlias = Callable[[Scope, ir.Node], Replacement | None]
RULES: dict[str, Rule] = {}


def rebuilds(*op_types: str) -> Callable[[Rule], Rule]:
    """A decorator that makes a function the rule for these operators."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _learn_sizes(scope: Scope, dims: Sequence[Size], shape: Callable[[], Value]) -> None:
    """Gives each size a form. `shape` emits them all as data."""
    shape = functools.cache(shape)
    for axis, size in enumerate(dims):
        scope.learn(size, lambda axis=axis: scope.g.Gather(shape(), axis))  # type: ignore[misc]


def _shape_as_data(scope: Scope, dims: Sequence[Size]) -> Value:
    return as_data(scope.g, scope.shape(dims))


def _is_all_static(node: ir.Node) -> bool:
    """Whether the sizes are static, and the operands after the first are literals."""
    x, *others = inputs_of(node)
    is_literal = all(other is None or other.literal is not None for other in others)
    return is_literal and is_static(*x.dims, *result_of(node).dims)


@rebuilds("Reshape")
def reshape(scope: Scope, node: ir.Node) -> Value | None:
    """Where the two volumes differ in form, goes through a flat axis, whose size can be respelt."""
    g, (x, shape), typed = scope.g, inputs_of(node), result_of(node).typed

    def true_shape() -> Value:
        sizes = shape
        if not attribute(node, "allowzero"):
            own = [*x.dims, *[0] * typed.rank][: typed.rank]
            sizes = g.Where(g.Equal(sizes, 0), _shape_as_data(scope, own), sizes)
        volume = as_data(g, scope.emit(Form.product(map(scope.form, x.dims)).term))
        return g.Where(sizes < 0, volume / g.Max(-g.ReduceProd(sizes), 1), sizes)

    if len(unknown := [size for size in typed.dims if not scope.knows(size)]) == 1:
        others = Form.product(scope.form(size) for size in typed.dims if size not in unknown)
        if (rest := Form.product(map(scope.form, x.dims)).over(others)) is not None:
            scope.forms.define(unknown[0], rest)
    _learn_sizes(scope, typed.dims, true_shape)
    old, new = ([scope.form(size) for size in dims] for dims in (x.dims, typed.dims))
    if Form.product(old) != Form.product(new):
        kept = next(axis for axis, (a, b) in enumerate(zip([*old, None], [*new, None])) if a != b)
        flat = scope.vector([form.term for form in (*old[:kept], Form.product(old[kept:]))])
        x = g.Reshape(x, flat, allowzero=1, outputs=Type(x.dtype, (*x.dims[:kept], g.new_size())))
        x = scope.cut(x, kept, 0, Form.product(new[kept:]).term, g.new_size())
    elif not unknown and shape.literal is not None:
        return None
    return g.Reshape(x, scope.shape(typed.dims), allowzero=1, outputs=typed)


@rebuilds("Expand")
def expand(scope: Scope, node: ir.Node) -> Value | None:
    """Expands the axes of size 1, and gathers along any other that may be."""
    if _is_all_static(node):
        return None
    g, (x, shape), typed = scope.g, inputs_of(node), result_of(node).typed
    own = (*[1] * (typed.rank - x.rank), *x.dims)

    def true_shape() -> Value:
        sizes = g.value([*[1] * (typed.rank - int(shape.dims[0])), shape])
        return g.Where(g.Equal(sizes, 1), _shape_as_data(scope, own), sizes)

    _learn_sizes(scope, typed.dims, true_shape)
    sizes = [size if old == 1 else 1 for old, size in zip(own, typed.dims)]
    return g.Expand(scope.broadcast(x, typed.dims), scope.shape(sizes), outputs=typed)


@rebuilds("ConstantOfShape")
def fill(scope: Scope, node: ir.Node) -> Value:
    """The same operator on the forms of its sizes."""
    dims = result_of(node).dims
    _learn_sizes(scope, dims, lambda: first_input(node))
    return emit_like(scope.g, node, scope.shape(dims))


@rebuilds("Tile")
def tile(scope: Scope, node: ir.Node) -> Value | None:
    """Gathers along the axes that are repeated a varying number of times."""
    if _is_all_static(node):
        return None
    g, (x, repeats), typed = scope.g, inputs_of(node), result_of(node).typed
    _learn_sizes(scope, typed.dims, lambda: repeats * _shape_as_data(scope, x.dims))
    if repeats.literal is not None:
        result = emit_like(g, node, x, repeats)
        pairs = zip(x.dims, integers(repeats) or (), typed.dims)
        scope.loose[result] = {
            c for a, b, c in pairs if Form.product([scope.form(a), Form(b)]) != scope.form(c)
        }
        return scope.exact(result)
    for axis, (old, new) in enumerate(zip(x.dims, typed.dims)):
        if old != new:
            x = g.Gather(x, g.Mod(scope.arange(new), g.Max(scope.measure(old), 1)), axis=axis)
    return x


@rebuilds("Range")
def arange(scope: Scope, node: ir.Node) -> Value:
    """Scales and shifts the positions. tract takes a Range's operands for sizes, even negative or float."""
    g, (start, limit, step), result = scope.g, inputs_of(node), result_of(node)

    def count() -> Value:
        if integers(start) == [0] and integers(step) == [1] and limit.dtype == DType.INT64:
            return limit
        if limit.dtype.is_floating_point():
            return g.cast(g.Ceil((limit - start) / step), DType.INT64)
        return g.cast((limit - start + step - g.Sign(step)) / step, DType.INT64)

    scope.learn(result.dims[0], count)
    values = g.cast(scope.arange(result.dims[0]), result.dtype)
    values = values if integers(step) == [1] else values * step
    return values if integers(start) == [0] else values + start


@rebuilds("TopK")
def top_k(scope: Scope, node: ir.Node) -> Sequence[Value]:
    """Gives a count that varies as data, since TopK looks up no symbol. The results then get its form."""
    g, (x, count), dims = scope.g, inputs_of(node), result_of(node).dims
    size = dims[axis := attribute(node, "axis", -1) % x.rank]
    if is_static(size):
        return emit_like(g, node, x, scope.shape([size]), outputs=[y.typed for y in outputs_of(node)])
    scope.learn(size, lambda: g.squeeze(count, 0))
    types = [Type(y.dtype, (*dims[:axis], g.new_size(), *dims[axis + 1 :])) for y in outputs_of(node)]
    results = emit_like(g, node, x, _shape_as_data(scope, [size]), outputs=types)
    return [scope.cut(result, axis, 0, scope.form(size).term, size) for result in results]


@rebuilds("Split")
def split(scope: Scope, node: ir.Node) -> Sequence[Value] | None:
    """A Slice for each part, if any has a size that varies."""
    g, x, axis = scope.g, first_input(node), attribute(node, "axis", 0) % first_input(node).rank
    sizes = [part.dims[axis] for part in outputs_of(node)]
    given = operand(node, 1)
    if is_static(x.dims[axis], *sizes) and (given is None or given.literal is not None):
        return None
    assert given is not None
    _learn_sizes(scope, sizes, lambda: given)
    parts, start = [], 0
    for index, size in enumerate(sizes):
        if not scope.knows(start) or scope.is_from_data(start):
            offset = sum(map(scope.measure, sizes[1:index]), scope.measure(sizes[0]))
            parts.append(g.Gather(x, scope.arange(size) + offset, axis=axis))
        else:
            parts.append(_narrow(scope, x, axis, start, size))
        start += size
    return parts


def _narrow(scope: Scope, x: Value, axis: int, start: Size, size: Size) -> Value:
    return scope.cut(x, axis, scope.form(start).term, scope.form(size).term, size)


@rebuilds("Slice")
def slice_axes(scope: Scope, node: ir.Node) -> Value | None:
    """One axis at a time, with bounds that are in range."""
    x, dims = first_input(node), result_of(node).dims
    # tract moves a step up past the Reshapes before it, and loses track of its axis.
    has_steps = operand(node, 4) is not None and set(integers(operand(node, 4)) or [0]) != {1}
    if _is_all_static(node) and 0 not in dims and not has_steps:
        return None
    bounds = inputs_of(node)[1], inputs_of(node)[2], operand(node, 4)
    for index, axis in enumerate(integers(operand(node, 3)) or range(int(bounds[0].dims[0]))):
        x = _slice_axis(scope, x, axis % x.rank, dims[axis], bounds, index)
    return x


def _slice_axis(
    scope: Scope, x: Value, axis: int, size: Size, bounds: Sequence[Value | None], index: int
) -> Value:
    """A Slice if its start is a size that tract knows, and its step is 1. Otherwise a Gather."""
    g, whole = scope.g, x.dims[axis]
    start, end, step = (1 if vector is None else _known_element(vector, index) for vector in bounds)
    first, last = _position(start, whole), _position(end, whole)
    if certainly(size > 0) and start is not None and first is not None:
        first = start if certainly(start >= 0) else start + whole
    if (
        not scope.knows(size)
        and first is not None
        and last is not None
        and isinstance(step, int)
        and step > 0
    ):
        count = ceil_div(maximum(last - first, 0), step)
        if not scope.is_from_data(count) and (form := scope.forms.of(count)) is not None:
            scope.forms.define(size, form)

    @functools.cache
    def as_positions() -> tuple[Value, Value, Value]:
        begin, stop, stride = (
            g.value(1) if vector is None else g.cast(g.Gather(vector, index), DType.INT64)
            for vector in bounds
        )
        length, is_backward = scope.measure(whole), int(isinstance(step, int) and step < 0)
        begin, stop = (g.Where(bound < 0, bound + length, bound) for bound in (begin, stop))
        highest = length - is_backward
        return g.Min(g.Max(begin, 0), highest), g.Min(g.Max(stop, -is_backward), highest), stride

    def measure() -> Value:
        begin, stop, stride = as_positions()
        return (stop - begin + stride - g.Sign(stride)) / stride

    scope.learn(size, measure)
    if step == 1 and first is not None and scope.knows(first) and not scope.is_from_data(first):
        return _narrow(scope, x, axis, first, size)
    if start == 0 and isinstance(step, int) and step > 0:
        return g.Gather(x, scope.arange(size) * step, axis=axis)
    begin, _, stride = as_positions()
    return g.Gather(x, scope.arange(size) * stride + begin, axis=axis)


def _known_element(vector: Value, index: int) -> Size | None:
    elements = integers(vector) or vector.content
    return None if elements is None else elements[index]


def _position(bound: Size | None, size: Size) -> Size | None:
    """Where a bound of a forward slice lies along the axis, if its sign is known."""
    if bound is None or bound in (0, END):
        return size if bound == END else bound
    if certainly(bound >= 0):
        return minimum(bound, size)
    return maximum(bound + size, 0) if certainly(bound < 0) else None


@rebuilds("Pad")
def pad(scope: Scope, node: ir.Node) -> Value | None:
    """Gathers, unless the amounts are constant and none is negative, and the fill is constant."""
    g, (x, pads), dims = scope.g, inputs_of(node)[:2], result_of(node).dims
    filler, mode = operand(node, 2), attribute(node, "mode", "constant")
    if min(integers(pads) or [-1]) >= 0 and (filler is None or filler.literal is not None):
        return None
    axes = [axis % x.rank for axis in integers(operand(node, 3)) or range(x.rank)]
    for index, axis in enumerate(axes):
        if _known_element(pads, index) == 0 and _known_element(pads, index + len(axes)) == 0:
            continue
        length, before, after = (
            scope.measure(x.dims[axis]),
            g.Gather(pads, index),
            g.Gather(pads, index + len(axes)),
        )
        scope.learn(dims[axis], lambda: length + before + after)  # noqa: B023
        positions, last = scope.arange(dims[axis]) - before, length - 1
        if mode == "constant":
            x = padded(scope, x, axis, dims[axis], positions, filler)
        else:
            inside = (
                g.Min(g.Max(positions, 0), last) if mode == "edge" else last - g.Abs(last - g.Abs(positions))
            )
            x = g.Gather(x, inside, axis=axis)
    return x


def padded(scope: Scope, x: Value, axis: int, size: Size, positions: Value, filler: Value | None) -> Value:
    """The `size` slices at these positions along an axis. Those out of range are `filler`, or zeros."""
    g, length = scope.g, scope.measure(x.dims[axis])
    filler = g.constant(0, x.dtype) if filler is None else g.reshape(filler, [])
    before, after = x.dims[:axis], x.dims[axis + 1 :]
    edge = scope.filled(filler, [*before, 1, *after])
    longer = g.Concat(x, edge, axis=axis, outputs=Type(x.dtype, (*before, g.new_size(), *after)))
    positions = g.Where(positions < 0, length, g.Min(positions, length))
    return g.Gather(longer, positions, axis=axis, outputs=Type(x.dtype, (*before, size, *after)))
