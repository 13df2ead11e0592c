"""Lowers one step of a symbolic expression to ONNX operators, with Python's rounding."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy
from torch.utils._sympy import functions as fn

from fx2onnx.builder.floats import FLOAT_LOWERINGS, select
from fx2onnx.builder.values import Value
from fx2onnx.core import opaque
from fx2onnx.core.dtypes import DType
from fx2onnx.core.errors import Refusal
from fx2onnx.core.symbolic import label

if TYPE_CHECKING:
    from fx2onnx.builder.emitter import Emitter

_NAMESAKES: dict[type, str] = {
    sympy.Mul: "Mul",
    sympy.Abs: "Abs",
    sympy.And: "And",
    sympy.Or: "Or",
    sympy.Xor: "Xor",
    sympy.Not: "Not",
    sympy.Eq: "Equal",
    sympy.Lt: "Less",
    sympy.Le: "LessOrEqual",
    sympy.Gt: "Greater",
    sympy.Ge: "GreaterOrEqual",
    sympy.Max: "Max",
    sympy.Min: "Min",
    fn.Max: "Max",
    fn.Min: "Min",
    opaque.BitwiseAnd: "BitwiseAnd",
    opaque.BitwiseOr: "BitwiseOr",
    opaque.BitwiseXor: "BitwiseXor",
}
_REMAINDERS = (sympy.Mod, fn.Mod, fn.PythonMod, opaque.SignedMod)
_QUOTIENTS = (fn.FloorDiv, fn.CleanDiv, opaque.SignedFloorDiv)
_BITS = 63  # of an int64's magnitude


class Arithmetic:
    """Emits the nodes of symbolic expressions. `compute` returns the value of a subexpression.

    Values are int64, float64 or bool, of shape [] or [1].
    """

    def __init__(self, g: "Emitter", compute: Callable[[sympy.Basic], Value]) -> None:
        self._g, self._compute = g, compute
        self._is_speculating = False

    @contextmanager
    def speculating(self) -> Iterator[None]:
        """A context for code that must not fail, since Python may skip it, as in `a // n if n else 0`."""
        outer, self._is_speculating = self._is_speculating, True
        try:
            yield
        finally:
            self._is_speculating = outer

    def constant(self, number: bool | int | float) -> Value:
        """The number as a literal. Refuses an int that does not fit int64."""
        if isinstance(number, int) and not -(2**_BITS) <= number < 2**_BITS:
            raise Refusal(
                f"ONNX cannot compute with {number}, which has more than 64 bits. Use a smaller int."
            )
        return self._g.constant(number)

    def emit(self, expr: sympy.Basic) -> Value:
        """The value of an expression that is not a bare symbol or number."""
        g, compute, kind, args = self._g, self._compute, type(expr), expr.args
        if kind in FLOAT_LOWERINGS:
            result = FLOAT_LOWERINGS[kind](g, *map(compute, args))
            return g.cast(result, DType.INT64) if isinstance(expr, opaque.Predicate) else result
        if kind is sympy.Eq and isinstance(args[0], opaque.Predicate) and args[1] == 1:
            return FLOAT_LOWERINGS[type(args[0])](g, *map(compute, args[0].args))
        if kind is sympy.Add:
            added = [term for term in args if not term.could_extract_minus_sign()] or [args[0]]
            total = self._chain("Add", *added)
            return functools.reduce(g.Sub, [compute(-term) for term in args if term not in added], total)
        if kind is sympy.Pow and args[1].is_Integer and args[1] > 1:
            return self._chain("Mul", *[args[0]] * int(args[1]))
        if kind in _NAMESAKES:
            return (
                g.op(_NAMESAKES[kind], compute(*args))
                if len(args) == 1
                else self._chain(_NAMESAKES[kind], *args)
            )
        if kind in _REMAINDERS:
            return g.Mod(compute(args[0]), self._divisor(args[1]))
        if kind in _QUOTIENTS:
            a, b = compute(args[0]), self._divisor(args[1])
            truncation_floors = kind is fn.CleanDiv or (args[0].is_nonnegative and args[1].is_nonnegative)
            return g.Div(a if truncation_floors else g.Sub(a, g.Mod(a, b)), b)
        if kind in _INT_LOWERINGS:
            return _INT_LOWERINGS[kind](g, *map(compute, args))
        if kind is sympy.Ne:
            return g.Not(compute(sympy.Eq(*args)))
        if kind is opaque.Select:
            return self._select(*args)
        if kind is sympy.Piecewise:
            (chosen, condition), *rest = (pair.args for pair in args)
            return self._select(condition, chosen, sympy.Piecewise(*rest))
        if kind is sympy.ITE:
            return compute(expr.to_nnf())
        raise Refusal(
            f"ONNX cannot compute {label(expr)}. Compute it with tensors, or make its sizes static."
        )

    def _chain(self, op_type: str, *args: sympy.Basic) -> Value:
        return functools.reduce(getattr(self._g, op_type), list(map(self._compute, args)))

    def _divisor(self, expr: sympy.Expr) -> Value:
        g, divisor = self._g, self._compute(expr)
        if not self._is_speculating or expr.is_nonzero:
            return divisor
        return g.Add(divisor, g.cast(g.Equal(divisor, 0), DType.INT64))

    def _select(self, condition: sympy.Basic, if_true: sympy.Expr, if_false: sympy.Expr) -> Value:
        g, test = self._g, self._compute(condition)
        if (if_true, if_false) == (sympy.S.One, sympy.S.Zero):
            return g.cast(test, DType.INT64)
        with self.speculating():
            a, b = self._compute(if_true), self._compute(if_false)
        return select(g, test, a, b) if a.dtype == DType.DOUBLE else g.Where(test, a, b)


def _power(g: "Emitter", base: Value, exponent: Value) -> Value:
    """An integer power, by repeated squaring. ONNX Runtime's Pow rounds through a double."""
    if base.literal is not None and base.literal == 2:
        return g.Pow(base, exponent)
    # Larger powers fit only if the base is -1, 0 or 1, and then only the exponent's parity matters.
    rest = g.Min(exponent, g.Add(g.Mod(exponent, 2), _BITS - 1))
    power = g.Where(g.Equal(g.Mod(rest, 2), 1), base, 1)
    for _ in range(_BITS.bit_length() - 1):
        base, rest = g.Mul(base, base), g.Div(rest, 2)
        power = g.Mul(power, g.Where(g.Equal(g.Mod(rest, 2), 1), base, 1))
    return power


