"""Attention that is spelt out: `softmax(q @ k * scale + masks) @ v`.

A fill, as by `masked_fill`, replaces a score of NaN, and no addend can. So a fill is fused only where it
hides whole keys, which are then zeroed, and only if it is -inf, so that a NaN query gives NaN in eager too.
"""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of
from fx2onnx.builder.emptiness import may_be_zero
from fx2onnx.builder.shape_inference import sizes_by_axis
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import Size, is_static
from fx2onnx.passes.fusions.terms import either_way, inner_step, scalar_of, scaling_of
from fx2onnx.passes.rewriter.driver import Rules
from fx2onnx.passes.rewriter.matching import first_input, produced_by, result_of

rules = Rules()

_MOST_STEPS = 8
_LARGEST_SMALL_ADDEND = 128  # moving it changes a score by 1e-5 at most
_LARGEST_FACTOR = 2**16  # of each scaling, and of its inverse. Far larger ones can overflow when regrouped.
_JUST_BELOW_ONE = 1 - 2**-24


class _Step(NamedTuple):
    """Something done to the scores on their way to the softmax."""

    kind: Literal["scale", "add", "keep where", "hide where", "reshape"]
    before: Value
    after: Value
    operand: Value  # the addend or the condition, if there is one
    number: float = 1.0  # the factor


@rules.rewrites("MatMul")
def fuse_attention(g: Builder, node: ir.Node) -> Value | None:
    """Replaces `softmax(q @ k * scale + masks) @ v` by Attention."""
    weights, value = inputs_of(node)
    softmax = inner_step(weights, "Softmax")
    if (
        softmax is None
        or weights.dtype != DType.FLOAT
        or attribute(softmax, "axis", -1) not in (-1, weights.rank - 1)
    ):
        return None
    if (found := _steps_to(first_input(softmax), _MOST_STEPS)) is None:
        return None
    product, steps = found
    (query, query_scale), (key, key_scale) = (
        scaling_of(inner_step(x, "Mul", "Div")) or (x, 1.0) for x in inputs_of(product)
    )
    factors = [query_scale, key_scale, *(step.number for step in steps if step.kind == "scale")]
    scale = math.prod(factors)
    if (
        result_of(product).dims != weights.dims
        or not _fit_together(query, key, value)
        or any(may_be_zero(g, size) for size in (*query.dims, *value.dims))
        or not all(1 / _LARGEST_FACTOR <= factor <= _LARGEST_FACTOR for factor in factors)
        or not _is_worth_a_bias(steps)
        or not _fills_hide_whole_keys(steps, key)
    ):
        return None

    leading = _batch_and_heads(query)
    shared = (leading[0], key.dims[1]) if query.rank == 4 else leading
    bias = _bias(g, steps, (*leading, *weights.dims[-2:]))
    query = g.reshape(query, [*leading, *query.dims[-2:]])
    key = functools.reduce(functools.partial(_zeroed_where_hidden, g), _fills(steps), g.transpose(key))
    key, value = (g.reshape(x, [*shared, *x.dims[-2:]]) for x in (key, value))
    typed = Type(query.dtype, (*query.dims[:3], value.dims[3]))
    return g.reshape(g.Attention(query, key, value, bias, scale=scale, outputs=typed), result_of(node).dims)


def _steps_to(scores: Value, most: int) -> tuple[ir.Node, list[_Step]] | None:
    """The product of queries and keys, and what turns it into these scores."""
    node = inner_step(scores, "MatMul", "Mul", "Div", "Add", "Where", "Reshape", "Unsqueeze", "Squeeze")
    if node is None or not most:
        return None
    if node.op_type == "MatMul":
        return node, []
    for step in _readings_of(node):
        kept = slice(-2, None) if step.kind == "reshape" else slice(None)
        if step.before.dims[kept] == scores.dims[kept] and (found := _steps_to(step.before, most - 1)):
            return found[0], [*found[1], step]
    return None


def _readings_of(node: ir.Node) -> list[_Step]:
    """What the node would be, for each of its operands that might be the scores."""
    result = result_of(node)
    if node.op_type in ("Mul", "Div"):
        scaling = scaling_of(node)
        return [_Step("scale", scaling[0], result, result, scaling[1])] if scaling else []
    if node.op_type == "Add":
        return [_Step("add", scores, result, addend) for scores, addend in either_way(node)]
    if node.op_type != "Where":
        return [_Step("reshape", first_input(node), result, result)]
    condition, a, b = inputs_of(node)
    if scalar_of(b) == -math.inf:
        return [_Step("keep where", a, result, condition)]
    return [_Step("hide where", b, result, condition)] if scalar_of(a) == -math.inf else []


def _fit_together(query: Value, key: Value, value: Value) -> bool:
    """Whether Attention takes these shapes. It broadcasts nothing but a single key head."""
    if not 2 <= query.rank == key.rank == value.rank <= 4:
        return False
    allowed = [query.dims[:-2], (query.dims[0], 1)] if query.rank == 4 else [query.dims[:-2]]
    return key.dims[:-2] == value.dims[:-2] and key.dims[:-2] in allowed


