"""Predicates and accessors with which rules match nodes and values."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of, outputs_of
from fx2onnx.builder.metadata import CHECK
from fx2onnx.core.onnx_graph import attribute, nodes_inside
from fx2onnx.core.symbolic import Size, Symbolic

# Each element of the result depends on one element of each input, after broadcasting.
ELEMENTWISE = (
    *("Abs", "Cast", "Ceil", "Cos", "Erf", "Exp", "Floor", "Gelu", "IsInf", "IsNaN", "Log", "Neg", "Not"),
    *("Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Tanh"),
    *("Add", "Div", "Max", "Min", "Mod", "Mul", "Pow", "Sub", "Where"),
    *("And", "Or", "Xor", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)
_RANDOM = frozenset(
    (
        "Bernoulli",
        "Dropout",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    )
)
_STEPPED = frozenset(("Ceil", "Floor", "Round"))
# A whole number, or a half, is still one after these.
_PASSING_ON = frozenset(
    (
        *("Abs", "Add", "Cast", "Clip", "Max", "Min", "Mul", "Neg", "Sub", "Where"),
        *("Concat", "Expand", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
    )
)
_MOST_STEPS_FOLLOWED = 5
_SIGNIFICANT_BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT: 24, DType.DOUBLE: 53}


def is_rewritable(node: ir.Node) -> bool:
    """Whether rules may rewrite the node and look through it."""
    return not node.domain and CHECK not in node.meta


def is_pure(node: ir.Node) -> bool:
    """Whether the node certainly gives the same result whenever it has the same inputs."""
    return not any(inner.domain or inner.op_type in _RANDOM for inner in (node, *nodes_inside(node)))


def produced_by(value: Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes the value, if it is one of these standard operators."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and is_rewritable(node) else None


def is_used(value: Value) -> bool:
    """Whether the value has a consumer or is a graph output."""
    return value.use_count > 0 or value.is_graph_output()


def is_used_once(value: Value) -> bool:
    """Whether the value has exactly one use, and is no graph output."""
    return value.use_count == 1 and not value.is_graph_output()


def operand(node: ir.Node, index: int) -> Value | None:
    """The node's input at this index, or None if it is left out."""
    return inputs_of(node)[index] if index < len(node.inputs) else None


def first_input(node: ir.Node) -> Value:
    """The node's first input."""
    return inputs_of(node)[0]


def result_of(node: ir.Node) -> Value:
    """The node's first output."""
    return outputs_of(node)[0]


def integers(value: Value | None) -> list[int] | None:
    """The elements of a literal."""
    return None if value is None or value.literal is None else value.literal.ravel().tolist()


def reduced_axes(node: ir.Node) -> list[int] | None:
    """The axes of a Reduce operator in order, if they are known."""
    rank = first_input(node).rank
    axes = attribute(node, "axes", []) if operand(node, 1) is None else integers(operand(node, 1))
    if axes is None or axes or attribute(node, "noop_with_empty_axes"):
        return axes and sorted(axis % rank for axis in axes)
    return list(range(rank))


def is_soon_rounded(node: ir.Node, steps: int = _MOST_STEPS_FOLLOWED) -> bool:
    """Whether the node's result is a float that is rounded to a whole number within a few steps."""
    return result_of(node).dtype.is_floating_point() and any(
        reader.op_type in _STEPPED
        or (reader.op_type == "Cast" and result_of(reader).dtype.is_integer())
        or (reader.op_type in _PASSING_ON and steps and is_soon_rounded(reader, steps - 1))
        for reader in result_of(node).consumers()
    )


def is_filled_with(value: Value, number: float) -> bool:
    """Whether the value is a literal that holds this number, bit for bit, and nothing else."""
    data = value.literal
    if data is None or not data.size:
        return False
    wanted = np.array(number).astype(data.dtype).tobytes()
    return data.flat[:1].tobytes() == wanted and data.tobytes() == wanted * data.size


def known_from_inputs(g: Builder, dims: Iterable[Size]) -> bool:
    """Whether the sizes follow from those of the graph's inputs, and so are the same everywhere."""
    symbols = (symbol for dim in dims if isinstance(dim, Symbolic) for symbol in dim.expr.free_symbols)
    return all(symbol in g.sizes.input_axes for symbol in symbols)


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide == narrow:
        return True
    if wide in _SIGNIFICANT_BITS:
        if narrow.is_floating_point():
            return wide.bitwidth > max(narrow.bitwidth, 16)
        return narrow == DType.BOOL or (narrow.is_integer() and narrow.bitwidth <= _SIGNIFICANT_BITS[wide])
    if wide.is_integer() and narrow.is_integer():
        return bool(wide.min <= narrow.min and narrow.max <= wide.max)
    return wide.is_integer() and narrow == DType.BOOL
