"""Rotary embeddings: each pair of features `(a, b)` becomes `(a cos - b sin, b cos + a sin)`."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, outputs_of
from fx2onnx.builder.builder import END
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.fusions.pairs import Pairs, has_equal_members, member_of, members_joined_in
from fx2onnx.passes.fusions.terms import either_way, inner_step
from fx2onnx.passes.rewriter.driver import Rules, emit_like
from fx2onnx.passes.rewriter.matching import first_input, is_used_once, produced_by, result_of

rules = Rules()


class _Term(NamedTuple):
    """`sign * member * table`."""

    pairs: Pairs
    member: int
    table: Value
    sign: int


@rules.rewrites("Add")
def fuse_rotation_of_whole(g: Builder, node: ir.Node) -> Value | None:
    """`x * cos + join(-b, a) * sin`. The operator takes one entry for each pair, so both must be equal."""
    for straight, turned in either_way(node):
        for quarter_turn, sin in either_way(inner_step(turned, "Mul")):
            if (pairs := _turned_by_a_quarter(quarter_turn)) is None:
                continue
            for x, cos in either_way(inner_step(straight, "Mul")):
                if x is not pairs.whole or not x.dims == quarter_turn.dims == result_of(node).dims:
                    continue
                if all(
                    t.dims[-1:] == x.dims[-1:] and has_equal_members(t, pairs.interleaved) for t in (cos, sin)
                ):
                    return _rotated(g, pairs, _first_members(g, cos, pairs), _first_members(g, sin, pairs))
    return None


@rules.rewrites("Concat", "Reshape")
def fuse_rotation_of_members(g: Builder, node: ir.Node) -> Value | None:
    """`join(a * cos - b * sin, b * cos + a * sin)`, in either direction. A complex product is one."""
    if (joined := members_joined_in(result_of(node))) is None:
        return None
    first, second = (sorted(_terms_of(part), key=lambda term: term.member) for part in joined[:2])
    if [term.member for term in (*first, *second)] != [0, 1, 0, 1]:
        return None
    (a_cos, b_sin), (a_sin, b_cos), pairs = first, second, first[0].pairs
    if any(term.pairs != pairs for term in (*first, *second)) or pairs.interleaved != joined[2]:
        return None
    if a_cos.table is not b_cos.table or a_sin.table is not b_sin.table:
        return None
    if (a_cos.sign, b_cos.sign, a_sin.sign) != (1, 1, -b_sin.sign) or pairs.whole.dims != result_of(
        node
    ).dims:
        return None
    return _rotated(g, pairs, a_cos.table, a_sin.table if a_sin.sign > 0 else -a_sin.table)


@rules.rewrites("Concat")
def rotate_in_place(g: Builder, node: ir.Node) -> Value | None:
    """Merges the Split and Concat around a partial rotation into `rotary_embedding_dim`."""
    rotary = inner_step(first_input(node), "RotaryEmbedding")
    split = None if rotary is None else inner_step(first_input(rotary), "Split")
    if rotary is None or split is None or attribute(rotary, "rotary_embedding_dim") or len(node.inputs) != 2:
        return None
    x, turned = first_input(split), first_input(rotary)
    if x.rank != 4 or tuple(outputs_of(split)) != (turned, inputs_of(node)[1]):
        return None
    if attribute(split, "axis", 0) % 4 != 3 or attribute(node, "axis") % 4 != 3 or x.dims[3] % 2:
        return None
    return emit_like(
        g, rotary, x, *inputs_of(rotary)[1:], rotary_embedding_dim=turned.dims[3], outputs=x.typed
    )


def _turned_by_a_quarter(value: Value) -> Pairs | None:
    """The pairs `(a, b)` that the value holds as `(-b, a)`."""
    joined = members_joined_in(value) if is_used_once(value) else None
    if joined is None or (negation := produced_by(joined[0], "Neg")) is None:
        return None
    b, a = member_of(first_input(negation)), member_of(joined[1])
    return a[0] if a and a[1] == 0 and b == (a[0], 1) and a[0].interleaved == joined[2] else None


def _terms_of(total: Value) -> Iterator[_Term]:
    if (node := inner_step(total, "Add", "Sub")) is None:
        return
    for addend, sign in zip(inputs_of(node), (1, 1 if node.op_type == "Add" else -1)):
        for factor, other in either_way(inner_step(addend, "Mul")):
            (part, part_sign), (table, table_sign) = _signed(factor), _signed(other)
            found = member_of(part)
            # Both tables may be cut from one tensor too, as those of a complex product are.
            if found and part.dims == total.dims == (*found[0].whole.dims[:-1], total.dims[-1]):
                yield _Term(*found, table, sign * part_sign * table_sign)
                break
        else:
            return


def _signed(value: Value) -> tuple[Value, int]:
    negation = produced_by(value, "Neg")
    return (first_input(negation), -1) if negation else (value, 1)


def _first_members(g: Builder, table: Value, pairs: Pairs) -> Value:
    half = table.dims[-1] // 2
    end, step = (END, [2]) if pairs.interleaved else (half, None)
    return g.Slice(table, [0], [end], [-1], step, outputs=Type(table.dtype, (*table.dims[:-1], half)))


def _rotated(g: Builder, pairs: Pairs, cos: Value, sin: Value) -> Value | None:
    """A RotaryEmbedding, or None unless all heads (the second or third of four axes) share the tables."""
    x = pairs.whole
    if x.rank != 4 or x.dtype not in (DType.FLOAT, DType.FLOAT16) or 0 in x.dims:
        return None
    tables = [g.unsqueeze(table, *range(4 - table.rank)) for table in (cos, sin)]
    heads = next((axis for axis in (1, 2) if all(table.dims[axis] == 1 for table in tables)), None)
    if heads is None or not is_static(x.dims[heads]):
        return None
    batch, length, width = x.dims[0], x.dims[3 - heads], x.dims[3]
    cos, sin = (g.expand(g.squeeze(table, heads), [batch, length, width // 2]) for table in tables)
    interleaved = int(pairs.interleaved) or None
    if heads == 1:
        return g.RotaryEmbedding(x, cos, sin, interleaved=interleaved, outputs=x.typed)
    flat = g.reshape(x, [batch, length, x.dims[2] * width])
    turned = g.RotaryEmbedding(
        flat, cos, sin, interleaved=interleaved, num_heads=x.dims[2], outputs=flat.typed
    )
    return g.reshape(turned, x.dims)
