"""Refuses a graph whose subgraphs nest deeper than protobuf reads."""

import onnx_ir as ir

from fx2onnx.builder import origin_of
from fx2onnx.core.errors import CaptureError, Problem
from fx2onnx.core.onnx_graph import subgraphs_of

# Protobuf parses 100 levels. A subgraph takes 3, and the model, its graph and a sequence's type take 8.
MAX_NESTING = 30


def check_nesting(graph: ir.Graph, depth: int = 0) -> None:
    """Capture has a limit too, but cannot count what decompositions and the user's extensions add."""
    for node in graph:
        for subgraph in subgraphs_of(node) if node.attributes else ():
            if depth == MAX_NESTING:
                what = f"Subgraphs nest more than {MAX_NESTING} deep, and no ONNX tool could read the file."
                remedy = "Nest branches and loops less deeply, or choose with torch.where."
                raise CaptureError.of(Problem(what, origin_of(node).location, remedy))
            check_nesting(subgraph, depth + 1)
