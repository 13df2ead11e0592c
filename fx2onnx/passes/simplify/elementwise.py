"""Clean-up of casts, arithmetic, logic and broadcasting. No rule adds error, or changes a -0.0 or a NaN."""

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of
from fx2onnx.builder.shape_inference import broadcast_dims
from fx2onnx.passes.rewriter.driver import Rules, can_be_output, emit_like
from fx2onnx.passes.rewriter.matching import (
    ELEMENTWISE,
    first_input,
    holds_exactly,
    is_filled_with,
    is_used_once,
    produced_by,
    result_of,
)

rules = Rules()

# The right operand that changes nothing. Adding 0.0 would turn -0.0 into 0.0.
_NEUTRAL = {"Add": -0.0, "Sub": 0.0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False, "Xor": False}
_COMMUTATIVE = ("Add", "Mul", "And", "Or", "Xor")
_OPPOSITE = {
    "Less": "GreaterOrEqual",
    "LessOrEqual": "Greater",
    "Greater": "LessOrEqual",
    "GreaterOrEqual": "Less",
}


@rules.rewrites("Identity")
def drop_identity(g: Builder, node: ir.Node) -> Value | None:
    """Drops an Identity, unless a graph output needs it."""
    x = first_input(node)
    return x if can_be_output(x, g.graph) or not result_of(node).is_graph_output() else None


@rules.rewrites("Cast")
def merge_casts(g: Builder, node: ir.Node) -> Value | None:
    """Drops a Cast to the same dtype, and a lossless Cast before another."""
    x, to = first_input(node), result_of(node).dtype
    if x.dtype == to:
        return x
    inner = produced_by(x, "Cast")
    if inner is None or not holds_exactly(x.dtype, (origin := first_input(inner)).dtype):
        return None
    # Out of range, an integer wraps around and a float does not.
    if (
        x.dtype.is_floating_point()
        and to.is_integer()
        and origin.dtype.is_integer()
        and not holds_exactly(to, origin.dtype)
    ):
        return None
    return origin if origin.dtype == to else emit_like(g, node, origin)


@rules.rewrites(*_NEUTRAL)
def drop_neutral_operand(g: Builder, node: ir.Node) -> Value | None:
    """Drops an operation that changes nothing, such as `x * 1`."""
    a, b = inputs_of(node)
    for x, other in [(a, b), (b, a)] if node.op_type in _COMMUTATIVE else [(a, b)]:
        if is_filled_with(other, _NEUTRAL[node.op_type]):
            return _broadcast_like(g, node, x)
    return None


@rules.rewrites("Mul")
def divide_by_root(g: Builder, node: ir.Node) -> Value | None:
    """`x * rsqrt(y)` as `x / sqrt(y)`: one rounding fewer, and the form in which runtimes recognise RMSNorm.

    Unlike that of any number, the reciprocal of a root never overflows.
    """
    a, b = inputs_of(node)
    for x, factor in (a, b), (b, a):
        reciprocal = produced_by(factor, "Reciprocal")
        if reciprocal and is_used_once(factor) and produced_by(first_input(reciprocal), "Sqrt"):
            return g.Div(x, first_input(reciprocal), outputs=result_of(node).typed)
    return None


@rules.rewrites("And", "Or")
def drop_decided_logic(g: Builder, node: ir.Node) -> Value | None:
    """Simplifies `x & False`, `x | True`, `x & x` and `x | x`."""
    a, b = inputs_of(node)
    decisive = node.op_type == "Or"
    if is_filled_with(a, decisive) or is_filled_with(b, decisive):
        return _broadcast_like(g, node, g.constant(decisive))
    return a if a is b else None


@rules.rewrites("Not", "Neg")
def drop_double_negation(g: Builder, node: ir.Node) -> Value | None:
    """Drops two Nots or two Negs in a row."""
    inner = produced_by(first_input(node), node.op_type)
    return first_input(inner) if inner else None


@rules.rewrites("Not")
def invert_comparison(g: Builder, node: ir.Node) -> Value | None:
    """Replaces a negated comparison of integers by its opposite. Not for floats: NaN fails both."""
    inner = produced_by(first_input(node), *_OPPOSITE)
    if inner is None or not is_used_once(first_input(node)) or not first_input(inner).dtype.is_integer():
        return None
    if not g.supports(_OPPOSITE[inner.op_type]):
        return None
    return g.op(_OPPOSITE[inner.op_type], *inputs_of(inner), outputs=result_of(node).typed)


@rules.rewrites("Where")
def simplify_where(g: Builder, node: ir.Node) -> Value | None:
    """Simplifies a Where whose condition is known or negated, or that is really And or Or."""
    condition, a, b = inputs_of(node)
    typed = result_of(node).typed
    if a is b or is_filled_with(condition, True):
        return _broadcast_like(g, node, a)
    if is_filled_with(condition, False):
        return _broadcast_like(g, node, b)
    if negation := produced_by(condition, "Not"):
        return g.Where(first_input(negation), b, a, outputs=typed)
    if typed.dtype == DType.BOOL and b.rank == 0 and is_filled_with(b, False):
        return g.And(condition, a, outputs=typed)
    if typed.dtype == DType.BOOL and a.rank == 0 and is_filled_with(a, True):
        return g.Or(condition, b, outputs=typed)
    return None


@rules.rewrites("Expand")
def merge_expands(g: Builder, node: ir.Node) -> Value | None:
    """Drops an Expand that changes nothing, and merges two in a row."""
    x = first_input(node)
    if x.dims == result_of(node).dims:
        return x
    inner = produced_by(x, "Expand")
    return g.expand(first_input(inner), result_of(node).dims) if inner and is_used_once(x) else None


@rules.rewrites(*ELEMENTWISE)
def expand_afterwards(g: Builder, node: ir.Node) -> Value | None:
    """Moves an Expand behind an elementwise operator, or drops it if the other operands broadcast."""
    for index, value in enumerate(node.inputs):
        if (expand := produced_by(value, "Expand")) is None:  # type: ignore[arg-type]
            continue
        inputs = list(inputs_of(node))
        inputs[index], shape = inputs_of(expand)
        dims, result = tuple(broadcast_dims(*(x.dims for x in inputs))), result_of(node)
        if dims == result.dims:
            return emit_like(g, node, *inputs)
        if None not in dims and is_used_once(result_of(expand)):
            small = emit_like(g, node, *inputs, outputs=Type(result.dtype, g.known_dims(dims)))
            return g.Expand(small, shape, outputs=result.typed)
    return None


def _broadcast_like(g: Builder, node: ir.Node, x: Value) -> Value:
    return g.expand(x, result_of(node).dims)
