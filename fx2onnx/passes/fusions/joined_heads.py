"""Attention on `[batch, tokens, heads * size]`, as the projections give it, saves four transposes.

Only for ONNX Runtime: TensorRT, for one, wants the heads on an axis of their own.
"""

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, origin_of, outputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.fusions.terms import either_way, inner_step, scaling_of
from fx2onnx.passes.rewriter.driver import Rules, emit_like
from fx2onnx.passes.rewriter.matching import first_input, produced_by, result_of
from fx2onnx.passes.simplify.layout import perm_of

rules = Rules()

_SWAP = [0, 2, 1, 3]  # between heads first and tokens first
_DEEPEST = 4
# From about here the scores leave the cache, and MultiHeadAttention, which goes tile by tile, is faster.
_FEWEST_KEYS_FOR_TILING = 1024


@rules.rewrites("Attention")
def join_heads(g: Builder, node: ir.Node) -> list[Value] | None:
    """Rewrites a 4-D Attention to read the projections' layout, so that its transposes cancel."""
    query, key, value, *rest = inputs_of(node)
    if query.rank != 4 or len(node.outputs) > 3 or not is_static(*query.dims[1::2], *value.dims[1::2]):
        return None
    # Values that come with their heads first are a cache, which costs more to transpose than this saves.
    if (swapped_value := _tokens_first(g, value, _DEEPEST)) is None:
        return None
    swapped = [_tokens_first(g, x, _DEEPEST) or g.permute(x, _SWAP) for x in (query, key)]
    inputs = [_joined(g, x) for x in (*swapped, swapped_value)]
    batch, heads, length, width = result_of(node).dims
    typed = Type(query.dtype, (batch, length, heads * width))
    presents: list[Value] = []
    if _gains_by_tiling(node):
        scale = {"scale": attribute(node, "scale")} if "scale" in node.attributes else {}
        y = g.custom_op(
            "com.microsoft", "MultiHeadAttention", *inputs, outputs=typed, num_heads=heads, **scale
        )
    else:
        types = [typed, *(present.typed for present in outputs_of(node)[1:])]
        y, *presents = emit_like(
            g, node, *inputs, *rest, q_num_heads=heads, kv_num_heads=key.dims[1], outputs=types
        )
    return [g.permute(g.reshape(y, [batch, length, heads, width]), _SWAP), *presents]


@rules.rewrites("Mul")
def zero_rows_of_joined_heads(g: Builder, node: ir.Node) -> Value | None:
    """Moves the zeroing of queries that see no key out from between transposes that then cancel."""
    for heads_first, rows in either_way(node):
        transpose = inner_step(heads_first, "Transpose")
        reshape = (
            inner_step(first_input(transpose), "Reshape")
            if transpose and perm_of(transpose) == _SWAP
            else None
        )
        if reshape is None or not produced_by(y := first_input(reshape), "Attention") or y.rank != 3:
            continue
        if heads_first.dims != result_of(node).dims or rows.dims[-1:] != (1,):
            continue
        apart, rows = result_of(reshape), g.unsqueeze(rows, *range(4 - rows.rank))
        if rows.dims[1] == 1 and y.dims[:2] == apart.dims[:2]:
            return g.permute(g.reshape(g.Mul(y, g.squeeze(rows, 1), outputs=y.typed), apart.dims), _SWAP)
        return g.permute(g.Mul(apart, g.permute(rows, _SWAP), outputs=apart.typed), _SWAP)
    return None


def _gains_by_tiling(attention: ir.Node) -> bool:
    """Whether MultiHeadAttention would tile this attention: long, unmasked, with heads of one size."""
    query, key, value, *masks_and_past = inputs_of(attention)
    is_alike = query.dtype == DType.FLOAT and query.dims[1::2] == key.dims[1::2] == value.dims[1::2]
    has_extras = (
        masks_and_past
        or len(attention.outputs) > 1
        or any(a.value for n, a in attention.attributes.items() if n != "scale")
    )
    lengths = query.dims[2], key.dims[2]
    return (
        is_alike
        and not has_extras
        and is_static(*lengths)
        and min(map(int, lengths)) >= _FEWEST_KEYS_FOR_TILING
    )


def _joined(g: Builder, x: Value) -> Value:
    return g.reshape(x, [*x.dims[:2], x.dims[2] * x.dims[3]])


def _tokens_first(g: Builder, x: Value, depth: int) -> Value | None:
    """`[batch, heads, tokens, size]` as `[batch, tokens, heads, size]`, if that takes no new transpose."""
    typed = _swapped_type(x)
    node = x.producer() if depth else None
    if node is not None and produced_by(x, "Transpose"):
        return g.permute(first_input(node), [perm_of(node)[axis] for axis in _SWAP])
    if node is not None and produced_by(x, "Split", "Gather") and (part := _part_of_projection(g, node, x)):
        return part
    if node is not None and inner_step(
        x, "Mul", "Div", "RotaryEmbedding", "RMSNormalization", "LayerNormalization"
    ):
        outer, g.origin = g.origin, origin_of(node)
        redone = _redone(g, node, depth - 1)
        g.origin = outer
        if redone is not None:
            return redone
    return g.reshape(x, typed.dims) if 1 in x.dims[1:3] else None


def _redone(g: Builder, node: ir.Node, depth: int) -> Value | None:
    """What the node does to each head of each token, done with the tokens first."""
    if node.op_type in ("Mul", "Div"):
        scaling = scaling_of(node)
        if scaling is None or (x := _tokens_first(g, scaling[0], depth)) is None:
            return None
        return emit_like(g, node, *(x if v is scaling[0] else v for v in inputs_of(node)), outputs=x.typed)
    source, *others = inputs_of(node)
    is_rotary = node.op_type == "RotaryEmbedding"
    is_per_token = attribute(node, "axis", -1) in (-1, 3) and all(v is None or v.rank == 1 for v in others)
    if (
        len(node.outputs) > 1
        or not (is_rotary or is_per_token)
        or (x := _tokens_first(g, source, depth)) is None
    ):
        return None
    if not is_rotary:
        return emit_like(g, node, x, *others, outputs=x.typed)
    flat = _joined(g, x)
    return g.reshape(emit_like(g, node, flat, *others, num_heads=x.dims[2], outputs=flat.typed), x.dims)


def _part_of_projection(g: Builder, node: ir.Node, part: Value) -> Value | None:
    """One of the queries, keys and values that were transposed together. Equal cuts are shared afterwards."""
    whole, *arguments = inputs_of(node)
    if (transpose := produced_by(whole, "Transpose")) is None:
        return None
    x, perm, axis = first_input(transpose), perm_of(transpose), attribute(node, "axis", 0) % whole.rank
    if node.op_type == "Split":
        types = [_swapped_type(result) for result in outputs_of(node)]
        swapped = g.permute(x, [perm[source] for source in _SWAP])
        return emit_like(g, node, swapped, *arguments, axis=_SWAP[axis], outputs=types)[
            outputs_of(node).index(part)
        ]
    if arguments[0].rank:
        return None
    taken = perm.pop(axis)
    item = g.Gather(
        x, arguments[0], axis=taken, outputs=Type(x.dtype, (*x.dims[:taken], *x.dims[taken + 1 :]))
    )
    return g.permute(item, [perm[source] - (perm[source] > taken) for source in _SWAP])


def _swapped_type(x: Value) -> Type:
    return Type(x.dtype, tuple(x.dims[axis] for axis in _SWAP))
