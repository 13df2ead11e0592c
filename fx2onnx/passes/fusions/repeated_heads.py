"""Key and value heads that are repeated for groups of query heads are read where they are."""

import onnx_ir as ir

from fx2onnx.builder import Builder, Type, Value, inputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.fusions.terms import inner_step
from fx2onnx.passes.rewriter.driver import Rules
from fx2onnx.passes.rewriter.matching import first_input, integers, produced_by, result_of
from fx2onnx.passes.simplify.layout import perm_of

rules = Rules()


def before_repeating(x: Value) -> Value | None:
    """The tensor whose heads, on the second of four axes, `x` repeats each in turn."""
    node = produced_by(x, "Gather", "Expand")
    if node is None or x.rank != 4 or first_input(node).rank != 4:
        return None
    source, argument = inputs_of(node)
    few, many = source.dims[1], x.dims[1]
    if (
        not is_static(few, many)
        or not 0 < few < many
        or (source.dims[0], *source.dims[2:]) != (x.dims[0], *x.dims[2:])
    ):
        return None
    if node.op_type == "Expand":
        return source
    in_turn = [head for head in range(few) for _ in range(many // few)]
    return source if attribute(node, "axis", 0) % 4 == 1 and integers(argument) == in_turn else None


@rules.rewrites("MatMul")
def stack_grouped_heads(g: Builder, node: ir.Node) -> Value | None:
    """The heads of `a` that meet the same head of `b` are just more rows for it."""
    a, b = inputs_of(node)
    transpose = inner_step(b, "Transpose")
    if transpose is not None and perm_of(transpose) != [0, 1, 3, 2]:
        return None
    shared = before_repeating(b if transpose is None else first_input(transpose))
    if shared is None or a.rank != 4 or a.dims[:2] != b.dims[:2]:
        return None
    batch, heads, rows, columns = a.dims
    stacked = g.reshape(a, [batch, shared.dims[1], heads // shared.dims[1] * rows, columns])
    typed = Type(a.dtype, (*stacked.dims[:3], b.dims[3]))
    product = g.MatMul(stacked, shared if transpose is None else g.transpose(shared), outputs=typed)
    return g.reshape(product, result_of(node).dims)
