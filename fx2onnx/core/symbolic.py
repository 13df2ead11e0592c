"""Numbers known only at run time, as expressions that follow Python's rules."""

import functools
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import sympy
import torch
from sympy.printing.str import StrPrinter
from torch.utils._sympy import functions

from fx2onnx.core import opaque
from fx2onnx.core.errors import Refusal

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


class NeedsStaticSize(Refusal):
    """Python asked for the value of a number that is known only at run time."""

    def __init__(self, expr: sympy.Basic) -> None:
        super().__init__("It needs a size that is dynamic here to be static. Declare that dimension static.")
        self.expr = expr


_Operation: TypeAlias = Callable[[Any, Any], Any]


@functools.lru_cache(maxsize=2**14)
def int_operation(operation: _Operation, a: sympy.Basic, b: sympy.Basic) -> Any:
    """`operation(a, b)` for two ints or two bools. Sympy is slow, and a trace repeats its arithmetic."""
    return operation(a, b)


@functools.lru_cache(maxsize=2**14)
def symbols_of(expr: sympy.Basic) -> frozenset[sympy.Symbol]:
    """The expression's free symbols, which sympy would collect anew each time."""
    return frozenset([expr]) if expr.is_Symbol else frozenset().union(*map(symbols_of, expr.args))


def _binary(of_ints: _Operation, of_floats: _Operation | None = None, reflected: bool = False) -> _Operation:
    def method(self: "Symbolic", other: Any) -> Any:
        if not isinstance(other, (Symbolic, int, float)):
            return NotImplemented
        a, b = (expr_of(other), self.expr) if reflected else (self.expr, expr_of(other))
        has_float = float in (opaque.kind_of_expr(a), opaque.kind_of_expr(b))
        return from_expr(of_floats(a, b) if of_floats and has_float else int_operation(of_ints, a, b))

    return method


def _arithmetic(of_ints: _Operation | None, function: Any) -> tuple[_Operation, _Operation]:
    """An operator's method and its reflected one."""
    of_floats = functools.partial(opaque.float_operation, function)
    return _binary(of_ints or of_floats, of_floats), _binary(of_ints or of_floats, of_floats, reflected=True)


def _comparison(comparison: _Operation) -> _Operation:
    return _binary(comparison, functools.partial(opaque.float_comparison, comparison))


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
        """The Python type of the number: int, float or bool."""
        return opaque.kind_of_expr(self.expr)

    __add__, __radd__ = _arithmetic(operator.add, opaque.FloatAdd)
    __sub__, __rsub__ = _arithmetic(operator.sub, opaque.FloatSub)
    __mul__, __rmul__ = _arithmetic(operator.mul, opaque.FloatMul)
    __truediv__, __rtruediv__ = _arithmetic(None, opaque.FloatDiv)
    __floordiv__, __rfloordiv__ = _arithmetic(functions.FloorDiv, opaque.FloatFloorDiv)
    __mod__, __rmod__ = _arithmetic(functions.PythonMod, opaque.FloatMod)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __and__ = __rand__ = _binary(sympy.And)
    __or__ = __ror__ = _binary(sympy.Or)

    def __neg__(self) -> "Symbolic":
        return Symbolic(opaque.FloatNeg(self.expr) if self.kind is float else -self.expr)

    def __invert__(self) -> "Symbolic":
        return Symbolic(sympy.Not(self.expr))

    def __floor__(self) -> Any:
        return self if self.kind is int else from_expr(opaque.Floor(self.expr))

    def __ceil__(self) -> Any:
        return self if self.kind is int else from_expr(opaque.Ceil(self.expr))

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
    """The sympy expression for a plain or symbolic number."""
    return number.expr if isinstance(number, Symbolic) else opaque.constant(number)


def from_expr(expr: sympy.Basic) -> Any:
    """The Python number that the expression is, or else a `Symbolic`."""
    if expr.is_Integer:
        return int(expr)
    if expr is sympy.true or expr is sympy.false:
        return bool(expr)
    return float(expr) if opaque.is_constant(expr) else Symbolic(expr)


