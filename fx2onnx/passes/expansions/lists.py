"""Expansions for the operators that did not always take lists of tensors."""

import onnx_ir as ir

from fx2onnx.builder import Builder, Type, Value, inputs_of, outputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.driver import remove_if_unused
from fx2onnx.passes.rewriter.matching import first_input, known_from_inputs, result_of
from fx2onnx.passes.simplify.control_flow import FIRST_CARRY_IN, FIRST_CARRY_OUT, appended_list


def _takes_list(node: ir.Node) -> bool:
    return any(value is not None and value.typed.container == "sequence" for value in inputs_of(node))


@expands("Identity", feature="sequences", since=14, when=_takes_list)
def copy_sequence(g: Builder, node: ir.Node) -> Value:
    """Appends a tensor, and takes it off again."""
    items, typed = first_input(node), result_of(node).typed
    filler = g.full([size if is_static(size) else 1 for size in typed.dims], 0, typed.dtype)
    return g.SequenceErase(g.SequenceInsert(items, filler, outputs=typed), outputs=typed)


@expands("Loop", feature="sequences", since=13, when=_takes_list)
def carry_joined_list(g: Builder, node: ir.Node) -> list[Value] | None:
    """Carries a list that only grows, and is joined after the loop, as the tensor joined so far."""
    starts = list(inputs_of(node)[FIRST_CARRY_IN:])
    index = next(index for index, start in enumerate(starts) if start.typed.container == "sequence")
    if (found := appended_list(node, index)) is None:
        return None
    (head, item), final = found, outputs_of(node)[index]
    joins = {(attribute(join, "axis"), attribute(join, "new_axis", 0)) for join in final.consumers()}
    if len(joins) > 1:
        return None
    ((axis, is_stack),) = joins
    axis %= item.rank + is_stack
    before, after = item.dims[:axis], item.dims[axis + 1 - is_stack :]
    if not head and not known_from_inputs(g, (*before, *after)):
        return None

    def part(x: Value) -> Value:
        return g.unsqueeze(x, axis) if is_stack else x

    def of_any_length() -> Type:
        return Type(item.dtype, (*before, g.new_size(), *after))

    starts[index] = (
        g.concat([*map(part, head)], axis) if head else g.full([*before, 0, *after], 0, item.dtype)
    )
    body, outer = attribute(node, "body"), (g.graph, g.insert_before)
    append = body.outputs[FIRST_CARRY_OUT + index].producer()
    g.graph, g.insert_before = body, append
    with g.sizes.scope():
        carry = body.inputs[FIRST_CARRY_IN + index] = g.new_value(of_any_length())
        body.outputs[FIRST_CARRY_OUT + index] = g.Concat(
            carry, part(item), axis=axis, outputs=of_any_length()
        )
    g.graph, g.insert_before = outer
    remove_if_unused([append])

    types = [of_any_length() if value is final else value.typed for value in outputs_of(node)]
    results = list(g.Loop(*inputs_of(node)[:FIRST_CARRY_IN], *starts, body=body, outputs=types))
    node.attributes.clear()
    # The joins remain, so they are given a list that joins to the tensor.
    if is_stack:
        results[index] = g.SplitToSequence(results[index], axis=axis, keepdims=0, outputs=final.typed)
    else:
        whole = Type(item.dtype, results[index].dims, "sequence")
        results[index] = g.SequenceConstruct(results[index], outputs=whole)
    return results
