"""The symbols of one trace, and what is known about them.

The `ShapeEnv` here proves little and stores no guards. A guard that ranges and facts do not decide goes to
the current `GuardHandler`: one serves the model's own code, and another serves meta functions.
"""

# mypy: disable-error-code="override"

import functools
import itertools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import sympy
import torch
from sympy.core.relational import Relational
from sympy.logic.boolalg import Boolean
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import Max
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from fx2onnx.capture.environment.signals import as_in_eager
from fx2onnx.capture.shapes.integers import INT_OPERATIONS, comparison
from fx2onnx.capture.shapes.number_nodes import NumberNode
from fx2onnx.capture.shapes.ranges import FloatRange, RangeAnalysis
from fx2onnx.core import opaque
from fx2onnx.core.errors import Refusal
from fx2onnx.core.symbolic import (
    SYMBOLIC_TYPES,
    Number,
    Symbolic,
    expr_of,
    from_expr,
    label,
    size_symbol,
    symbols_of,
)

_WRAPPERS: dict[type, Any] = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}
_GUESS = 8  # the value tried first for a data-dependent number
_BOUNDED = sympy.Symbol("bounded", integer=True)  # stands for an expression whose range is known
_MOST_FUNCTIONS_IN_A_SIZE = 2
_MOST_TERMS_IN_A_FLOAT = 24


@functools.lru_cache(maxsize=4096)
def _canonical(condition: Relational) -> Relational:
    return condition.canonical


class GuardHandler(Protocol):
    """Decides the guards that the shape environment cannot."""

    def guard_bool(self, condition: Boolean, default: bool | None) -> bool:
        """The value of a condition that code branches on. A `default`, if given, is right at any size."""

    def guard_int(self, expr: sympy.Expr) -> Any:
        """The value of an expression that code needs as a plain number."""

    def expect_true(self, condition: Boolean) -> bool:
        """Takes note that eager raises unless the condition holds. Returning False raises now."""

    def refine(self, condition: Boolean) -> None:
        """Takes note of a precondition of the operator just recorded, in eager as in the graph."""

    def assume_with_check(self, condition: Boolean, reason: str = "") -> None:
        """Takes note that the nodes just recorded are right only where the condition holds."""

    def check(self, condition: Boolean) -> None:
        """Makes the graph fail where the condition does not hold, if the model's own code is running."""