def size_symbol(name: str) -> sympy.Symbol:
    """The symbol for a size of this name: an integer that is at least 0."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


def is_static(*numbers: Any) -> bool:
    """Whether none of the numbers is symbolic."""
    return not any(isinstance(number, Symbolic) for number in numbers)


def certainly(condition: bool | Symbolic) -> bool:
    """Whether the condition is known to hold at every size."""
    return condition is True


def equal(a: Number, b: Number) -> bool | Symbolic:
    """Equality as a condition that can be computed at run time."""
    sides = expr_of(a), expr_of(b)
    has_float = float in map(opaque.kind_of_expr, sides)
    return from_expr(
        opaque.float_comparison(operator.eq, *sides) if has_float else int_operation(sympy.Eq, *sides)
    )


def minimum(*sizes: Size) -> Size:
    """The least of the sizes."""
    return from_expr(functions.Min(*map(expr_of, sizes)))


def maximum(*sizes: Size) -> Size:
    """The greatest of the sizes."""
    return from_expr(functions.Max(*map(expr_of, sizes)))


def ceil_div(size: Size, divisor: Size) -> Size:
    """Division rounded up, for a positive divisor."""
    return (size + divisor - 1) // divisor


def product(sizes: Iterable[Size]) -> Size:
    """The product of the sizes, which is 1 for none."""
    return functools.reduce(operator.mul, sizes, 1)


class _Printer(StrPrinter):
    """Prints in Python's syntax."""

    def _infix(self, sign: str, expr: sympy.Basic) -> str:
        return sign.join(map(self._operand, expr.args))

    def _operand(self, expr: sympy.Basic) -> str:
        is_call = isinstance(expr, opaque.Opaque) and expr.spelling.endswith(")")
        return self._print(expr) if expr.is_Atom or is_call else f"({self._print(expr)})"

    def parenthesize(self, item: Any, level: int, strict: bool = False) -> str:
        is_opaque = isinstance(item, opaque.Opaque)
        return self._operand(item) if is_opaque else super().parenthesize(item, level, strict)

    def _print(self, expr: Any, **settings: Any) -> str:
        if isinstance(expr, opaque.Opaque):
            show = self._print if expr.spelling.endswith(")") else self._operand
            return expr.spelling.format(*map(show, expr.args))
        if isinstance(expr, (sympy.Eq, sympy.Ne)) and isinstance(expr.lhs, opaque.Predicate):
            return f"{'' if isinstance(expr, sympy.Eq) else 'not '}{self._print(expr.lhs)}"
        if isinstance(expr, sympy.Number) and not expr.is_Rational:
            return repr(float(expr))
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
    """How an expression reads in a message."""
    return expr.name if expr.is_Symbol else _Printer().doprint(expr)


class _DimensionPrinter(_Printer):
    """Prints what `eval` computes with nothing imported, and encloses each symbol's name in NULs."""

    def _print(self, expr: Any, **settings: Any) -> str:
        if isinstance(expr, sympy.Symbol):
            return f"\0{expr.name}\0"
        if isinstance(expr, (opaque.Floor, opaque.FloatFloor)):
            return f"int({self._operand(expr.args[0])}//1)"
        if isinstance(expr, (opaque.Ceil, opaque.FloatCeil)):
            return f"int(-(-{self._operand(expr.args[0])}//1))"
        return super()._print(expr, **settings)


_TOKEN = re.compile(r"\0[^\0]*\0|[\d.]+(?:e[-+]?\d+)?|\w+\(?|\*\*|//|[<>=!]=|\S")


@functools.lru_cache(maxsize=4096)
def dimension_name(expr: sympy.Basic) -> str:
    """The name of an ONNX dimension: Python with spaces between all tokens, as in `( n - 1 ) // 2`.

    optimum splits an output's name at spaces, puts in the inputs' sizes, and evaluates that.
    """
    if expr.is_Symbol:
        return expr.name
    return " ".join(token.strip("\0") for token in _TOKEN.findall(_DimensionPrinter().doprint(expr)))
