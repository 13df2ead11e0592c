"""Expansions of functions of floats into the few operators that every runtime has."""

import functools
import itertools
import math

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, Type, Value, inputs_of
from fx2onnx.core.onnx_graph import attribute
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import first_input, result_of

_SELU = {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}


def _is_on_floats(node: ir.Node) -> bool:
    return first_input(node).dtype.is_floating_point()


@expands("IsNaN", since=9)
def differs_from_itself(g: Builder, node: ir.Node) -> Value:
    """`x != x`."""
    return ~g.Equal(first_input(node), first_input(node))


@expands("IsInf", since=10)
def equals_infinity(g: Builder, node: ir.Node) -> Value:
    """Compares with the infinities that are asked for."""
    x, signs = (
        first_input(node),
        (attribute(node, "detect_positive", 1), attribute(node, "detect_negative", 1)),
    )
    wanted = math.inf if signs[0] else -math.inf if signs[1] else math.nan
    return g.Equal(g.Abs(x) if all(signs) else x, wanted)


@expands("Max", "Min", feature="floats", when=_is_on_floats)
def select_extreme_or_nan(g: Builder, node: ir.Node) -> Value:
    """The extreme by comparing and selecting. As in the operator, NaN beats every number."""
    beats = "Greater" if node.op_type == "Max" else "Less"

    def extreme(a: Value, b: Value) -> Value:
        if _is_number(b):
            a, b = b, a
        chosen = g.Where(g.op(beats, a, b), a, b)  # b, if either is NaN
        return chosen if _is_number(a) else g.Where(g.Equal(a, a), chosen, a)

    return functools.reduce(extreme, inputs_of(node))


def _is_number(x: Value) -> bool:
    return x.literal is not None and bool((x.literal == x.literal).all())


@expands("Sign", feature="floats", when=_is_on_floats)
def select_sign(g: Builder, node: ir.Node) -> Value:
    """1 or -1, and otherwise the zero or NaN itself."""
    x = first_input(node)
    return g.Where(x > 0, 1, g.Where(x < 0, -1, x))


@expands("Sum")
def subtract_negated(g: Builder, node: ir.Node) -> Value:
    """Not Add, which ONNX Runtime would join with a quantized product into a Gemm in floats."""
    return functools.reduce(lambda total, x: total - -x, inputs_of(node))


@expands("Selu")
def scale_elu_by_gamma(g: Builder, node: ir.Node) -> Value:
    """`gamma * elu(x)`."""
    alpha, gamma = (attribute(node, name, default) for name, default in _SELU.items())
    return g.Elu(first_input(node), alpha=alpha) * gamma


@expands("PRelu")
def select_slope(g: Builder, node: ir.Node) -> Value:
    """`x * slope` where x is negative."""
    x, slope = inputs_of(node)
    return g.Where(x < 0, x * slope, x)


@expands("LogSoftmax")
def subtract_log_sum(g: Builder, node: ir.Node) -> Value:
    """Subtracts the maximum first, so that no exponential overflows."""
    x = first_input(node)
    axis = attribute(node, "axis", -1) % x.rank
    reduced = Type(x.dtype, (*x.dims[:axis], 1, *x.dims[axis + 1 :]))
    shifted = x - g.ReduceMax(x, [axis], outputs=reduced)
    return shifted - g.Log(g.ReduceSum(g.Exp(shifted), [axis], outputs=reduced))


@expands("ReduceLogSumExp")
def sum_shifted_exponentials(g: Builder, node: ir.Node) -> Value:
    """Subtracts the maximum first, unless that is infinite."""
    x, *axes = inputs_of(node)
    largest = g.ReduceMax(x, *axes, keepdims=1)
    shift = g.Where(g.IsInf(largest), 0, largest)
    return g.reshape(g.Log(g.ReduceSum(g.Exp(x - shift), *axes, keepdims=1)) + shift, result_of(node).dims)


@expands("Det", since=11)
def sum_over_permutations(g: Builder, node: ir.Node) -> Value | None:
    """The determinant of a matrix of up to 3 rows, by its definition."""
    x = first_input(node)
    if not isinstance(size := x.dims[-1], int) or size not in (1, 2, 3):
        return None
    orders = np.array(list(itertools.permutations(range(size))))
    signs = np.linalg.det(np.eye(size)[orders]).round()
    factors = g.Gather(g.reshape(x, [*x.dims[:-2], size**2]), orders + size * np.arange(size), axis=-1)
    terms = g.ReduceProd(factors, [-1], keepdims=0, outputs=Type(x.dtype, factors.dims[:-1]))
    return g.ReduceSum(
        terms * g.constant(signs, x.dtype), [-1], keepdims=0, outputs=Type(x.dtype, x.dims[:-2])
    )
