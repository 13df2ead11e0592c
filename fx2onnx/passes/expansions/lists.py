"""Expansions for the operators that did not always take lists of tensors."""

import onnx_ir as ir

from fx2onnx.builder import Builder, Value, inputs_of
from fx2onnx.core.symbolic import is_static
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import first_input, result_of


def _takes_list(node: ir.Node) -> bool:
    return any(value is not None and value.typed.container == "sequence" for value in inputs_of(node))


@expands("Identity", feature="sequences", since=14, when=_takes_list)
def copy_sequence(g: Builder, node: ir.Node) -> Value:
    """Appends a tensor, and takes it off again."""
    items, typed = first_input(node), result_of(node).typed
    filler = g.full([size if is_static(size) else 1 for size in typed.dims], 0, typed.dtype)
    return g.SequenceErase(g.SequenceInsert(items, filler, outputs=typed), outputs=typed)


# `legalize/lists.py` has packed the lists that it could.
expands("Loop", feature="sequences", since=13, when=_takes_list)(lambda g, node: None)
