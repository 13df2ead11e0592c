"""The node inside a traced `SymInt`, `SymFloat` or `SymBool`, whose arithmetic is Python's.

Torch's own node takes floats for reals and divisors for positive, and computes each result anew.
"""

# mypy: disable-error-code="override"

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
from sympy.logic.boolalg import Boolean
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import ValueRanges

from fx2onnx.capture.shapes import integers
from fx2onnx.capture.shapes.ranges import INT64_LIMIT
from fx2onnx.core import opaque
from fx2onnx.core.errors import Refusal
from fx2onnx.core.opaque import as_float, constant, float_comparison, float_operation
from fx2onnx.core.symbolic import int_operation

_ZERO, _INFINITY = constant(0.0), constant(math.inf)
# What stays within int64 for ints of this size is taken to fit, so that arithmetic on sizes needs no checks.
_USUAL_INTS = ValueRanges(1, 2**15)
_LARGE_FACTOR = 2**31
_LARGEST_EXACT_INT = 2.0**53  # as a double
_MOST_DIGITS = 22  # a double holds the powers of ten up to this one

_Method = Callable[..., "NumberNode"]
_Operation = Callable[[Any, Any], Any]


def is_nan(expr: sympy.Expr) -> Boolean:
    """The condition that a float is NaN."""
    return float_comparison(operator.ne, expr, expr)


def is_infinite(expr: sympy.Expr) -> Boolean:
    """The condition that a number is an infinity."""
    return float_comparison(operator.eq, opaque.FloatAbs(as_float(expr)), _INFINITY)


def is_finite(expr: sympy.Expr) -> Boolean:
    """The condition that a number is neither an infinity nor NaN."""
    return float_comparison(operator.lt, opaque.FloatAbs(as_float(expr)), _INFINITY)


def is_whole(expr: sympy.Expr) -> Boolean:
    """Whether a float has no fraction, which holds of the infinities too."""
    return float_comparison(operator.eq, opaque.FloatFloor(expr), expr)


@functools.lru_cache(maxsize=1024)
def is_zero(expr: sympy.Expr) -> Boolean:
    """The condition that an int or a float is zero."""
    if isinstance(expr, opaque.ToFloat):
        return sympy.Eq(expr.args[0], 0)
    return (
        sympy.Eq(expr, 0) if opaque.kind_of_expr(expr) is int else float_comparison(operator.eq, expr, _ZERO)
    )


def _adopted(node: SymNode) -> Any:
    """Makes a new `SymNode` a `NumberNode`, so that further arithmetic on it follows Python too."""
    node.__class__ = NumberNode
    return node


def _on_ints(operation: _Operation, a: "NumberNode", b: "NumberNode") -> "NumberNode":
    return a.of(int_operation(operation, _promoted(a).expr, _promoted(b).expr))


def _arithmetic(of_ints: _Operation, function: Any) -> _Method:
    def method(a: "NumberNode", b: "NumberNode") -> "NumberNode":
        if a.pytype is float or b.pytype is float:
            return a.of(float_operation(function, a.expr, b.expr))
        return _on_ints(of_ints, a, b)

    return method


def _comparison(relation: type, comparison: _Operation) -> _Method:
    of_ints = functools.partial(integers.comparison, relation)

    def method(a: "NumberNode", b: "NumberNode") -> "NumberNode":
        if a.pytype is float or b.pytype is float:
            return a.of(float_comparison(comparison, a.expr, b.expr))
        if a.pytype is bool and b.pytype is bool and comparison in (operator.eq, operator.ne):
            return a.xor(b) if comparison is operator.ne else a.xor(b).sym_not()
        return _on_ints(of_ints, a, b)

    return method


def _bitwise(of_bools: Callable[[Boolean, Boolean], Boolean], function: Any) -> _Method:
    def method(a: "NumberNode", b: "NumberNode") -> "NumberNode":
        if a.pytype is bool and b.pytype is bool:
            return a.of(of_bools(a.expr, b.expr))
        return a.of(function(*_int_operands(a, b)))

    return method


def _extreme(of_ints: _Operation, beats: _Operation) -> _Method:
    def method(a: "NumberNode", b: "NumberNode") -> "NumberNode":
        if a.pytype is float or b.pytype is float:
            # Python keeps the first unless the second beats it, and NaN beats nothing.
            return a.of(float_comparison(beats, b.expr, a.expr)).sym_ite(b.sym_float(), a.sym_float())
        return _on_ints(of_ints, a, b)

    return method


