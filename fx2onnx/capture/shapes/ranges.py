"""Bounds on symbolic numbers: torch's analysis for the algebra of ints, and intervals for the opaque rest."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import sympy
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from fx2onnx.capture.shapes.integers import Interval, interval_of
from fx2onnx.core import opaque
from fx2onnx.core.symbolic import symbols_of

INT64_LIMIT = 2.0**63
_LARGEST_BOUND = 2**31  # a larger one only reflects the limit of int64, and is dropped
_MATH = opaque.MATH_FUNCTIONS
# With where each one's domain starts.
_INCREASING = {
    **dict.fromkeys((opaque.FloatFloor, opaque.FloatCeil), -math.inf),
    **{_MATH[name]: -math.inf for name in ("exp", "sinh", "tanh", "atan")},
    **{_MATH[name]: 0.0 for name in ("sqrt", "log", "log2", "log10")},
}
_TO_INT = (opaque.Floor, opaque.Ceil, opaque.Trunc, opaque.Round)


class FloatRange(NamedTuple):
    """The bounds of a float, which may be infinite, and whether it may be NaN instead."""

    lower: float = -math.inf
    upper: float = math.inf
    may_be_nan: bool = True

    @staticmethod
    def union(ranges: Iterable["FloatRange"]) -> "FloatRange":
        """The smallest range that holds all of these."""
        lowers, uppers, nans = zip(*ranges)
        return FloatRange(min(lowers), max(uppers), any(nans))

    @property
    def magnitude(self) -> float:
        """The largest absolute value in the range."""
        return max(-self.lower, self.upper)

    @property
    def has_zero(self) -> bool:
        """Whether zero is in the range."""
        return self.lower <= 0 <= self.upper


@functools.lru_cache(maxsize=4096)
def _bounds(expr: sympy.Basic, ranges: tuple[tuple[Any, ValueRanges[Any]], ...]) -> ValueRanges[Any]:
    """A cached `bound_sympy`, since each trace of a model bounds much the same expressions."""
    return bound_sympy(expr, dict(ranges))


@functools.lru_cache(maxsize=1024, typed=True)
def _as_range(lower: Any, upper: Any) -> ValueRanges[Any]:
    return ValueRanges(-int_oo if lower == -math.inf else lower, int_oo if upper == math.inf else upper)


def _as_interval(bounds: ValueRanges[Any]) -> Interval:
    lower, upper = bounds.lower, bounds.upper
    return lower.p if lower.is_Integer else -math.inf, upper.p if upper.is_Integer else math.inf


class RangeAnalysis:
    """Bounds expressions, given their symbols' ranges. The bounds hold wherever Python does not raise."""

    def __init__(self, ints: Mapping[Any, ValueRanges[Any]], floats: Mapping[Any, FloatRange]) -> None:
        self._ints, self._floats = ints, floats

    def of(self, expr: sympy.Basic) -> ValueRanges[Any]:
        """The range of an int or a bool. A float's is unknown, since `ValueRanges` cannot allow for NaN."""
        kind = opaque.kind_of_expr(expr)
        if kind is float:
            return ValueRanges.unknown()
        if isinstance(expr, opaque.Opaque):
            return self._of_opaque(expr)
        ranges: dict[Any, ValueRanges[Any]] = {}
        try:
            intervals = {symbol: _as_interval(self._ints[symbol]) for symbol in symbols_of(expr)}
            if (interval := interval_of(expr, intervals)) is not None:
                return _as_range(*interval)
            plain = self._with_symbols_for_opaque(expr, ranges)
            return _bounds(plain, tuple(ranges.items()))
        except (KeyError, AssertionError, TypeError, NotImplementedError):  # an operation that has no rule
            return ValueRanges.unknown_bool() if kind is bool else ValueRanges.unknown()

    def of_float(self, expr: sympy.Basic) -> FloatRange:
        """The range of a float. Rounding is monotonic, so the same operation on the bounds gives bounds."""
        if opaque.is_constant(expr):
            return FloatRange() if math.isnan(value := float(expr)) else FloatRange(value, value, False)
        if expr.is_Symbol:
            return self._floats.get(expr, FloatRange())
        function = type(expr)
        if function is opaque.ToFloat:
            lower, upper = self._limits(expr.args[0])
            return FloatRange(float(max(lower, -INT64_LIMIT)), float(min(upper, INT64_LIMIT)), False)
        if function is opaque.Select:
            return FloatRange.union(map(self.of_float, expr.args[1:]))
        a, *others = map(self.of_float, expr.args)
        return _of_binary(function, a, *others) if others else _of_unary(function, a)

    def _with_symbols_for_opaque(self, expr: sympy.Basic, ranges: dict[Any, Any]) -> sympy.Basic:
        """The expression as torch can bound it. The range of each symbol in it is put in `ranges`."""
        changes: dict[sympy.Basic, sympy.Basic] = {}
        walk = sympy.preorder_traversal(expr)
        for part in walk:
            if part.is_Symbol:
                ranges[part] = self._ints[part]
            elif isinstance(part, opaque.Opaque):
                walk.skip()
                if part not in changes:
                    changes[part] = sympy.Symbol(f"opaque{len(changes)}", integer=True)
                    ranges[changes[part]] = self.of(part)
        if any(opaque.kind_of_expr(part) is float for part in changes):
            raise NotImplementedError
        return expr.xreplace(changes) if changes else expr

    def _limits(self, expr: sympy.Basic) -> Interval:
        return _as_interval(self.of(expr))

    def _of_opaque(self, expr: Any) -> ValueRanges[Any]:
        function = type(expr)
        lower: float
        upper: float
        if isinstance(expr, opaque.Predicate):
            lower, upper = _of_predicate(expr, *map(self.of_float, expr.args))
        elif function in _TO_INT:
            ends = self.of_float(expr.args[0])[:2]
            lower, upper = (function.python(end) if math.isfinite(end) else end for end in ends)
        elif function is opaque.Select:
            return self.of(expr.args[1]) | self.of(expr.args[2])
        else:
            lower, upper = _of_ints(function, *map(self._limits, expr.args))
        return ValueRanges(
            int(min(lower, _LARGEST_BOUND)) if lower >= -_LARGEST_BOUND else -int_oo,
            int(max(upper, -_LARGEST_BOUND)) if upper <= _LARGEST_BOUND else int_oo,
        )