class TracingShapeEnv(ShapeEnv):
    """Makes symbols, and holds their hints, ranges and definitions, and each branch's facts."""

    guard_handler: GuardHandler

    def __init__(self) -> None:
        # The first setting sends every `torch._check` to `guard_or_defer_runtime_assert`.
        super().__init__(prefer_deferred_runtime_asserts_over_guards=True, should_record_events=False)
        self.hints = self.backed_var_to_val
        self.substitutions: dict[sympy.Symbol, sympy.Expr] = {}
        self.definitions: dict[sympy.Symbol, sympy.Expr] = {}
        self.presumed: set[sympy.Symbol] = set()  # sizes of a plugin's results, hinted by its `forward`
        self.facts: ChainMap[Any, Any] = ChainMap()
        self._symbol_for: dict[sympy.Expr, sympy.Symbol] = {}
        self._float_ranges: dict[sympy.Symbol, FloatRange] = {}
        self._proofs: dict[sympy.Basic, Any] = {}
        self._wrapped: dict[sympy.Basic, Any] = {}
        self._nodes: dict[sympy.Basic, NumberNode] = {}
        self._guesses: dict[sympy.Basic, Any] = {}
        self._serial = itertools.count()
        # Told the condition under which Python's arithmetic raises in eager, unless that is known false.
        self.may_raise: Callable[[Boolean, type[Exception]], None] = lambda condition, exception: None

    # Making symbols. Torch tells those with no example value by their names' first letters.

    def new_size(self, hint: int | None) -> Symbolic:
        """A new symbol for a size. `hint` is its value in the example, or None if the data decides."""
        symbol = size_symbol(f"{'u_' if hint is None else 's'}{next(self._serial)}")
        return self._declare(symbol, hint, ValueRanges(0, int_oo))

    def new_number(self, kind: type, hint: Number | None = None) -> Symbolic:
        """A new symbol for an int, a float or a bool."""
        if kind is float:
            symbol = sympy.Symbol(f"{'zuf_' if hint is None else 'zf'}{next(self._serial)}", real=True)
            return self._declare(symbol, hint, ValueRanges.unknown())
        symbol = sympy.Symbol(f"{'u_' if hint is None else 's'}{next(self._serial)}", integer=True)
        if kind is int:
            return self._declare(symbol, hint, ValueRanges.unknown_int())
        self._declare(symbol, None if hint is None else int(hint), ValueRanges(0, 1))
        return Symbolic(sympy.Eq(symbol, 1))

    def name_subexpression(self, size: Any) -> Any:
        """A symbol for a size whose expression has grown complex, so that deep networks stay cheap."""
        if (
            not isinstance(size, Symbolic)
            or len(size.expr.atoms(sympy.Function, Max)) <= _MOST_FUNCTIONS_IN_A_SIZE
        ):
            return size
        symbol = self.define(size.expr, [size.expr])
        self.var_to_range[symbol.expr] &= ValueRanges(0, int_oo)
        return symbol

    def name_float_subexpression(self, expr: sympy.Expr) -> sympy.Expr:
        """A symbol for a long float expression. Nothing simplifies those, and sympy walks them as trees."""
        terms = itertools.islice(sympy.preorder_traversal(expr), _MOST_TERMS_IN_A_FLOAT, None)
        return expr if next(terms, None) is None else self.define(expr, [expr]).expr

    def define(self, expr: sympy.Expr, cases: Sequence[sympy.Expr]) -> Symbolic:
        """A symbol that stands for an expression, whose value is always one of `cases`."""
        if expr not in self._symbol_for:
            hint = self.hint(expr)
            if Symbolic(cases[0]).kind is float:
                symbol = self.new_number(float, hint).expr
                self._float_ranges[symbol] = FloatRange.union(map(self.range_analysis().of_float, cases))
            else:
                bounds = functools.reduce(operator.or_, map(self.bounds, cases))
                symbol = (self.new_size(hint) if bounds.lower >= 0 else self.new_number(int, hint)).expr
                self.var_to_range[symbol] = bounds if bounds.is_int else self.var_to_range[symbol]
            self._symbol_for[expr], self.definitions[symbol] = symbol, expr
        return Symbolic(self._symbol_for[expr])

    def choice(self, condition: Boolean, if_true: sympy.Expr, if_false: sympy.Expr) -> Symbolic:
        """A symbol for `if_true if condition else if_false`, of two ints or two floats."""
        return self.define(opaque.Select(condition, if_true, if_false), (if_true, if_false))

    def in_scope(self) -> Callable[[sympy.Basic], bool]:
        """A test for whether an expression is made only of symbols that exist now."""
        count = len(self.var_to_range)

        def test(expr: sympy.Basic) -> bool:
            newer = itertools.islice(reversed(self.var_to_range), len(self.var_to_range) - count)
            return not self.roots(expr).intersection(newer)

        return test

    def _declare(self, symbol: sympy.Symbol, hint: Any, bounds: ValueRanges[Any]) -> Symbolic:
        self.var_to_range[symbol] = bounds
        if hint is not None:
            self.hints[symbol] = expr_of(hint)
        return Symbolic(symbol)

    # Between torch's symbolic numbers and ours

    def wrap(self, number: Any) -> Any:
        """A `Symbolic` as the `SymInt`, `SymFloat` or `SymBool` that torch takes."""
        if not isinstance(number, Symbolic):
            return number
        if number.expr not in self._wrapped:
            node = self.node_of(number.expr)
            self._wrapped[number.expr] = _WRAPPERS[node.pytype](node)
        return self._wrapped[number.expr]

    def node_of(self, expr: sympy.Basic) -> NumberNode:
        """The node that torch's symbolic number for this expression holds."""
        if (node := self._nodes.get(expr)) is None:
            hint, kind = self.hint(expr), opaque.kind_of_expr(expr)
            node = self._nodes[expr] = NumberNode(expr, self, kind, None if hint is None else kind(hint))
        return node

    @staticmethod
    def unwrap(number: Any) -> Any:
        """A `SymInt`, `SymFloat` or `SymBool` as a `Symbolic`, or as a plain number if it is constant."""
        if not isinstance(number, SYMBOLIC_TYPES):
            return number
        plain = from_expr(number.node.expr)
        return plain if isinstance(plain, Symbolic) else number.node.pytype(plain)

    # What is known

    def hint(self, expr: sympy.Basic) -> Any:
        """The expression's value for the example, or None if that depends on the data."""
        if not self.hints.keys() >= symbols_of(expr):
            return None
        return self.guess(expr)

    def declaration_of(self, symbol: sympy.Symbol) -> tuple[Any, ...]:
        """The symbol, with all that a meta function can learn of it apart from facts."""
        ranges = self.var_to_range[symbol], self._float_ranges.get(symbol)
        return symbol, self.hints.get(symbol), *ranges, symbol in self.definitions

    def is_sure_of(self, condition: Boolean) -> bool:
        """Whether the example decides the condition: not if it is data-dependent, nor inside a branch."""
        return len(self.facts.maps) == 1 and self.hint(condition) is not None

    def likely_value(self, condition: Boolean) -> bool | None:
        """The condition's value in the example, or else when no selection is empty. Otherwise None."""
        if (hint := self.hint(condition)) is not None:
            return hint
        are_sizes = all(
            self.var_to_range[symbol].lower == 0 < self.var_to_range[symbol].upper - 1
            for symbol in condition.free_symbols
        )
        outcome = self.bounds(condition, dict.fromkeys(condition.free_symbols, ValueRanges(1, int_oo)))
        return bool(outcome.lower) if are_sizes and outcome.is_singleton() else None

    def guess(self, expr: sympy.Basic) -> Any:
        """The expression's value in the example, with a typical number for each data-dependent symbol."""
        try:
            return self._value_of(expr)
        except (ZeroDivisionError, AssertionError):  # in a branch that the example does not take
            return 0

    def _value_of(self, expr: sympy.Basic) -> Any:
        if expr in self._guesses:
            return self._guesses[expr]
        if isinstance(expr, opaque.Select):  # the other side may divide by zero
            value = self.guess(expr.args[1 if self.guess(expr.args[0]) else 2])
        elif (operation := INT_OPERATIONS.get(type(expr))) is not None:
            value = operation(*map(self._value_of, expr.args))
        else:
            values = {symbol: self.hints.get(symbol, sympy.Integer(_GUESS)) for symbol in symbols_of(expr)}
            value = from_expr(sympy.sympify(expr.xreplace(values)))
        self._guesses[expr] = value
        return value

    def bounds(
        self, expr: sympy.Basic, ranges: dict[Any, ValueRanges[Any]] | None = None
    ) -> ValueRanges[Any]:
        """The range of an int or a bool, given these `ranges` in place of the symbols' own."""
        return self.range_analysis(ranges).of(expr)

    def range_analysis(self, ranges: dict[Any, ValueRanges[Any]] | None = None) -> RangeAnalysis:
        """An analysis over the symbols' ranges, with these `ranges` in place of their own."""
        return RangeAnalysis(
            ChainMap(ranges, self.var_to_range) if ranges else self.var_to_range, self._float_ranges
        )

    def known(self, expr: sympy.Basic) -> Any:
        """The value that the expression has at every size that reaches this point, or None."""
        if not symbols_of(expr):
            return from_expr(expr)
        if expr in self.facts:
            return self.facts[expr]
        if expr not in self._proofs:
            bounds = self.bounds(expr)
            self._proofs[expr] = from_expr(bounds.lower) if bounds.is_singleton() else None
        return self._proofs[expr]

    def implied(self, condition: Boolean) -> bool | None:
        """As `known`, but also from the bounds that the enclosing branches put on its symbols and sides.

        Meta functions are not told this much, since they reject sizes that a graph can take.
        """
        if (known := self.known(condition)) is not None:
            return bool(known)
        ranges = {s: found for s in symbols_of(condition) if (found := self.facts.get(("range", s)))}
        for side in condition.args if isinstance(condition, Relational) else ():
            if not side.is_Symbol and (found := self.facts.get(("range", side))):
                condition, ranges[_BOUNDED] = condition.xreplace({side: _BOUNDED}), found
                break
        bounds = self.bounds(condition, ranges) if ranges else None
        return bool(bounds.lower) if bounds is not None and bounds.is_singleton() else None

    def note(self, condition: Boolean) -> None:
        """Records that the condition holds from here to the end of the current branch."""
        self.facts[condition], self.facts[sympy.Not(condition)] = True, False
        if isinstance(condition, sympy.And):
            for part in condition.args:
                self.note(part)
        elif isinstance(condition, sympy.Not) and isinstance(condition.args[0], sympy.Or):
            self.note(condition.to_nnf())
        elif isinstance(condition, sympy.Eq) and condition.rhs.is_Integer:
            self.facts[condition.lhs] = int(condition.rhs)
        if isinstance(condition, Relational):
            self._narrow(condition)

    def _narrow(self, condition: Relational) -> None:
        """Narrows the range of the symbol or the expression that the condition compares with an integer."""
        test = condition.reversed if condition.lhs.is_Integer else condition
        if test.rhs.is_Integer and not test.lhs.is_Symbol and (bounds := self.bounds(test.lhs)).is_int:
            self._limit(test.lhs, bounds, test.rel_op, test.rhs)
        if len(symbols_of(condition)) != 1:
            return
        test = _canonical(condition)
        offset, symbol = test.lhs.as_coeff_Add()
        if symbol in self.var_to_range and symbol.is_integer and (limit := test.rhs - offset).is_Integer:
            self._limit(symbol, self.var_to_range[symbol], test.rel_op, limit)

    def _limit(self, expr: sympy.Expr, bounds: ValueRanges[Any], relation: str, limit: sympy.Integer) -> None:
        old = self.facts.get(("range", expr)) or bounds
        lower = {"==": limit, ">=": limit, ">": limit + 1, "!=": old.lower + int(old.lower == limit)}
        upper = {"==": limit, "<=": limit, "<": limit - 1, "!=": old.upper - int(old.upper == limit)}
        ends = max(old.lower, lower.get(relation, -int_oo)), min(old.upper, upper.get(relation, int_oo))
        if ends[0] <= ends[1]:
            self.facts["range", expr] = ValueRanges(*ends)

    def raises_if(self, condition: Boolean, exception: type[Exception], message: str) -> None:
        """Reports that Python's arithmetic raises where the condition holds, and raises if it does here."""
        known = self.implied(condition)
        if known is None:
            self.may_raise(condition, exception)
            known = self.implied(condition)  # the hook may have settled it
        if known or (known is None and self.is_sure_of(condition) and self.hint(condition)):
            raise as_in_eager(exception(message))

    def require_index(self, index: Any, length: Any) -> None:
        """As `raises_if`, for an index that Python or torch finds out of range."""
        position, count = (
            expr_of(self.unwrap(number if type(number) is torch.SymInt else number + 0))
            for number in (index, length)
        )
        if position.is_Integer:
            is_outside = comparison(sympy.Le, count, position if position >= 0 else -position - 1)
        else:
            is_outside = comparison(sympy.Ge, position, count) | comparison(sympy.Lt, position, -count)
        self.raises_if(is_outside, IndexError, "index out of range")

    def assert_representable(self, condition: Boolean, otherwise: str) -> None:
        """Makes the graph fail where only Python has a result. `otherwise` says what that is."""
        known = self.known(condition)
        if known is False or (self.is_sure_of(condition) and not self.hint(condition)):
            raise Refusal(
                f"{otherwise}, which ONNX cannot hold. Keep to numbers for which {label(condition)}."
            )
        if known is None:
            self.guard_handler.check(condition)

    def substitute(self, symbol: sympy.Symbol, replacement: Number) -> None:
        """Replaces a symbol from now on, as when it is specialized or unified with another."""
        change = {symbol: expr_of(replacement)}
        self.substitutions = {old: new.xreplace(change) for old, new in self.substitutions.items()} | change
        self._replacements_version_counter += 1

    def current(self, size: Any) -> Any:
        """A size after all substitutions so far."""
        return from_expr(self.replace(size.expr)) if isinstance(size, Symbolic) else size

    def roots(self, expr: sympy.Basic) -> set[sympy.Symbol]:
        """The symbols that an expression depends on, once named subexpressions are expanded."""
        seen: set[sympy.Symbol] = set()
        waiting = list(expr.free_symbols)
        while waiting:
            if (symbol := waiting.pop()) not in seen:
                seen.add(symbol)
                waiting += self.replace(self.definitions.get(symbol, symbol)).free_symbols
        return seen - self.definitions.keys() - self.substitutions.keys()

    @contextmanager
    def handling_guards(self, handler: GuardHandler) -> Iterator[None]:
        """Within this, guards go to `handler`."""
        outer, self.guard_handler = self.guard_handler, handler
        try:
            yield
        finally:
            self.guard_handler = outer

    # ShapeEnv's side. Its own methods are typed as the caches that wrap them.

    def replace(self, expr: Any) -> Any:
        """The expression after all substitutions so far."""
        is_affected = self.substitutions and not symbols_of(expr).isdisjoint(self.substitutions)
        return expr.xreplace(self.substitutions) if is_affected else expr

    def simplify(self, expr: Any, *args: Any, **kwargs: Any) -> Any:
        """Only substitutes, since sympy's simplification is slow."""
        return self.replace(expr)

    def evaluate_sym_node(
        self, sym_node: SymNode, size_oblivious: bool = False, fallback_value: Any = None
    ) -> Any:
        """As `evaluate_expr`, for a node's expression."""
        return self.evaluate_expr(sym_node.expr, fallback_value=fallback_value)

    def evaluate_expr(self, orig_expr: Any, *args: Any, fallback_value: Any = None, **kwargs: Any) -> Any:
        """The expression's value if it is known, or else what the guard handler decides."""
        if (known := self.known(orig_expr)) is not None:
            return known
        if Symbolic(orig_expr).kind is bool:
            return self.guard_handler.guard_bool(orig_expr, fallback_value)
        return self.guard_handler.guard_int(orig_expr)

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> bool:
        """Serves `torch._check`. A condition that is not known goes to the guard handler."""
        known = self.known(orig_expr)
        return self.guard_handler.expect_true(orig_expr) if known is None else known

    def _maybe_evaluate_static(self, expr: Any, *, compute_hint: bool = False, **kwargs: Any) -> Any:
        return opaque.constant(self.hint(expr) if compute_hint else self.known(expr))

    def constrain_symbol_range(self, s: sympy.Symbol, compiler_min: int, compiler_max: int) -> None:
        """Keeps only a new size's lower bound, since torch's upper bounds leave out sizes 0 and 1."""
        if (s not in self.hints and len(self.facts.maps) == 1) or s in self.pending_fresh_unbacked_symbols:
            self.var_to_range[s] &= ValueRanges(min(compiler_min, 0), int_oo)
            self._proofs = {expr: known for expr, known in self._proofs.items() if not expr.has(s)}
