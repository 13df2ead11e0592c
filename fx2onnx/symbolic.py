"""Numbers known only at run time, as expressions that follow Python's rules."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import sympy
from sympy.logic.boolalg import Boolean
from sympy.printing.str import StrPrinter
from torch.utils._sympy import functions

from fx2onnx.errors import Refusal


class NeedsStaticSize(Refusal):
    """Python asked for the value of a number that is known only at run time."""

    def __init__(self, expr: sympy.Basic) -> None:
        super().__init__("It needs a size that is dynamic here to be static. Declare that dimension static.")
        self.expr = expr


def _binary(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: "Symbolic", other: Any) -> Any:
        if not isinstance(other, (Symbolic, int, float)):
            return NotImplemented
        operands = (self.expr, expr_of(other))
        return from_expr(function(*(operands[::-1] if reflected else operands)))

    return method


def _true_divide(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    return (functions.IntTrueDiv if a.is_integer and b.is_integer else functions.FloatTrueDiv)(a, b)


class Symbolic:
    """An int, float or bool known only at run time. Arithmetic gives a plain number whenever it can.

    `a == b` is true only when the two are certainly equal. `a < b` is a symbolic bool, and asking for
    its truth, or for `int(a)`, raises `NeedsStaticSize`: the example's sizes cannot be read through it.
    """

    __slots__ = ("expr",)

    def __init__(self, expr: sympy.Basic) -> None:
        self.expr = expr

    @property
    def kind(self) -> type:
        if isinstance(self.expr, Boolean) and not self.expr.is_Symbol:
            return bool
        return int if self.expr.is_integer else float

    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, reflected=True)
    __truediv__, __rtruediv__ = _binary(_true_divide), _binary(_true_divide, reflected=True)
    __floordiv__, __rfloordiv__ = _binary(functions.FloorDiv), _binary(functions.FloorDiv, reflected=True)
    __mod__, __rmod__ = _binary(functions.PythonMod), _binary(functions.PythonMod, reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_binary, (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge))
    __and__ = __rand__ = _binary(sympy.And)
    __or__ = __ror__ = _binary(sympy.Or)

    def __neg__(self) -> "Symbolic":
        return Symbolic(-self.expr)

    def __invert__(self) -> "Symbolic":
        return Symbolic(sympy.Not(self.expr))

    def __floor__(self) -> Any:
        return self if self.kind is int else from_expr(functions.FloorToInt(self.expr))

    def __ceil__(self) -> Any:
        return self if self.kind is int else from_expr(functions.CeilToInt(self.expr))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.expr == other.expr

    def __hash__(self) -> int:
        return hash(self.expr)

    def __bool__(self) -> bool:
        raise NeedsStaticSize(self.expr)

    def __index__(self) -> int:
        raise NeedsStaticSize(self.expr)

    def __repr__(self) -> str:
        return label(self.expr)


Size: TypeAlias = int | Symbolic
Number: TypeAlias = bool | int | float | Symbolic


def expr_of(number: Number) -> sympy.Basic:
    return number.expr if isinstance(number, Symbolic) else sympy.sympify(number)


def from_expr(expr: sympy.Basic) -> Any:
    """The Python number that the expression is, or else a `Symbolic`."""
    if expr.is_Integer:
        return int(expr)
    if expr is sympy.true or expr is sympy.false:
        return bool(expr)
    return float(expr) if expr.is_Number else Symbolic(expr)


def size_symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def is_static(*numbers: Any) -> bool:
    return not any(isinstance(number, Symbolic) for number in numbers)


def certainly(condition: bool | Symbolic) -> bool:
    """Whether the condition is known to hold at every size."""
    return condition is True


def equal(a: Number, b: Number) -> bool | Symbolic:
    """Equality as a condition that can be computed at run time."""
    return from_expr(sympy.Eq(expr_of(a), expr_of(b)))


def minimum(*sizes: Size) -> Size:
    return from_expr(functions.Min(*map(expr_of, sizes)))


def maximum(*sizes: Size) -> Size:
    return from_expr(functions.Max(*map(expr_of, sizes)))


def ceil_div(size: Size, divisor: Size) -> Size:
    """Division rounded up, for a positive divisor."""
    return (size + divisor - 1) // divisor


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


class _Printer(StrPrinter):
    """Prints in Python's syntax."""

    def _infix(self, sign: str, expr: sympy.Basic) -> str:
        return sign.join(self._print(arg) if arg.is_Atom else f"({self._print(arg)})" for arg in expr.args)

    def _print(self, expr: Any, **settings: Any) -> str:
        if isinstance(expr, functions.FloorDiv):
            return self._infix("//", expr)
        if isinstance(expr, (functions.Mod, functions.PythonMod)):
            return self._infix(" % ", expr)
        if isinstance(expr, (functions.Max, functions.Min)):
            return f"{type(expr).__name__.lower()}({self.stringify(expr.args, ', ')})"
        if isinstance(expr, (sympy.Eq, sympy.Ne)):
            return f"{self._print(expr.lhs)} {expr.rel_op} {self._print(expr.rhs)}"
        return super()._print(expr, **settings)


@functools.lru_cache(maxsize=4096)
def label(expr: sympy.Basic) -> str:
    """How an expression reads in a message, or as the name of an ONNX dimension."""
    return expr.name if expr.is_Symbol else _Printer().doprint(expr)
