"""Removes the nodes that no output depends on."""

import onnx_ir as ir

from fx2onnx.core.onnx_graph import nodes_of
from fx2onnx.passes.rewriter.driver import remove_if_unused
from fx2onnx.passes.rewriter.provenance import record


def remove_dead_code(model: ir.Model) -> None:
    """Removes every node whose results are not read, in subgraphs too."""
    record(model, remove_if_unused(nodes_of(model.graph)), "remove_dead_code", "unused")
