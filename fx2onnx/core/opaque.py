"""Python's operations on numbers, as sympy functions that its algebra cannot look into.

Sympy takes a float for a finite real, regroups it, and turns `not a > b` into `a <= b`. So a float is never
an argument of sympy's own operators, only of these. Each folds constants with Python's own arithmetic.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import sympy
from sympy.core.singleton import Singleton
from sympy.logic.boolalg import Boolean


class NegativeZero(sympy.AtomicExpr, metaclass=Singleton):
    """The one double that sympy has no constant for."""

    is_integer = False

    def __float__(self) -> float:
        return -0.0

    def _sympystr(self, printer: Any) -> str:
        return "-0.0"


def constant(number: Any) -> sympy.Basic:
    """The sympy constant for a Python number, with the sign of a zero kept."""
    if isinstance(number, float) and number == 0 and math.copysign(1, number) < 0:
        return NegativeZero()
    return sympy.sympify(number)


def is_constant(expr: sympy.Basic) -> bool:
    """Whether the expression is one that `constant` gives."""
    return expr.is_Number or isinstance(expr, NegativeZero)


def kind_of_expr(expr: sympy.Basic) -> type:
    """The Python type of the expression's value: int, float or bool."""
    if isinstance(expr, Boolean) and not expr.is_Symbol:
        return bool
    if expr.is_Add or expr.is_Mul:  # which sympy is slow to call an integer
        return int if all(kind_of_expr(term) is int for term in expr.args) else float
    return int if expr.is_integer and not expr.is_Float else float  # to sympy, 0.0 is an integer


class Opaque(sympy.Function):
    """An operation of Python's. `spelling` formats its arguments, and `python` computes it."""

    spelling: ClassVar[str]
    python: ClassVar[Callable[..., Any]]

    @classmethod
    def eval(cls, *args: sympy.Basic) -> sympy.Basic | None:
        """Sympy's hook: the constant result if all arguments are constant, and otherwise None."""
        if not all(map(is_constant, args)):
            return None
        return constant(cls.fold(*(int(arg) if arg.is_Integer else float(arg) for arg in args)))

    @classmethod
    def fold(cls, *numbers: Any) -> Any:
        """The result, or a placeholder where Python raises: that may be in a branch that is not taken."""
        try:
            result = cls.python(*numbers)
        except (ArithmeticError, ValueError):
            return 0 if cls.is_integer else math.nan
        return int(result) if cls.is_integer else float(result)


class FloatValued(Opaque):
    """An operation whose result is a float."""

    is_integer = False


class IntValued(Opaque):
    """An operation whose result is an int."""

    is_integer = True


class Predicate(IntValued):
    """1 where a test of floats holds, else 0. `holds` gives the condition, whose negation allows for NaN."""

    @classmethod
    def holds(cls, *args: sympy.Basic) -> Boolean:
        """The test as a sympy condition."""
        outcome = cls(*args)
        return sympy.Eq(outcome, 1, evaluate=outcome.is_Integer)


def _define(base: type[Opaque], name: str, spelling: str, python: Callable[..., Any]) -> Any:
    return type(name, (base,), {"spelling": spelling, "python": staticmethod(python), "__module__": __name__})


def _ieee(python: Callable[..., float], ufunc: np.ufunc) -> Callable[..., float]:
    """Python's function, continued by IEEE's infinity or NaN where it raises, as in the graph."""

    def total(*numbers: float) -> float:
        try:
            return python(*numbers)
        except (ArithmeticError, ValueError):
            with np.errstate(all="ignore"):
                return float(ufunc(*map(float, numbers)))

    return total


def ufunc_of(name: str) -> np.ufunc:
    """NumPy's version of the function of this name in `math`."""
    return getattr(np, f"arc{name[1:]}" if name.startswith("a") else name)


