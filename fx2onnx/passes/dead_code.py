"""Removes the nodes that no output depends on."""

import onnx_ir as ir

from fx2onnx.passes.rewriting import remove_if_unused


def remove_dead_code(model: ir.Model) -> None:
    remove_if_unused(model.graph.all_nodes())
