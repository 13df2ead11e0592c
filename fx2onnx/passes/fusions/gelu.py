"""GELU, exact or with tanh, however its products are grouped."""

import math
from collections import defaultdict
from typing import TypeAlias

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Value, inputs_of
from fx2onnx.passes.fusions.terms import either_way, inner_step, scalar_of, scaling_of
from fx2onnx.passes.rewriter.driver import Rules
from fx2onnx.passes.rewriter.matching import first_input, produced_by, result_of

rules = Rules()

# The coefficient of each power.
_Polynomial: TypeAlias = dict[int, float]

_ARGUMENTS: dict[str, _Polynomial] = {
    "Erf": {1: math.sqrt(0.5)},
    "Tanh": {1: math.sqrt(2 / math.pi), 3: 0.044715 * math.sqrt(2 / math.pi)},
}
_ROUNDING = 2**-22  # what float32 does to a product of two constants; 1.41421 is no root of 2
_DEEPEST = 6


@rules.rewrites("Mul", "Div")
def fuse_gelu(g: Builder, node: ir.Node) -> Value | None:
    """`0.5 * x * (1 + curve(polynomial(x)))`."""
    if result_of(node).dtype != DType.FLOAT or (product := _product_of(node)) is None:
        return None
    factors, coefficient = product
    if len(factors) != 2 or coefficient != 0.5:
        return None
    for x, gate in factors, factors[::-1]:
        curve = _curve_of(gate)
        if curve is None or x.typed != result_of(node).typed:
            continue
        found, wanted = _polynomial(first_input(curve), x, _DEEPEST), _ARGUMENTS[curve.op_type]
        if found is None or found.keys() != wanted.keys():
            continue
        if all(math.isclose(found[power], wanted[power], rel_tol=_ROUNDING) for power in wanted):
            return g.Gelu(x, approximate="tanh" if curve.op_type == "Tanh" else "none", outputs=x.typed)
    return None


def _product_of(node: ir.Node) -> tuple[list[Value], float] | None:
    """The tensors and the number that this operator and at most one before it multiply."""
    if scaling := scaling_of(node):
        inner = inner_step(scaling[0], "Mul")
        return None if inner is None else (list(inputs_of(inner)), scaling[1])
    for a, b in either_way(node) if node.op_type == "Mul" else ():
        if scaling := scaling_of(inner_step(a, "Mul", "Div")):
            return [scaling[0], b], scaling[1]
    return None


def _curve_of(gate: Value) -> ir.Node | None:
    for curve, one in either_way(inner_step(gate, "Add")):
        if scalar_of(one) == 1:
            return inner_step(curve, *_ARGUMENTS)
    return None


def _polynomial(value: Value, x: Value, depth: int) -> _Polynomial | None:
    if value is x:
        return {1: 1.0}
    if (number := scalar_of(value)) is not None:
        return {0: number}
    node = produced_by(value, "Add", "Mul", "Div", "Pow") if depth else None
    if node is None:
        return None
    a, b = (_polynomial(operand, x, depth - 1) for operand in inputs_of(node))
    if a is None or b is None:
        return None
    if node.op_type == "Pow":
        return {3: 1.0} if (a, b) == ({1: 1}, {0: 3}) else {2: 1.0} if (a, b) == ({1: 1}, {0: 2}) else None
    if node.op_type == "Div":
        return {power: c / b[0] for power, c in a.items()} if b.keys() == {0} and b[0] else None
    if node.op_type == "Add":
        return {power: a.get(power, 0) + b.get(power, 0) for power in a | b}
    product = defaultdict[int, float](float)
    for m, c in a.items():
        for n, d in b.items():
            product[m + n] += c * d
    return product
