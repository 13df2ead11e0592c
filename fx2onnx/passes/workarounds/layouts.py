"""A workaround for ONNX Runtime's optimizer, which moves a Resize to channels last if that saves Transposes.

It then overlooks `axes`, and its cubic kernel refuses to shrink in that layout.
"""

import onnx_ir as ir

from fx2onnx.builder import Builder, Type, Value
from fx2onnx.core.onnx_graph import attribute, attributes_of
from fx2onnx.passes.expansions.table import works_around
from fx2onnx.passes.rewriter.matching import first_input, operand, result_of

_LAYOUT_CHANGES = ([0, 3, 1, 2], [0, 2, 3, 1])
_FIXING_THE_LAYOUT = ("AveragePool", "Conv", "ConvTranspose", "MatMul", "MaxPool")


def _may_break(node: ir.Node) -> bool:
    x, counts = first_input(node), result_of(node).dims
    if x.rank != 4 or x.dims[:2] != counts[:2] or operand(node, 1) is not None:
        return False
    grows = all(isinstance(n, int) and isinstance(m, int) and m >= n for n, m in zip(x.dims[2:], counts[2:]))
    shrinks_cubically = attribute(node, "mode") == "cubic" and not grows
    return (shrinks_cubically or list(attribute(node, "axes", ())) == [2, 3]) and _follows_a_transpose(x)


def _follows_a_transpose(x: Value) -> bool:
    """Whether a change of layout could be pushed as far as this value."""
    waiting, seen = [x], {x}
    while waiting:
        if (node := waiting.pop().producer()) is None or node.op_type in _FIXING_THE_LAYOUT:
            continue
        if node.op_type == "Transpose" and list(attribute(node, "perm", ())) in _LAYOUT_CHANGES:
            return True
        inputs = {v for v in node.inputs if isinstance(v, Value) and v.shape and v.rank == 4} - seen
        seen |= inputs
        waiting += inputs
    return False


@works_around("Resize", feature="channels_last", when=_may_break)
def resize_planes(g: Builder, node: ir.Node) -> Value:
    """Resizes the planes of all images as those of one, behind a Reshape that no Transpose gets past."""
    x, scales, sizes = first_input(node), operand(node, 2), operand(node, 3)
    (batch, channels, *area), counts = x.dims, result_of(node).dims[2:]
    planes = (1, batch) if channels == 1 else (batch * channels, 1)
    if sizes is not None and attribute(node, "axes") is None:
        sizes = g.concat([g.value(list(planes), sizes.dtype), g.narrow(sizes, 0, 2, 2)], 0)
    typed = Type(x.dtype, (*planes, *counts))
    y = g.Resize(g.reshape(x, [*planes, *area]), None, scales, sizes, outputs=typed, **attributes_of(node))
    return g.reshape(y, [batch, channels, *counts])