def _of_predicate(expr: sympy.Basic, a: FloatRange, b: FloatRange) -> tuple[bool, bool]:
    """Whether the test always holds, and whether it ever does."""
    are_numbers = not (a.may_be_nan or b.may_be_nan)
    if isinstance(expr, opaque.FloatEqual):
        is_same = expr.args[0] == expr.args[1] or a.lower == a.upper == b.lower == b.upper
        return are_numbers and is_same, a.lower <= b.upper and b.lower <= a.upper
    test = type(expr).python
    return are_numbers and test(a.upper, b.lower), test(a.lower, b.upper)


def _of_ints(function: type, a: tuple[Any, Any], b: tuple[Any, Any] = (0, 0)) -> tuple[Any, Any]:
    if function is opaque.BitLength:
        return int(a[0] > 0), 64
    if function is opaque.IntSqrt:
        return int(a[0] > 0), math.inf
    if function is opaque.Gcd:
        positive = [upper for lower, upper in (a, b) if lower > 0]
        return (1, min(positive)) if positive else (0, math.inf)
    if function is opaque.SignedMod:
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    if function is opaque.BitwiseAnd and max(a[0], b[0]) >= 0:
        return 0, min(upper for lower, upper in (a, b) if lower >= 0)
    if function in (opaque.BitwiseOr, opaque.BitwiseXor) and min(a[0], b[0]) >= 0:
        return max(a[0], b[0]) if function is opaque.BitwiseOr else 0, a[1] + b[1]
    if function is opaque.IntPow and a[0] >= 0:
        return int(a[0] > 0), max(a[1], 1) ** b[1] if 0 <= b[1] < 64 else math.inf
    return -math.inf, math.inf


def _of_unary(function: Any, a: FloatRange) -> FloatRange:
    if function is opaque.FloatNeg:
        return FloatRange(-a.upper, -a.lower, a.may_be_nan)
    if function is opaque.FloatAbs:
        return FloatRange(max(a.lower, -a.upper, 0.0), a.magnitude, a.may_be_nan)
    if function in (_MATH["sin"], _MATH["cos"]):
        return FloatRange(-1.0, 1.0, a.may_be_nan or a.magnitude == math.inf)
    if (start := _INCREASING.get(function)) is None:
        return FloatRange()
    lower, upper = (function.fold(max(end, start)) for end in a[:2])
    return FloatRange(lower, upper, a.may_be_nan or a.lower < start)


def _of_binary(function: Any, a: FloatRange, b: FloatRange) -> FloatRange:
    may_be_nan = a.may_be_nan or b.may_be_nan
    if function in (opaque.FloatAdd, opaque.FloatSub):
        return _at_corners(function.fold, a, b, may_be_nan)
    if function is opaque.FloatMul:
        has_zero_times_inf = any(p.has_zero and q.magnitude == math.inf for p, q in ((a, b), (b, a)))
        return _at_corners(lambda p, q: p * q if p and q else 0.0, a, b, may_be_nan or has_zero_times_inf)
    if function is opaque.FloatDiv and not b.has_zero:
        return _at_corners(function.fold, a, b, may_be_nan)
    if function in (opaque.FloatDiv, opaque.FloatFloorDiv) and min(a.lower, b.lower) >= 0:
        return FloatRange(0.0, math.inf)
    if function is opaque.FloatMod:
        return FloatRange(min(b.lower, 0.0), max(b.upper, 0.0))
    if function is opaque.FloatPow and a.lower >= 0 and not may_be_nan:  # nan ** 0 and 1 ** nan are 1
        return _at_corners(lambda p, q: function.fold(abs(p), q), a, b, False)
    if function is opaque.FloatPow and b.lower == b.upper and b.lower % 2 == 0 and not b.may_be_nan:
        return FloatRange(0.0, math.inf, may_be_nan)
    return FloatRange()


def _at_corners(function: Callable[..., float], a: FloatRange, b: FloatRange, may_be_nan: bool) -> FloatRange:
    corners = list(itertools.starmap(function, itertools.product(a[:2], b[:2])))
    return (
        FloatRange() if any(map(math.isnan, corners)) else FloatRange(min(corners), max(corners), may_be_nan)
    )
