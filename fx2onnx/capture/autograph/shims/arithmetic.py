"""Shims for Python's and NumPy's functions on numbers, which keep a symbol symbolic."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
from torch import Tensor

from fx2onnx.capture.shapes.number_nodes import NumberNode, is_finite, is_infinite, is_nan, is_zero
from fx2onnx.capture.tracer.numpy_arrays import ARRAY_FACTORIES, TracedArray
from fx2onnx.capture.tracer.scalars import NUMBER_TYPES, number_type_of
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core import opaque
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, Symbolic, expr_of, from_expr

IMPLEMENTS_PYTHON = True  # see `exceptions.implements_python`


def is_symbolic(number: Any) -> bool:
    """Whether the value is a number that is known only at run time."""
    return type(number) in SYMBOLIC_TYPES and isinstance(active_tracer().shape_env.unwrap(number), Symbolic)


def number_in(value: Any) -> Any:
    """The number in a one-element tensor or traced array. Any other value is returned as it is."""
    return value.item() if isinstance(value, (Tensor, TracedArray)) else value


def smaller(a: Any, b: Any) -> Any:
    """`min(a, b)` of two numbers, or NotImplemented if the result's type would depend on the run."""
    return _extreme(a, b, "lt", NumberNode.sym_min)


def larger(a: Any, b: Any) -> Any:
    """`max(a, b)` of two numbers, or NotImplemented if the result's type would depend on the run."""
    return _extreme(a, b, "gt", NumberNode.sym_max)


def _extreme(a: Any, b: Any, beats: str, of_one_kind: Callable[..., NumberNode]) -> Any:
    """`a` unless `b` beats it, as in Python: `max(nan, 0.0)` is NaN, and `max(0.0, nan)` is 0.0."""
    first, second = _node(a), _node(b)
    is_beaten = second.compare(beats, first)
    if first.pytype is not second.pytype:
        known = first.shape_env.known(is_beaten.expr)
        return NotImplemented if known is None else b if known else a
    if first.pytype is int:
        for winner, loses in ((a, is_beaten), (b, first.compare(beats, second))):
            if first.shape_env.implied(loses.expr) is False:
                return winner
    return _number(is_beaten.sym_ite(second, first) if first.is_bool() else of_one_kind(first, second))


def bit_length(number: Any) -> Any:
    """As `number.bit_length()`."""
    return _number(opaque.BitLength(_int_expr(_node(number))))


def _node(number: Any) -> NumberNode:
    shape_env = active_tracer().shape_env
    if type(number) in SYMBOLIC_TYPES:
        return shape_env.wrap(Symbolic(number.node.expr)).node
    return shape_env.wrap(Symbolic(expr_of(number_type_of(number)(number)))).node


def _number(result: NumberNode | sympy.Basic) -> Any:
    return active_tracer().shape_env.wrap(
        from_expr(result.expr if isinstance(result, NumberNode) else result)
    )


def _int_expr(node: NumberNode) -> sympy.Expr:
    if node.is_float():
        raise TypeError("'float' object cannot be interpreted as an integer")
    return node.pos().expr


def _shim(original: Callable[..., Any], compute: Callable[..., Any], *counts: int) -> Callable[..., Any]:
    """A shim that calls `compute` on nodes, if it gets one of `counts` numbers and any is symbolic."""

    def shim(*args: Any, **kwargs: Any) -> Any:
        if kwargs or (counts and len(args) not in counts):
            return NotImplemented
        numbers = [arg.item() if isinstance(arg, np.generic) else number_in(arg) for arg in args]
        if not all(isinstance(number, NUMBER_TYPES) for number in numbers):
            return NotImplemented
        if not any(map(is_symbolic, numbers)):
            return original(*map(active_tracer().shape_env.unwrap, numbers))
        return _number(compute(*map(_node, numbers)))

    return shim


# The functions of `math`


def _log(x: NumberNode, base: NumberNode | None = None) -> NumberNode:
    """As `math.log`. CPython divides two natural logarithms, so `log(243, 3)` is just below 5."""
    natural = x.math_function("log")
    return natural if base is None else natural.float_truediv(base.math_function("log"))


def _isqrt(x: NumberNode) -> sympy.Expr:
    x.shape_env.raises_if(_int_expr(x) < 0, ValueError, "isqrt() argument must be nonnegative")
    return opaque.IntSqrt(_int_expr(x))


def _gcd(*nodes: NumberNode) -> sympy.Expr:
    first, *others = map(_int_expr, nodes)
    return functools.reduce(opaque.Gcd, others, first) if others else abs(first)


def _lcm(*nodes: NumberNode) -> NumberNode:
    multiple = nodes[0].wrap_int(1)
    for node in nodes:
        divisor = node.of(_gcd(multiple, node)).sym_max(node.wrap_int(1))
        multiple = multiple.int_floordiv(divisor).mul(node).abs()
    return multiple


