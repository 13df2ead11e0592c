"""Loop-invariant code motion: lifts out of a loop the work that is the same in every iteration."""

from collections.abc import Sequence

import onnx_ir as ir

from fx2onnx.builder import Builder, inputs_of, origin_of
from fx2onnx.builder.shape_inference import sizes_by_axis
from fx2onnx.core.onnx_graph import attribute, nodes_inside, nodes_of
from fx2onnx.core.symbolic import Size, product
from fx2onnx.passes.rewriter.driver import tag_with_rule
from fx2onnx.passes.rewriter.matching import ELEMENTWISE, integers, is_pure, is_rewritable, operand, result_of

_NEVER_FAILING = frozenset(("Flatten", "Shape", "Size", "Softmax", "Transpose", "Trilu", "Unsqueeze"))


def hoist_invariants(g: Builder) -> None:
    """Moves invariant nodes before their loop, unless they could fail where the loop would not run."""
    # Inner loops come first, so that their work can leave the outer ones too.
    for loop in reversed(nodes_of(g.model.graph)):
        if loop.op_type not in ("Loop", "Scan") or not is_rewritable(loop):
            continue
        assert isinstance(loop.graph, ir.Graph)
        body, runs = attribute(loop, "body"), _certainly_runs(loop)
        for node in list(body):
            if _is_invariant(node, body) and (runs or cannot_fail(node)):
                body.remove(node)
                loop.graph.insert_before(loop, node)
                tag_with_rule(node, "hoist_invariants")
                g.on_rewrite("hoist_invariants", origin_of(node))


def _is_invariant(node: ir.Node, body: ir.Graph) -> bool:
    reads = (value for consumer in (node, *nodes_inside(node)) for value in consumer.inputs if value)
    if any(value.graph is body for value in reads) or any(value.is_graph_output() for value in node.outputs):
        return False
    return is_rewritable(node) and is_pure(node)


def _certainly_runs(loop: ir.Node) -> bool:
    limits = [limit for limit in (operand(loop, 0), operand(loop, 1)) if limit is not None]
    return loop.op_type == "Loop" and all((integers(limit) or [0])[0] > 0 for limit in limits)


def cannot_fail(node: ir.Node) -> bool:
    """Whether it is safe to run the node even when the body that it is in would not have run at all."""
    op_type, inputs = node.op_type, [value for value in inputs_of(node) if value is not None]
    shapes = [value.dims for value in inputs]
    if op_type in ("Div", "Mod") and inputs[0].dtype.is_integer() and not all(integers(inputs[1]) or [0]):
        return False
    if op_type in ELEMENTWISE:
        return _broadcast_together(shapes)
    if op_type == "MatMul":
        a, b = shapes
        return a[-1] == b[-2:][0] and _broadcast_together([a[:-2], b[:-2]])
    if op_type == "Gemm":
        a, b, *bias = shapes
        inner = a[0 if attribute(node, "transA") else 1], b[1 if attribute(node, "transB") else 0]
        return inner[0] == inner[1] and _broadcast_together([result_of(node).dims, *bias])
    if op_type == "Concat":
        axis = attribute(node, "axis") % len(shapes[0])
        return len({(*dims[:axis], *dims[axis + 1 :]) for dims in shapes}) == 1
    if op_type == "Reshape":
        return inputs[1].content is not None and product(shapes[0]) == product(result_of(node).dims)
    if op_type == "Squeeze":
        return [size for size in shapes[0] if size != 1] == [
            size for size in result_of(node).dims if size != 1
        ]
    if op_type in ("ReduceSum", "Slice"):
        return all(value.literal is not None for value in inputs[1:])
    return op_type in _NEVER_FAILING


def _broadcast_together(shapes: Sequence[Sequence[Size]]) -> bool:
    return all(len(sizes) == 1 for sizes in sizes_by_axis(*shapes))