ToFloat = _define(FloatValued, "ToFloat", "float({})", float)
FloatAdd = _define(FloatValued, "FloatAdd", "{} + {}", operator.add)
FloatSub = _define(FloatValued, "FloatSub", "{} - {}", operator.sub)
FloatMul = _define(FloatValued, "FloatMul", "{}*{}", operator.mul)
FloatDiv = _define(FloatValued, "FloatDiv", "{}/{}", _ieee(operator.truediv, np.divide))
FloatFloorDiv = _define(FloatValued, "FloatFloorDiv", "{}//{}", operator.floordiv)
FloatMod = _define(FloatValued, "FloatMod", "{} % {}", operator.mod)
FloatPow = _define(FloatValued, "FloatPow", "{}**{}", _ieee(math.pow, np.power))
FloatNeg = _define(FloatValued, "FloatNeg", "-{}", operator.neg)
FloatAbs = _define(FloatValued, "FloatAbs", "abs({})", abs)
FloatFloor = _define(FloatValued, "FloatFloor", "floor({})", np.floor)
FloatCeil = _define(FloatValued, "FloatCeil", "ceil({})", np.ceil)
FloatRound = _define(FloatValued, "FloatRound", "round({}, {})", round)
Fmod = _define(FloatValued, "Fmod", "fmod({}, {})", math.fmod)
CopySign = _define(FloatValued, "CopySign", "copysign({}, {})", math.copysign)
_MATH_NAMES = "sqrt exp log log2 log10 sin cos tan sinh cosh tanh asin acos atan"
MATH_FUNCTIONS = {
    name: _define(
        FloatValued, f"Float{name.title()}", f"{name}({{}})", _ieee(getattr(math, name), ufunc_of(name))
    )
    for name in _MATH_NAMES.split()
}

FloatLess = _define(Predicate, "FloatLess", "{} < {}", operator.lt)
FloatLessEqual = _define(Predicate, "FloatLessEqual", "{} <= {}", operator.le)
FloatEqual = _define(Predicate, "FloatEqual", "{} == {}", operator.eq)

Floor = _define(IntValued, "Floor", "floor({})", math.floor)
Ceil = _define(IntValued, "Ceil", "ceil({})", math.ceil)
Trunc = _define(IntValued, "Trunc", "int({})", math.trunc)
Round = _define(IntValued, "Round", "round({})", round)
# Torch's simplifications of these two, and its bounds for the next three, are wrong for negative operands.
SignedFloorDiv = _define(IntValued, "SignedFloorDiv", "{}//{}", operator.floordiv)
SignedMod = _define(IntValued, "SignedMod", "{} % {}", operator.mod)
BitwiseAnd = _define(IntValued, "BitwiseAnd", "{} & {}", operator.and_)
BitwiseOr = _define(IntValued, "BitwiseOr", "{} | {}", operator.or_)
BitwiseXor = _define(IntValued, "BitwiseXor", "{} ^ {}", operator.xor)
# Past this exponent only the parity matters, since only powers of -1, 0 and 1 fit in an int64.
IntPow = _define(IntValued, "IntPow", "{}**{}", lambda a, b: a ** min(b, 64 + b % 2))
BitLength = _define(IntValued, "BitLength", "bit_length({})", int.bit_length)
IntSqrt = _define(IntValued, "IntSqrt", "isqrt({})", math.isqrt)
Gcd = _define(IntValued, "Gcd", "gcd({}, {})", math.gcd)


class Select(Opaque):
    """`if_true if condition else if_false`, for two ints or two floats."""

    spelling = "{1} if {0} else {2}"

    @classmethod
    def eval(cls, condition: Boolean, if_true: sympy.Expr, if_false: sympy.Expr) -> sympy.Expr | None:
        """Sympy's hook: the chosen side if the condition is constant, and otherwise None."""
        return if_true if condition is sympy.true else if_false if condition is sympy.false else None

    def _eval_is_integer(self) -> bool:
        return kind_of_expr(self.args[1]) is int


def as_float(expr: sympy.Basic) -> sympy.Expr:
    """The expression as Python's `float` converts it."""
    kind = kind_of_expr(expr)
    if kind is bool:
        return Select(expr, constant(1.0), constant(0.0))
    return ToFloat(expr) if kind is int else expr


def float_operation(function: Any, a: sympy.Basic, b: sympy.Basic) -> sympy.Expr:
    """An operation on two numbers, of which Python first makes floats."""
    a, b = as_float(a), as_float(b)
    if function in (FloatMul, FloatDiv, FloatPow) and b.is_Float and float(b) == 1:
        return a
    return b if function is FloatMul and a.is_Float and float(a) == 1 else function(a, b)


def float_comparison(comparison: Callable[[Any, Any], Any], a: sympy.Basic, b: sympy.Basic) -> Boolean:
    """The condition for one of `operator`'s six comparisons."""
    a, b = as_float(a), as_float(b)
    if comparison in (operator.gt, operator.ge):
        return (FloatLess if comparison is operator.gt else FloatLessEqual).holds(b, a)
    if comparison in (operator.lt, operator.le):
        return (FloatLess if comparison is operator.lt else FloatLessEqual).holds(a, b)
    return FloatEqual.holds(a, b) if comparison is operator.eq else ~FloatEqual.holds(a, b)