def _fmod(a: NumberNode, b: NumberNode) -> sympy.Expr:
    x, y = a.sym_float().expr, b.sym_float().expr
    is_undefined = (is_infinite(x) | is_zero(y)) & ~is_nan(x) & ~is_nan(y)
    a.shape_env.raises_if(is_undefined, ValueError, "math domain error")
    return opaque.Fmod(x, y)


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    numbers = [number_in(number) for number in (a, b, rel_tol, abs_tol)]
    if not all(isinstance(number, NUMBER_TYPES) for number in numbers) or not any(map(is_symbolic, numbers)):
        return NotImplemented
    x, y, relative, absolute = (_node(number).sym_float() for number in numbers)
    is_negative = relative.lt(x.wrap_float(0.0)).or_(absolute.lt(x.wrap_float(0.0)))
    x.shape_env.raises_if(is_negative.expr, ValueError, "tolerances must be non-negative")
    gap, allowed = y.sub(x).abs(), (relative.mul(y).abs(), relative.mul(x).abs(), absolute)
    is_near = sympy.Or(*(gap.le(most).expr for most in allowed))
    return _number(x.eq(y).expr | (is_finite(x.expr) & is_finite(y.expr) & is_near))


def _on_floats(function: Callable[..., sympy.Basic]) -> Callable[..., NumberNode]:
    return lambda *nodes: nodes[0].of(function(*(node.sym_float().expr for node in nodes)))


def _times(factor: float) -> Callable[[NumberNode], NumberNode]:
    return lambda x: x.mul(x.wrap_float(factor))


# NumPy's functions give NaN or an infinity where those of `math` raise.


def _numpy_shim(
    original: Callable[..., Any], compute: Callable[..., Any], count: int = 1
) -> Callable[..., Any]:
    shim = _shim(original, compute, count)

    def of_ints_and_floats(*args: Any, **kwargs: Any) -> Any:
        """The shim for ints and floats only. Bools and NumPy's scalars would choose another precision."""
        are_plain = all(isinstance(arg, NUMBER_TYPES) and number_type_of(arg) is not bool for arg in args)
        return shim(*args, **kwargs) if are_plain and any(map(is_symbolic, args)) else NotImplemented

    return of_ints_and_floats


def _numpy_rounding(ufunc: Any, of_floats: Callable[..., sympy.Expr]) -> Callable[[NumberNode], NumberNode]:
    keeps_ints = isinstance(ufunc(1), np.integer)  # this depends on NumPy's version
    return lambda x: x.of(of_floats(x.expr)) if x.is_float() else x if keeps_ints else x.sym_float()


def _numpy_extreme(extreme: Callable[..., NumberNode], a: NumberNode, b: NumberNode) -> NumberNode:
    """As `np.minimum` or `np.maximum`: NaN wins on either side, and an int beside a float becomes one."""
    best = extreme(b, a)
    return a.of(is_nan(a.expr)).sym_ite(a, best) if a.is_float() else best


def _numpy_prod(items: Any, *args: Any, **kwargs: Any) -> Any:
    is_plain = not args and not kwargs and isinstance(items, (tuple, list))
    are_numbers = is_plain and all(isinstance(item, NUMBER_TYPES) for item in items)
    return math.prod(items) if are_numbers and any(map(is_symbolic, items)) else NotImplemented


def _to_nearest(expr: sympy.Expr) -> sympy.Expr:
    return opaque.FloatRound(expr, 0)


_TESTS = {"isnan": is_nan, "isinf": is_infinite, "isfinite": is_finite}
_UNARY: dict[Any, Callable[..., Any]] = {
    int: NumberNode.trunc,
    float: NumberNode.sym_float,
    math.ceil: NumberNode.ceil,
    math.floor: NumberNode.floor,
    math.trunc: NumberNode.trunc,
    math.isqrt: _isqrt,
    math.fabs: _on_floats(opaque.FloatAbs),
    math.degrees: _times(180 / math.pi),
    math.radians: _times(math.pi / 180),
    **{getattr(math, name): _on_floats(test) for name, test in _TESTS.items()},
    **{getattr(math, name): operator.methodcaller("math_function", name) for name in opaque.MATH_FUNCTIONS},
}
_BINARY: dict[Any, Callable[..., Any]] = {
    math.pow: functools.partial(NumberNode.float_pow, is_math_pow=True),
    math.fmod: _fmod,
    math.copysign: _on_floats(opaque.CopySign),
}
_ROUNDINGS = {
    np.ceil: opaque.FloatCeil,
    np.floor: opaque.FloatFloor,
    np.rint: _to_nearest,
    np.round: _to_nearest,
}
_NUMPY_UNARY: dict[Any, Callable[..., Any]] = {
    np.abs: NumberNode.abs,
    **{ufunc: _numpy_rounding(ufunc, function) for ufunc, function in _ROUNDINGS.items()},
    **{getattr(np, name): _on_floats(test) for name, test in _TESTS.items()},
    **{opaque.ufunc_of(name): _on_floats(function) for name, function in opaque.MATH_FUNCTIONS.items()},
}
# The shim for each original function. A shim returns NotImplemented to have the original called.
ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **{original: _shim(original, compute, 1) for original, compute in _UNARY.items()},
    **{original: _shim(original, compute, 2) for original, compute in _BINARY.items()},
    **{original: _numpy_shim(original, compute) for original, compute in _NUMPY_UNARY.items()},
    math.log: _shim(math.log, _log, 1, 2),
    math.gcd: _shim(math.gcd, _gcd),
    math.lcm: _shim(math.lcm, _lcm),
    math.isclose: _isclose,
    np.minimum: _numpy_shim(np.minimum, functools.partial(_numpy_extreme, NumberNode.sym_min), 2),
    np.maximum: _numpy_shim(np.maximum, functools.partial(_numpy_extreme, NumberNode.sym_max), 2),
    np.prod: _numpy_prod,
    **ARRAY_FACTORIES,
    divmod: lambda a, b: (a // b, a % b) if is_symbolic(a) or is_symbolic(b) else NotImplemented,
}
