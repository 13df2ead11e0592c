"""Does without operators on tensors that are always empty, which runtimes seldom expect."""

import math

import onnx_ir as ir

from fx2onnx.builder import Builder, Value, inputs_of, outputs_of
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import first_input, is_rewritable, known_from_inputs, operand, result_of
from fx2onnx.targets.target import EVERY_OPERATOR

_OF_NOTHING = {"ReduceL1": 0, "ReduceL2": 0, "ReduceMean": math.nan, "ReduceProd": 1, "ReduceSum": 0}


def _is_empty(x: Value) -> bool:
    return not x.typed.container and 0 in x.dims


def _computes_nothing(node: ir.Node) -> bool:
    first = next(iter(inputs_of(node)), None)
    is_fill = node.op_type in ("Constant", "ConstantOfShape") or (
        node.op_type in ("Expand", "Identity") and first is not None and first.const_value is not None
    )
    return not is_fill and is_rewritable(node) and all(map(_is_empty, outputs_of(node)))


@expands(EVERY_OPERATOR, feature="empty_result", when=_computes_nothing)
def fill_with_nothing(g: Builder, node: ir.Node) -> list[Value] | None:
    """A tensor of each result's shape."""
    results = outputs_of(node)
    if not all(known_from_inputs(g, x.dims) for x in results):
        return None
    return [g.expand(g.constant(0, x.dtype), x.dims) for x in results]


@expands("Pad", *_OF_NOTHING, feature="empty_input", when=lambda n: _is_empty(first_input(n)))
def fill_with_a_number(g: Builder, node: ir.Node) -> Value | None:
    """What a reduction gives for no elements, or nothing but padding."""
    result, filler = result_of(node), operand(node, 2)
    if not known_from_inputs(g, result.dims):
        return None
    return g.full(result.dims, _OF_NOTHING.get(node.op_type, 0) if filler is None else filler, result.dtype)