def _bit_length(g: "Emitter", x: Value) -> Value:
    is_reached = g.GreaterOrEqual(g.Abs(x), 2 ** np.arange(_BITS, dtype=np.int64))
    return g.ReduceSum(g.cast(is_reached, DType.INT64), keepdims=1)


def _square_root(g: "Emitter", x: Value) -> Value:
    """The integer square root. The root of the nearest double is right, or one too large."""
    root = g.cast(g.Sqrt(g.cast(x, DType.DOUBLE)), DType.INT64)
    return g.Sub(root, g.cast(g.Greater(g.Mul(root, root), x), DType.INT64))


def _gcd(g: Any, *operands: Value) -> Value:
    """Euclid's algorithm."""
    a, b = (g.Abs(g.Squeeze(x, [0]) if x.rank else x) for x in operands)

    def step(index: Value, a: Value, b: Value) -> list[Value]:
        rest = g.Mod(a, b)
        return [g.Greater(rest, 0), b, rest]

    return g.loop(None, [a, b], step, condition=g.Greater(b, 0))[0]


_INT_LOWERINGS: dict[type, Callable[..., Value]] = {
    opaque.IntPow: _power,
    opaque.BitLength: _bit_length,
    opaque.IntSqrt: _square_root,
    opaque.Gcd: _gcd,
}
