"""Workarounds for a runtime that divides and reduces integers in float32, which holds 24 bits."""

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of
from fx2onnx.builder.checks import is_check_factor
from fx2onnx.builder.metadata import CHECK, MetaKey
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.passes.expansions.table import works_around
from fx2onnx.passes.rewriter.matching import first_input, produced_by, reduced_axes, result_of

_LONGEST_SHIFT = 30  # whose power of two fits int32
_IS_SIZE = MetaKey[bool]("is_size")


def _is_size(value: Value) -> bool:
    """Whether the value is made of constants and single axes' sizes. A product of sizes may be too large."""
    waiting, seen = [value], set[Value]()
    while waiting:
        x = waiting.pop()
        node = x.producer()
        if x.const_value is not None or _IS_SIZE.get(x) or (node and node.op_type == "Shape"):
            continue
        if node is None or x.rank > 1 or node.op_type in ("If", "Loop", "Range", "Size"):
            return False
        sources = [source for source in inputs_of(node) if source and source.const_value is None]
        sources = [source for source in sources if not is_check_factor(source)]
        if node.op_type == "Mul" and len(sources) > 1:
            return False
        waiting += set(sources) - seen
        seen.update(sources)
    _IS_SIZE.set(value, True)
    return True


def _may_be_large(node: ir.Node) -> bool:
    x = first_input(node)
    source = first_input(cast) if (cast := produced_by(x, "Cast")) else x
    return x.dtype.is_integer() and min(x.dtype.bitwidth, source.dtype.bitwidth) > 16 and not _is_size(x)


@works_around("Div", "Mod", feature="large_integers", when=_may_be_large)
def divide_remainder_again(g: Builder, node: ir.Node) -> Value:
    """Corrects a rough quotient by that of what it leaves over, and then by one if that overshoots."""
    a, b = inputs_of(node)
    rough = a / b
    quotient = rough + (a - rough * b) / b
    rest = a - quotient * b
    if node.op_type == "Mod" and not attribute(node, "fmod"):
        return g.Where(rest * g.Sign(b) < 0, rest + b, rest)
    excess = g.Where(rest * g.Sign(a) < 0, g.Sign(a) * g.Sign(b), 0)
    return quotient - excess if node.op_type == "Div" else rest + excess * b


@works_around("BitShift", feature="right", when=lambda node: attribute(node, "direction") == "RIGHT")
def divide_by_powers_of_two(g: Builder, node: ir.Node) -> Value:
    """Divides, in as many steps as it takes for each divisor to fit int32."""
    x, count = inputs_of(node)
    most = x.dtype.bitwidth if count.literal is None else int(count.literal.max(initial=0))
    powers = g.constant([2**places for places in range(min(_LONGEST_SHIFT + 1, x.dtype.bitwidth))], x.dtype)
    for _ in range(0, max(min(most, x.dtype.bitwidth), 1), _LONGEST_SHIFT):
        places = g.Min(count, powers.dims[0] - 1)
        x, count = x / g.Gather(powers, g.cast(places, DType.INT64)), count - places
    return x


def _adds_integers(node: ir.Node) -> bool:
    x = first_input(node)
    is_check = (producer := x.producer()) is not None and CHECK.get(producer)
    return x.dtype.is_integer() and not is_check and not _is_size(x)


@works_around("ReduceSum", feature="large_integers", when=_adds_integers)
@works_around("ReduceMax", "ReduceMin", feature="large_integers", when=_may_be_large)
def reduce_by_picking(g: Builder, node: ir.Node) -> Value | None:
    """Picks the last running sum, or the element at the position of the extreme, one axis at a time."""
    x, kind = first_input(node), node.op_type.removeprefix("Reduce")
    if (axes := reduced_axes(node)) is None:
        return None
    neutral = int({"Sum": 0, "Max": x.dtype.min, "Min": x.dtype.max}[kind])
    for axis in reversed(axes):
        typed = Type(x.dtype, (*x.dims[:axis], 1, *x.dims[axis + 1 :]))
        row = g.concat([x, g.full(typed.dims, neutral, x.dtype)], axis)  # so that none is empty
        if kind == "Sum":
            x = g.Gather(g.CumSum(row, axis), [-1], axis=axis, outputs=typed)
        else:
            x = g.GatherElements(row, g.op(f"Arg{kind}", row, axis=axis), axis=axis, outputs=typed)
    return x if x.rank == result_of(node).rank else g.squeeze(x, *axes)
