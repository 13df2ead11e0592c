"""Other spellings for the operators that the inference crashes on, or evaluates wrongly."""

from collections.abc import Sequence

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of, outputs_of
from fx2onnx.builder.builder import END
from fx2onnx.builder.metadata import MetaKey
from fx2onnx.core.onnx_graph import attribute, attributes_of
from fx2onnx.passes.rewriter.driver import Rules, emit_like
from fx2onnx.passes.rewriter.matching import (
    first_input,
    integers,
    is_filled_with,
    operand,
    produced_by,
    result_of,
)

rules = Rules()

# From opset 18 axes are an input, and the inference then gives a shape only to ReduceSum and ReduceMean.
_SHAPELESS = tuple(f"Reduce{kind}" for kind in ("L1", "L2", "LogSumExp", "Max", "Min", "Prod"))
# The inference computes the results of these, as formulas in the inputs' sizes.
_EVALUATED = (
    *("Add", "Cast", "Concat", "Div", "Equal", "Floor", "Gather", "Max", "Min", "Mul", "Neg", "Reshape"),
    *("Slice", "Squeeze", "Sub", "Unsqueeze", "Where"),
)
_IS_SETTLED = MetaKey[bool]("is_settled")  # on an Equal that the inference may evaluate


@rules.rewrites(*_SHAPELESS)
def omit_all_axes(g: Builder, node: ir.Node) -> Value | None:
    """Leaves out the axes of a reduction over all of them."""
    x = first_input(node)
    return emit_like(g, node, x) if len(_axes(node)) == x.rank > 0 else None


@rules.rewrites("ReduceL1", "ReduceL2")
def norm_as_sum(g: Builder, node: ir.Node) -> Value | None:
    """Spells a norm with ReduceSum, whose kernel is also the faster one. Squares could overflow 16 bits."""
    x = first_input(node)
    if not _axes(node) or not result_of(node).use_count or x.dtype not in (DType.FLOAT, DType.DOUBLE):
        return None
    return _sum_like(g, node, g.Abs(x)) if node.op_type == "ReduceL1" else g.Sqrt(_sum_like(g, node, x * x))


@rules.rewrites("Greater")
def count_instead_of_testing(g: Builder, node: ir.Node) -> Value | None:
    """Tells `any` and `all` by the number of elements that are true, or false."""
    found, zero = inputs_of(node)
    reduction = produced_by(found, "ReduceMax", "ReduceMin")
    if reduction is None or not is_filled_with(zero, 0) or found.dtype != DType.INT32:
        return None
    flags = first_input(reduction)
    expand = produced_by(flags, "Expand")
    cast = produced_by(first_input(expand) if expand else flags, "Cast")
    if cast is None or first_input(cast).dtype != DType.BOOL or not 0 < len(_axes(reduction)) < flags.rank:
        return None
    if reduction.op_type == "ReduceMax":
        return _sum_like(g, reduction, flags) > zero
    return g.Equal(_sum_like(g, reduction, 1 - flags), zero)


@rules.rewrites("ReduceMax", "ReduceMin")
def gather_extreme(g: Builder, node: ir.Node) -> Value | None:
    """Reads an extreme at its position, if the graph finds that anyway."""
    x, axes, keepdims = first_input(node), _axes(node), attribute(node, "keepdims", 1)
    op_type = node.op_type.replace("Reduce", "Arg")
    searches = (user for user in x.consumers() if user.op_type == op_type and user.graph is node.graph)
    search = next((user for user in searches if [attribute(user, "axis", 0) % x.rank] == axes), None)
    if search is None or attribute(search, "keepdims", 1) != keepdims:
        return None
    position = emit_like(g, search, x)  # the other may come later, and is then eliminated
    if keepdims:
        return g.GatherElements(x, position, axis=axes[0])
    return g.squeeze(g.GatherElements(x, g.unsqueeze(position, *axes), axis=axes[0]), *axes)


@rules.rewrites("Resize")
def resize_all_axes(g: Builder, node: ir.Node) -> Value | None:
    """Gives Resize a size for every axis, since the inference takes the sizes for the whole shape."""
    attributes, sizes, result = attributes_of(node), operand(node, 3), result_of(node)
    if attributes.pop("axes", None) is None or sizes is None or sizes.content is None or not result.use_count:
        return None
    if operand(node, 1) is not None or "keep_aspect_ratio_policy" in attributes:
        return None
    return g.Resize(first_input(node), None, None, list(result.dims), outputs=result.typed, **attributes)


@rules.rewrites("Loop")
def give_trip_count(g: Builder, node: ir.Node) -> Sequence[Value] | None:
    """Gives a `while` loop the greatest count, since the inference looks up an input that is left out."""
    count, *others = inputs_of(node)
    if count is not None:
        return None
    results = g.Loop(END, *others, body=attribute(node, "body"), outputs=[x.typed for x in outputs_of(node)])
    node.attributes.clear()
    return results


@rules.rewrites("Equal")
def hide_comparison_of_sizes(g: Builder, node: ir.Node) -> Value | None:
    """Keeps the inference from deciding `n == 1`. It finds that false, and overwrites the true branch."""
    a, b = inputs_of(node)
    is_read = any(user.op_type in (*_EVALUATED, "If") for user in result_of(node).consumers())
    if not is_read or _IS_SETTLED.get(node) or not _is_evaluated([a, b]) or _are_one_size(a, b):
        return None
    equal = emit_like(g, node, a, b)
    _IS_SETTLED.set(g.emitted[-1], True)
    return equal & equal


def _axes(reduction: ir.Node) -> list[int]:
    """The axes that a reduction has as a literal input. None are listed if it has no such input."""
    return sorted({axis % first_input(reduction).rank for axis in integers(operand(reduction, 1)) or ()})


def _sum_like(g: Builder, reduction: ir.Node, x: Value) -> Value:
    axes, keepdims = operand(reduction, 1), attribute(reduction, "keepdims", 1)
    return g.ReduceSum(x, axes, keepdims=keepdims, outputs=result_of(reduction).typed)


def _is_evaluated(values: list[Value]) -> bool:
    """Whether the inference knows the contents of all the values."""
    seen = set(values)
    while values:
        value = values.pop()
        node = value.producer()
        if value.const_value is not None or (node and node.op_type in ("Shape", "Size")):
            continue
        if node is None or node.op_type not in _EVALUATED or value.rank > 1:
            return False
        sources = {x for x in inputs_of(node) if x is not None and x not in seen}
        seen |= sources
        values += sources
    return True


def _are_one_size(*values: Value) -> bool:
    """Whether the values are all read from axes of one name, or are the least or greatest of such."""
    reads = [source for value in values for source in _reads(value)]
    return None not in reads and len(set(reads)) == 1


def _reads(value: Value) -> list[object]:
    if extreme := produced_by(value, "Max", "Min"):
        return [size for x in inputs_of(extreme) for size in _reads(x)]
    shape = produced_by(value, "Shape")
    return [shape and first_input(shape).dims[attribute(shape, "start", 0) : attribute(shape, "end")]]
