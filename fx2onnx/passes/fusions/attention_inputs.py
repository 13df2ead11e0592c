"""Lets Attention repeat the key and value heads, and append to the cache."""

import onnx_ir as ir

from fx2onnx.builder import Builder, Value, inputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.passes.fusions.repeated_heads import before_repeating
from fx2onnx.passes.rewriter.driver import Rules, emit_like, replace_node
from fx2onnx.passes.rewriter.matching import is_rewritable, is_used_once, operand, produced_by, result_of

rules = Rules()


def is_basic(attention: ir.Node) -> bool:
    """Whether an Attention has heads on an axis of their own, no past and only one result."""
    return len(attention.inputs) <= 4 and len(attention.outputs) == 1 and result_of(attention).rank == 4


@rules.rewrites("Attention")
def repeat_heads_in_attention(g: Builder, node: ir.Node) -> Value | None:
    """Drops the repetition of key and value heads, which Attention does by itself."""
    query, *repeated = inputs_of(node)[:3]
    key, value = map(before_repeating, repeated)
    if not is_basic(node) or key is None or value is None or key.dims[1] != value.dims[1]:
        return None
    return emit_like(g, node, query, key, value, operand(node, 3))


@rules.rewrites("Attention")
def append_in_attention(g: Builder, node: ir.Node) -> Value | None:
    """Moves the Concats that extend a cache into Attention's past inputs and present outputs."""
    query, key, value = inputs_of(node)[:3]
    keys, values = _appending(key, node), _appending(value, node)
    # With a past, the diagonal of is_causal lies elsewhere.
    if not is_basic(node) or attribute(node, "is_causal") or keys is None or values is None or key is value:
        return None
    (past_key, new_key), (past_value, new_value) = inputs_of(keys), inputs_of(values)
    if new_key.dims[2] != new_value.dims[2] or new_key.dims[2] != query.dims[2]:
        return None
    inputs = query, new_key, new_value, operand(node, 3), past_key, past_value
    y, *presents = emit_like(g, node, *inputs, outputs=[result_of(node).typed, key.typed, value.typed])
    for concat, present in zip((keys, values), presents):
        for trim in _other_consumers(result_of(concat), node):
            g.graph.remove(trim)
            g.graph.insert_after(node, trim)
        replace_node(g, concat, present, "append_in_attention")
    return y


def _appending(cache: Value, attention: ir.Node) -> ir.Node | None:
    """The Concat that makes this cache, if its only other use is as an output, whole or trimmed."""
    concat = produced_by(cache, "Concat")
    if concat is None or len(concat.inputs) != 2 or attribute(concat, "axis") % 4 != 2:
        return None
    if concat.graph is not attention.graph or is_used_once(cache) or attention.inputs.count(cache) > 1:
        return None
    for consumer in _other_consumers(cache, attention):
        is_trim = (
            consumer.op_type == "Slice" and is_rewritable(consumer) and consumer.graph is attention.graph
        )
        if not is_trim or result_of(consumer).use_count:
            return None
    return concat


def _other_consumers(value: Value, node: ir.Node) -> list[ir.Node]:
    return [consumer for consumer in value.consumers() if consumer is not node]