def _to_int(function: Any) -> _Method:
    def method(a: "NumberNode") -> "NumberNode":
        if a.pytype is not float:
            return _promoted(a)
        a.shape_env.raises_if(is_nan(a.expr), ValueError, "cannot convert float NaN to integer")
        a.shape_env.raises_if(is_infinite(a.expr), OverflowError, "cannot convert float infinity to integer")
        if not a.usually_fits(a.expr):
            a.assert_fits(a.expr)
        return a.of(function(a.expr))

    return method


def _promoted(node: Any) -> Any:
    """A bool as the int that it is in arithmetic."""
    if node.pytype is not bool:
        return node
    flag = NumberNode.of(node, node.expr)
    return flag.sym_ite(flag.wrap_int(1), flag.wrap_int(0))


def _int_operands(*nodes: SymNode) -> list[sympy.Expr]:
    if any(node.pytype is float for node in nodes):
        raise TypeError("unsupported operand type: 'float'")
    return [_promoted(node).expr for node in nodes]


@functools.lru_cache(maxsize=4096)
def _has_large_factor(expr: sympy.Expr) -> bool:
    terms = sympy.Add.make_args(expr)
    return not expr.is_Integer and any(abs(term.as_coeff_Mul()[0].p) > _LARGE_FACTOR for term in terms)