def _is_worth_a_bias(steps: Sequence[_Step]) -> bool:
    """Whether one addend can do what the masks do, at no greater cost."""
    masks = [step for step in steps if step.kind == "add"]
    # Summing the masks first changes more than rounding if two large ones can cancel.
    if len(masks) > 1 and sum(not _is_small_constant(step.operand) for step in masks) > 1:
        return False
    # Checking the rows of a bias as large as the scores, for one layer, takes what the fusion saves.
    return not any(
        step.operand.dims == step.after.dims
        and step.after.rank > 3
        and step.after.dims[-3] != 1
        and step.operand.use_count == 1
        and step.operand.const_value is None
        for step in masks
    )


def _fills(steps: Sequence[_Step]) -> list[_Step]:
    return [step for step in steps if step.kind in ("keep where", "hide where")]


def _fills_hide_whole_keys(steps: Sequence[_Step], key: Value) -> bool:
    """Whether each fill is the same for all queries that read a key, given as `[..., size, keys]`."""
    allowed = (*key.dims[:-2], 1, key.dims[-1])
    return all(
        step.after.dims == steps[0].before.dims
        and all(size in (1, most) for size, most in zip(reversed(step.operand.dims), reversed(allowed)))
        for step in _fills(steps)
    )


def _zeroed_where_hidden(g: Builder, key: Value, fill: _Step) -> Value:
    condition = g.transpose(g.unsqueeze(fill.operand, *range(2 - fill.operand.rank)))
    zero = g.constant(0, key.dtype)
    return g.Where(condition, *((key, zero) if fill.kind == "keep where" else (zero, key)), outputs=key.typed)


def _is_small_constant(addend: Value) -> bool:
    data = addend.const_value
    try:
        return data is not None and bool(np.abs(data.numpy()).max(initial=0) <= _LARGEST_SMALL_ADDEND)
    except ValueError:  # a weight on the meta device
        return False


def _batch_and_heads(query: Value) -> tuple[Size, ...]:
    """The batch size and head count, looking through the reshape that merges them for `bmm`."""
    if query.rank == 3 and (reshape := produced_by(query, "Reshape")):
        dims = first_input(reshape).dims
        if len(dims) == 4 and dims[2:] == query.dims[1:] and is_static(dims[1]):
            return dims[:2]
    return (*query.dims[:-2], 1, 1)[:2]


def _bias(g: Builder, steps: Sequence[_Step], dims: tuple[Size, ...]) -> Value | None:
    """What the steps make of scores of zero, as a mask for scores of these four sizes."""
    bias: Value | None = None
    laid_out_for: tuple[Size, ...] = ()
    for step in steps:
        if step.kind == "scale":
            bias = None if bias is None else bias * step.number
        elif step.kind != "reshape":
            earlier = None if bias is None else _laid_out(g, bias, laid_out_for, step.after.dims)
            bias = _masked(g, earlier, step)
            laid_out_for = step.after.dims
    if bias is None:
        return None
    bias = _laid_out(g, _with_rows_as_in_eager(g, bias), laid_out_for, dims)
    bias = g.unsqueeze(bias, *range(4 - bias.rank))
    return g.expand(bias, [*bias.dims[:2], *dims[2:]])


def _masked(g: Builder, bias: Value | None, step: _Step) -> Value:
    if step.kind == "add":
        return step.operand if bias is None else _broadcast(g, "Add", step, bias, step.operand)
    kept, fill = bias or g.constant(0, DType.FLOAT), g.constant(-math.inf, DType.FLOAT)
    return _broadcast(
        g, "Where", step, step.operand, *((kept, fill) if step.kind == "keep where" else (fill, kept))
    )


def _broadcast(g: Builder, op_type: str, step: _Step, *operands: Value) -> Value:
    """An elementwise operator whose sizes are each 1 or that of the scores."""
    meeting = sizes_by_axis(*(x.dims for x in operands))
    dims = [
        sizes.pop() if len(sizes) == 1 else step.after.dims[axis]
        for axis, sizes in enumerate(meeting, -len(meeting))
    ]
    return g.op(op_type, *operands, outputs=Type(DType.FLOAT, tuple(dims)))


def _laid_out(g: Builder, bias: Value, old: tuple[Size, ...], new: tuple[Size, ...]) -> Value:
    """A bias for scores of the sizes `old`, once those are reshaped to `new`."""
    if old == new:
        return bias
    units = next((axis for axis, size in enumerate(bias.dims[:-2]) if size != 1), max(bias.rank - 2, 0))
    bias = g.squeeze(bias, *range(units))
    if old[len(old) - bias.rank :] == new[len(new) - bias.rank :] and bias.rank <= len(new):
        return bias
    return g.reshape(g.expand(bias, old), new)


def _with_rows_as_in_eager(g: Builder, bias: Value) -> Value:
    """The bias, adjusted so that fully masked rows come out as in eager.

    Attention gives zeros for a row of -inf, and in ONNX Runtime for one of the lowest float. A softmax
    gives NaN for the first, and even weights for the second.
    """
    bias = g.unsqueeze(bias, *range(1 - bias.rank))
    highest = g.ReduceMax(bias, [-1], outputs=Type(bias.dtype, (*bias.dims[:-1], 1)))
    factor = g.Where(g.Equal(highest, -math.inf), g.constant(math.nan, bias.dtype), _JUST_BELOW_ONE)
    return g.Mul(bias, factor, outputs=bias.typed)
