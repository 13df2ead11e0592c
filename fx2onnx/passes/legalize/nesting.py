"""Refuses a graph whose subgraphs nest deeper than protobuf reads."""

import onnx_ir as ir

from fx2onnx.builder import Builder, origin_of
from fx2onnx.core.errors import CaptureError, Problem
from fx2onnx.core.onnx_graph import subgraphs_of

# Protobuf parses 100 levels. A subgraph takes 3, and the model, its graph and a sequence's type take 8.
MAX_NESTING = 30


def check_nesting(g: Builder) -> None:
    """Raises if subgraphs nest too deep. Capture's own limit cannot count what later stages add."""
    _check(g.model.graph, 0)


def _check(graph: ir.Graph, depth: int) -> None:
    for node in graph:
        for subgraph in subgraphs_of(node) if node.attributes else ():
            if depth == MAX_NESTING:
                what = f"Subgraphs nest more than {MAX_NESTING} deep, and no ONNX tool could read the file."
                remedy = "Nest branches and loops less deeply, or choose with torch.where."
                raise CaptureError.of(Problem(what, origin_of(node).location, remedy))
            _check(subgraph, depth + 1)
