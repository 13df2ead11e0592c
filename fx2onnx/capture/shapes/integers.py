"""The common algebra of sizes, on Python's ints and on intervals of them, since sympy's is slow."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import sympy
from torch.utils._sympy import functions

from fx2onnx.core.symbolic import symbols_of

# The least and the greatest value. An int's may be infinite, and a bool's are False and True.
Interval = tuple[Any, Any]

INT_OPERATIONS: dict[type, Callable[..., Any]] = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    functions.FloorDiv: operator.floordiv,
    **dict.fromkeys((functions.Mod, functions.PythonMod), operator.mod),
    functions.Max: max,
    functions.Min: min,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    sympy.Not: operator.not_,
    sympy.And: lambda *parts: all(parts),
    sympy.Or: lambda *parts: any(parts),
}


def interval_of(expr: sympy.Basic, symbols: Mapping[Any, Interval]) -> Interval | None:
    """The interval of an int or a bool, given those of its symbols. None if there is no rule for a part."""
    if expr.is_Integer:
        return expr.p, expr.p
    if expr.is_Symbol:
        return symbols[expr]
    if (rule := _RULES.get(type(expr))) is None:
        return None
    operands = [interval_of(operand, symbols) for operand in expr.args]
    return None if None in operands else rule(*operands)


@functools.lru_cache(maxsize=4096)
def cancelled(a: sympy.Expr, b: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """The fraction `a / b` without the factors that both are written with."""
    (m, above), (n, below) = ((c.p, _factors(rest)) for c, rest in map(_content_of, (a, b)))
    common, divisor = above & below, math.gcd(m, n) or 1
    if not common and divisor == 1:
        return a, b
    return sympy.Mul(m // divisor, *(above - common).elements()), sympy.Mul(
        n // divisor, *(below - common).elements()
    )


def _content_of(expr: sympy.Expr) -> tuple[sympy.Integer, sympy.Expr]:
    return expr.primitive() if expr.is_Add else expr.as_coeff_Mul()


def _factors(product: sympy.Expr) -> Counter[sympy.Expr]:
    powers = (
        factor.args if factor.is_Pow and factor.exp.is_Integer else (factor, 1)
        for factor in sympy.Mul.make_args(product)
    )
    return Counter({base: int(exponent) for base, exponent in powers if base != 1})


def floor_quotient(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    """`a // b`. Torch finds common factors with `sympy.simplify`, so the plain ones are cancelled first."""
    return functions.FloorDiv(*cancelled(a, b))


def is_multiple(a: sympy.Expr, b: sympy.Expr) -> bool:
    """Whether `a` is written with all the factors of `b`."""
    return cancelled(a, b)[1] == 1


def without_multiples(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    """`a` without its terms that are plainly multiples of `b`. It has the same remainder."""
    if is_multiple(a, b):
        return sympy.S.Zero
    return sympy.Add(*(term for term in sympy.Add.make_args(a) if not is_multiple(term, b)))


def comparison(relation: type, a: sympy.Expr, b: sympy.Expr) -> sympy.Basic:
    """A relation such as `sympy.Eq` of two ints, or its truth if the symbols' signs decide that."""
    difference = a - b
    signs = {s: (0 if s.is_nonnegative else -math.inf, math.inf) for s in symbols_of(difference)}
    if (interval := interval_of(difference, signs)) is None:
        return relation(a, b)
    always, ever = _RULES[relation](interval, (0, 0))  # type: ignore[misc]
    if always == ever:
        return sympy.true if always else sympy.false
    offset, terms = difference.as_coeff_add()
    if relation in (sympy.Eq, sympy.Ne) and offset.p % math.gcd(*(t.as_coeff_Mul()[0].p for t in terms)):
        return sympy.true if relation is sympy.Ne else sympy.false  # as 2 * n is never 1
    return relation(a, b, evaluate=False)


def _monotonic(operation: Callable[..., Any], *operands: Interval) -> Interval:
    lowers, uppers = zip(*operands)
    return operation(*lowers), operation(*uppers)


def _product(*factors: Interval) -> Interval:
    lower = upper = 1
    for factor in factors:
        corners = [a * b if a and b else 0 for a in (lower, upper) for b in factor]
        lower, upper = min(corners), max(corners)
    return lower, upper


def _quotient(a: Interval, b: Interval) -> Interval | None:
    if b[0] != b[1] or b[0] <= 0:
        return None
    lower, upper = (end if math.isinf(end) else end // b[0] for end in a)
    return lower, upper


def _remainder(a: Interval, b: Interval) -> Interval | None:
    if (quotient := _quotient(a, b)) is None:
        return None
    return (a[0] % b[0], a[1] % b[0]) if quotient[0] == quotient[1] else (0, b[0] - 1)


def _equality(a: Interval, b: Interval) -> Interval:
    return a[0] == a[1] == b[0] == b[1], a[0] <= b[1] and b[0] <= a[1]


def _negation(a: Interval) -> Interval:
    return not a[1], not a[0]


_RULES: dict[type, Callable[..., Interval | None]] = {
    **{
        kind: functools.partial(_monotonic, INT_OPERATIONS[kind])
        for kind in (sympy.Add, functions.Max, functions.Min, sympy.And, sympy.Or)
    },
    sympy.Mul: _product,
    functions.FloorDiv: _quotient,
    **dict.fromkeys((functions.Mod, functions.PythonMod), _remainder),
    sympy.Eq: _equality,
    sympy.Ne: lambda a, b: _negation(_equality(a, b)),
    sympy.Lt: lambda a, b: (a[1] < b[0], a[0] < b[1]),
    sympy.Le: lambda a, b: (a[1] <= b[0], a[0] <= b[1]),
    sympy.Gt: lambda a, b: (a[0] > b[1], a[1] > b[0]),
    sympy.Ge: lambda a, b: (a[0] >= b[1], a[1] >= b[0]),
    sympy.Not: _negation,
}
