"""The dtypes and shapes of a finished graph, declared so that tract agrees with them."""

import re
from collections.abc import Sequence

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of, outputs_of
from fx2onnx.core.onnx_graph import nodes_of
from fx2onnx.core.symbolic import Symbolic
from fx2onnx.passes.legalize.naming import UniqueNames
from fx2onnx.passes.rewriter.driver import emitting_before, replace_node
from fx2onnx.passes.rewriter.matching import first_input, is_rewritable, result_of
from fx2onnx.passes.tract.scope import refusal
from fx2onnx.targets.target import EVERY_OPERATOR


def declare_for_tract(g: Builder) -> None:
    """Refuses dtypes that tract lacks, keeps int64 data apart from sizes, and declares only plain sizes."""
    if not g.target.proves_sizes:
        return
    graph, lacking = g.model.graph, g.target.unsupported_dtypes[EVERY_OPERATOR]
    for node in nodes_of(graph):
        for x in (*inputs_of(node), *outputs_of(node)):
            if x is not None and (x.typed.container or x.dtype in lacking):
                what = (
                    f"{x.typed.container} of tensors"
                    if x.typed.container
                    else f"{x.dtype.name.lower()} tensor"
                )
                raise refusal(node, f"a graph with a {what}", "Use plain tensors of another dtype")
        if node.op_type == "Cast" and is_rewritable(node) and result_of(node).dtype == DType.INT64:
            # What is cast to int64, tract takes for sizes, which few of its operators accept.
            with emitting_before(g, node):
                cast = g.CastLike(
                    first_input(node), g.constant(0, DType.INT64), outputs=result_of(node).typed
                )
                replace_node(g, node, cast, "cast_like_int64")

    names = _names_of_sizes(inputs_of(graph))
    inner = [x for node in nodes_of(graph) for x in outputs_of(node)]
    for x in (*inputs_of(graph), *inner, *(x for body in graph.subgraphs() for x in inputs_of(body))):
        is_ignored = x.graph is graph and x.is_graph_output()  # tract does not read the outputs' shapes
        x.shape = ir.Shape(
            [names.get(n, str(n) if is_ignored else None) if isinstance(n, Symbolic) else n for n in x.dims]
        )


def _names_of_sizes(inputs: Sequence[Value]) -> dict[Symbolic, str]:
    """A name for each of the inputs' sizes that tract takes for one symbol, and not for a formula."""
    sizes = dict.fromkeys(size for x in inputs for size in x.dims if isinstance(size, Symbolic))
    plain = {size: re.sub(r"^(?=[\d.]|unk__)|[^\w.]", "_", str(size), flags=re.ASCII) for size in sizes}
    unique = UniqueNames([name for size, name in plain.items() if name == str(size)])
    return {size: name if name == str(size) else unique.claim(name) for size, name in plain.items()}