class NumberNode(SymNode):
    """A `SymNode` with Python's arithmetic. Python and C++ both compute through these methods.

    Methods without a docstring override `SymNode`'s, and mean the same.
    """

    shape_env: Any

    def of(self, expr: sympy.Basic) -> "NumberNode":
        """The node for another expression of the same trace."""
        shape_env: Any = self.shape_env
        if isinstance(expr, opaque.FloatValued):
            expr = shape_env.name_float_subexpression(expr)
        return shape_env.node_of(expr)

    def wrap_int(self, num: int) -> "NumberNode":
        return NumberNode(sympy.Integer(num), self.shape_env, int, num, constant=num)

    def wrap_bool(self, num: bool) -> "NumberNode":
        return _adopted(super().wrap_bool(num))

    def wrap_float(self, num: float) -> "NumberNode":
        return NumberNode(constant(num), self.shape_env, float, num, constant=num)

    add = _arithmetic(operator.add, opaque.FloatAdd)
    sub = _arithmetic(operator.sub, opaque.FloatSub)
    eq, ne = _comparison(sympy.Eq, operator.eq), _comparison(sympy.Ne, operator.ne)
    lt, le = _comparison(sympy.Lt, operator.lt), _comparison(sympy.Le, operator.le)
    gt, ge = _comparison(sympy.Gt, operator.gt), _comparison(sympy.Ge, operator.ge)
    sym_min, sym_max = _extreme(functions.Min, operator.lt), _extreme(functions.Max, operator.gt)
    and_ = bitwise_and = _bitwise(sympy.And, opaque.BitwiseAnd)
    or_ = bitwise_or = _bitwise(sympy.Or, opaque.BitwiseOr)
    xor = bitwise_xor = _bitwise(lambda a, b: (a & ~b) | (~a & b), opaque.BitwiseXor)
    floor, ceil = _to_int(opaque.Floor), _to_int(opaque.Ceil)
    trunc = sym_int = _to_int(opaque.Trunc)
    _nearest_int = _to_int(opaque.Round)

    def mul(self, other: "NumberNode") -> "NumberNode":
        if self.pytype is float or other.pytype is float:
            return self.of(float_operation(opaque.FloatMul, self.expr, other.expr))
        product = _on_ints(operator.mul, self, other)
        if _has_large_factor(product.expr):  # as in a hash
            self.assert_fits(float_operation(opaque.FloatMul, *_int_operands(self, other)))
        return product

    def compare(self, name: str, other: "NumberNode") -> "NumberNode":
        """The comparison of this name. Python compares an int with a float without rounding the int."""
        rounded = getattr(self, name)(other)
        if {self.pytype, other.pytype} != {int, float}:
            return rounded
        whole, real = (self, other) if self.is_int() else (other, self)
        analysis = self.shape_env.range_analysis()
        magnitude = min(analysis.of_float(as_float(node.expr)).magnitude for node in (self, other))
        is_size = whole.expr.is_Symbol and whole.expr.is_nonnegative
        if is_size or magnitude < _LARGEST_EXACT_INT or abs(whole.constant or 0) >= INT64_LIMIT:
            return rounded
        is_tie = self.eq(other).and_(real.lt(self.wrap_float(INT64_LIMIT)))
        truncated = self.of(opaque.Trunc(real.expr))
        exact = getattr(whole, name)(truncated) if whole is self else getattr(truncated, name)(whole)
        return is_tie.sym_ite(exact, rounded)

    def pos(self) -> "NumberNode":
        return _promoted(self)

    def neg(self) -> "NumberNode":
        return self.of(opaque.FloatNeg(self.expr) if self.pytype is float else -_promoted(self).expr)

    def abs(self) -> "NumberNode":
        return self.of(opaque.FloatAbs(self.expr) if self.pytype is float else abs(_promoted(self).expr))

    def sym_float(self) -> "NumberNode":
        return self.of(as_float(_promoted(self).expr))

    def sym_not(self) -> "NumberNode":
        return self.of(sympy.Not(self.expr))

    def sym_sum(self, args: Any) -> "NumberNode":
        return _adopted(super().sym_sum(list(map(_promoted, args))))

    def sym_ite(self, if_true: SymNode, if_false: SymNode) -> "NumberNode":
        test, a, b = self.expr, if_true.expr, if_false.expr
        if (known := self.shape_env.known(test)) is not None:
            return self.of(a if known else b)
        return self.of(
            (test & a) | (~test & b) if if_true.is_bool() else self.shape_env.choice(test, a, b).expr
        )

    def bool_(self) -> bool:
        return self.ne(self.wrap_float(0.0)).bool_() if self.pytype is float else super().bool_()

    def is_integer(self) -> "NumberNode":
        return self.of(is_whole(self.expr) & is_finite(self.expr))

    def round(self, ndigits: Any = None) -> "NumberNode":
        if ndigits is None:
            return self._nearest_int()
        if abs(digits := operator.index(ndigits)) > _MOST_DIGITS:
            raise Refusal(f"ONNX cannot round to {digits} digits exactly. Keep within {_MOST_DIGITS}.")
        return self.of(opaque.FloatRound(self.expr, digits))

    # Division

    def float_truediv(self, other: SymNode) -> "NumberNode":
        return self.of(float_operation(opaque.FloatDiv, self.expr, self._divisor(other)))

    int_truediv = float_truediv

    def int_floordiv(self, other: SymNode) -> "NumberNode":
        if self.pytype is float or other.pytype is float:
            return self.of(float_operation(opaque.FloatFloorDiv, self.expr, self._divisor(other)))
        a, b = _promoted(self).expr, self._divisor(other)
        if b.is_Integer and b < 0:
            a, b = -a, -b
        quotient = int_operation(integers.floor_quotient, a, b)
        # Torch makes (p // q) // b into p // (q * b), which needs a positive b.
        if not b.is_Integer and (inner := a.atoms(functions.FloorDiv)) and not self.is_nonnegative(b):
            is_exact = quotient.atoms(functions.FloorDiv) <= inner | b.atoms(functions.FloorDiv)
            return self.of(quotient if is_exact else opaque.SignedFloorDiv(a, b))
        return self.of(quotient)

    def mod(self, other: SymNode) -> "NumberNode":
        if self.pytype is float or other.pytype is float:
            return self.of(float_operation(opaque.FloatMod, self.expr, self._divisor(other)))
        a, b = _promoted(self).expr, self._divisor(other)
        a = int_operation(integers.without_multiples, a, b)
        if a.is_Integer and (b.is_Integer or a == 0):
            return self.of(a % b if a else a)
        if self.is_nonnegative(b):
            bounds = self.shape_env.bounds
            if self.is_nonnegative(a) and bounds(a).upper < bounds(b).lower:
                return self.of(a)
            return self.of(
                (functions.Mod if self.is_nonnegative(a) else functions.PythonMod)(a, b, evaluate=False)
            )
        return self.of(sympy.S.Zero if functions.PythonMod(a, b) == 0 else opaque.SignedMod(a, b))

    def _divisor(self, node: SymNode) -> sympy.Expr:
        divisor = _promoted(node).expr
        self.shape_env.raises_if(is_zero(divisor), ZeroDivisionError, "division by zero")
        return divisor

    # Powers

    def float_pow(self, other: SymNode, is_math_pow: bool = False) -> "NumberNode":
        """`**`, or `math.pow`, which raises ValueError where `**` divides by zero or is complex."""
        shape_env, a, b = self.shape_env, as_float(self.expr), as_float(other.expr)
        are_finite = is_finite(a) & is_finite(b)
        is_pole = is_zero(a) & float_comparison(operator.lt, b, _ZERO) & is_finite(b)
        is_complex = float_comparison(operator.lt, a, _ZERO) & ~is_whole(b) & are_finite
        if is_math_pow:
            shape_env.raises_if(is_pole | is_complex, ValueError, "math domain error")
        else:
            shape_env.raises_if(is_pole, ZeroDivisionError, "0.0 cannot be raised to a negative power")
            shape_env.assert_representable(~is_complex, "A power is a complex number")
        power = float_operation(opaque.FloatPow, a, b)
        if not (b.is_Float and -0.5 <= b <= 1):  # such a power of a finite float is finite
            overflows = is_infinite(power) & are_finite & ~is_zero(a)
            shape_env.raises_if(overflows, OverflowError, "Numerical result out of range")
        return self.of(power)

    def pow_by_natural(self, other: SymNode) -> "NumberNode":
        a, b = _int_operands(self, other)
        if not (b.is_Integer and b <= 2):
            self.assert_fits(float_operation(opaque.FloatPow, a, b))
        return self.of(a**b if b.is_Integer else opaque.IntPow(a, b))

    def lshift(self, other: SymNode) -> "NumberNode":
        a, count = self._shift_operands(other)
        if count.is_Integer:
            return self.mul(self.of(2**count))
        self.assert_fits(
            float_operation(opaque.FloatMul, a, float_operation(opaque.FloatPow, constant(2), count))
        )
        return self.of(a * opaque.IntPow(2, count))

    def rshift(self, other: SymNode) -> "NumberNode":
        a, count = self._shift_operands(other)
        shifted = self.of(functions.FloorDiv(a, opaque.IntPow(2, functions.Min(count, 62))))
        if self.shape_env.known(count < 63):
            return shifted
        sign = self.of(a < 0).sym_ite(self.wrap_int(-1), self.wrap_int(0))
        return self.of(count < 63).sym_ite(shifted, sign)

    def _shift_operands(self, other: SymNode) -> tuple[sympy.Expr, sympy.Expr]:
        a, count = _int_operands(self, other)
        self.shape_env.raises_if(count < 0, ValueError, "negative shift count")
        return a, count

    def math_function(self, name: str) -> "NumberNode":
        """The function of this name in `math`."""
        a = self.sym_float().expr
        result = opaque.MATH_FUNCTIONS[name](a)
        if name in ("exp", "sinh", "cosh"):
            self.shape_env.raises_if(is_infinite(result) & is_finite(a), OverflowError, "math range error")
        else:
            self.shape_env.raises_if(_is_outside_domain(name, a), ValueError, "math domain error")
        return self.of(result)

    # Ranges

    def is_nonnegative(self, expr: sympy.Expr) -> bool:
        """Whether an int is known never to be negative."""
        return bool(expr.is_nonnegative or self.shape_env.bounds(expr).lower >= 0)

    def usually_fits(self, value: sympy.Expr) -> bool:
        """Whether a float is within int64 at all usual values of the ints that it is made of."""
        usual = dict.fromkeys(value.free_symbols - self.shape_env.definitions.keys(), _USUAL_INTS)
        return self.shape_env.range_analysis(usual).of_float(value).magnitude < INT64_LIMIT

    def assert_fits(self, estimate: sympy.Expr) -> None:
        """Makes the graph fail where an int, of which this is the value as a float, would wrap around."""
        fits = float_comparison(operator.lt, opaque.FloatAbs(estimate), constant(INT64_LIMIT))
        self.shape_env.assert_representable(fits, "An int has more than 64 bits")


def _is_outside_domain(name: str, a: sympy.Expr) -> Boolean:
    if name == "sqrt" or name.startswith("log"):
        return float_comparison(operator.lt if name == "sqrt" else operator.le, a, _ZERO)
    if name in ("asin", "acos"):
        return float_comparison(operator.gt, opaque.FloatAbs(a), constant(1.0))
    return is_infinite(a) if name in ("sin", "cos", "tan") else sympy.false


for _name in opaque.MATH_FUNCTIONS:  # which `torch.sym_sqrt` and the like call
    setattr(NumberNode, f"sym_{_name}", functools.partialmethod(NumberNode.math_function, _name))
