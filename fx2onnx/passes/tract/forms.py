"""The one spelling of each size, in the arithmetic that tract can do on its symbols.

tract compares products of symbols reliably, and sums and quotients badly. It does not look inside a maximum,
though. So a size is spelt as a number times factors, each a symbol or `Max(..., 0)`.
"""

import functools
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
from torch.utils._sympy import functions as fn

from fx2onnx.core import opaque
from fx2onnx.core.symbolic import Size, expr_of

# A number, an input's symbol, `("Shape", value, axis)`, or an ONNX operator and its two operands.
Term: TypeAlias = Any

# tract takes ten times as long to simplify a term for each Min or Max around it.
_MOST_NESTED_EXTREMES = 3
_QUOTIENTS = (fn.FloorDiv, fn.CleanDiv, opaque.SignedFloorDiv)
_REMAINDERS = (sympy.Mod, fn.Mod, fn.PythonMod, opaque.SignedMod)
_NAMESAKES = {
    sympy.Add: "Add",
    sympy.Mul: "Mul",
    sympy.And: "Min",
    sympy.Or: "Max",
    sympy.Max: "Max",
    fn.Max: "Max",
    sympy.Min: "Min",
    fn.Min: "Min",
}


@dataclass(frozen=True, eq=False)
class Form:
    """A size as `number` times the factors, none of which is negative."""

    number: int
    factors: tuple[Term, ...] = ()

    @classmethod
    def product(cls, forms: Iterable["Form"]) -> "Form":
        """The form of a product of sizes."""
        number, factors = 1, ()
        for form in forms:
            number, factors = number * form.number, (*factors, *form.factors)
        return cls(number, factors if number else ())

    def over(self, divisor: "Form") -> "Form | None":
        """The quotient, if the divisor's number and factors are among this form's."""
        own, others = Counter(self.factors), Counter(divisor.factors)
        if not divisor.number or self.number % divisor.number or not others <= own:
            return None
        return Form(self.number // divisor.number, tuple((own - others).elements()))

    @property
    def term(self) -> Term:
        """The size as one term."""
        return _chain(
            "Mul", self.factors if self.number == 1 and self.factors else (*self.factors, self.number)
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Form):
            return NotImplemented
        return self.number == other.number and Counter(self.factors) == Counter(other.factors)


_ONE = Form(1)


class _NoForm(Exception):
    """The expression needs data, floats, or a divisor that varies, or it is too complex."""


class Forms:
    """The forms of the sizes in one graph. A subgraph has a `child`."""

    def __init__(self, symbols: Iterable[sympy.Basic], definitions: Mapping[Any, Any]) -> None:
        self._definitions = definitions
        self._known: ChainMap[sympy.Basic, Form] = ChainMap({s: Form(1, (s,)) for s in symbols})

    def child(self) -> "Forms":
        """The forms within a subgraph, which the outer graph does not learn of."""
        inner = Forms((), self._definitions)
        inner._known = self._known.new_child()
        return inner

    def of(self, size: Size) -> Form | None:
        """The form of a size, or None if it does not follow from those that are known."""
        try:
            return Form(size) if isinstance(size, int) else self._form(size.expr)
        except _NoForm:
            return None

    def define(self, size: Size, form: Form) -> None:
        """Gives a form to a size that has none."""
        self._known[expr_of(size)] = form

    def symbols_in(self, sizes: Iterable[Size]) -> set[sympy.Basic]:
        """The symbols that the sizes, their definitions and their forms are made of."""
        seen: set[Term] = set()
        waiting: list[Term] = [*map(expr_of, set(sizes))]
        while waiting:
            if (item := waiting.pop()) not in seen:
                seen.add(item)
                if isinstance(item, sympy.Basic):
                    waiting += [*item.args, self._definitions.get(item), *self._known.get(item, _ONE).factors]
                elif isinstance(item, tuple):
                    waiting += item[1:]
        return {item for item in seen if isinstance(item, sympy.Symbol)}

    def _form(self, expr: sympy.Basic) -> Form:
        if expr not in self._known:
            self._known[expr] = self._factored(expr)
        return self._known[expr]

    def _factored(self, expr: Any) -> Form:
        if expr in self._definitions:
            return self._form(self._definitions[expr])
        if expr.is_Integer:
            return Form(int(expr))
        number, rest = expr.primitive() if expr.is_Add else expr.as_coeff_Mul()
        if number.is_Integer and number > 1:
            return Form.product([Form(int(number)), self._form(rest)])
        parts = _factors_of(expr)
        if len(parts) > 1 and all(part in self._known or part.is_nonnegative for part in parts):
            return Form.product(map(self._form, parts))
        if _depth(factor := _as_factor(self._term(expr))) > _MOST_NESTED_EXTREMES:
            raise _NoForm
        return Form(1, (factor,))

    def _term(self, expr: Any) -> Term:
        """An integer expression as a term. A condition gives 0 or 1."""
        kind, args = type(expr), expr.args
        if expr.is_Integer:
            return int(expr)
        if expr in self._definitions and expr not in self._known:
            return self._term(self._definitions[expr])
        if expr.is_Symbol and expr in self._known:
            return self._known[expr].term
        try:
            return self._compound(expr, kind, args)
        except _NoForm:
            if expr not in self._known:
                raise
            return self._known[expr].term

    def _compound(self, expr: Any, kind: type, args: tuple[Any, ...]) -> Term:
        if kind in _NAMESAKES:
            return _chain(_NAMESAKES[kind], map(self._term, args))
        if kind is sympy.Pow and len(parts := _factors_of(expr)) > 1:
            return _chain("Mul", map(self._term, parts))
        if kind in _QUOTIENTS + _REMAINDERS and args[1].is_Integer and args[1] > 0:
            quotient = self._quotient(args[0], int(args[1]))
            return (
                quotient
                if kind in _QUOTIENTS
                else ("Sub", self._term(args[0]), ("Mul", quotient, int(args[1])))
            )
        if kind is sympy.Abs:
            return "Max", self._term(args[0]), self._term(-args[0])
        if kind is opaque.Select:
            test, chosen, other = map(self._term, args)
            return "Add", other, ("Mul", test, ("Sub", chosen, other))
        if kind is sympy.Not:
            return "Sub", 1, self._term(args[0])
        if kind in (sympy.Ge, sympy.Le, sympy.Gt, sympy.Lt):
            return _is_positive(self._term(expr.gts - expr.lts + int(kind in (sympy.Ge, sympy.Le))))
        if kind in (sympy.Eq, sympy.Ne) and not any(isinstance(side, sympy.Rel) for side in args):
            differs = _is_positive(self._term(sympy.Abs(args[0] - args[1])))
            return differs if kind is sympy.Ne else ("Sub", 1, differs)
        raise _NoForm

    def _quotient(self, dividend: Any, divisor: int) -> Term:
        """Rounds down. tract's Div truncates, yet is simplified as if it rounded down."""
        offset, rest = dividend.as_coeff_Add()
        if rest in self._definitions:
            return self._quotient(self._definitions[rest] + offset, divisor)
        # Each layer of a network divides the last one's size, and nested terms are slow to load.
        if isinstance(rest, _QUOTIENTS) and rest.args[1].is_Integer and rest.args[1] > 0:
            return self._quotient(rest.args[0] + offset * rest.args[1], divisor * int(rest.args[1]))
        if (-rest).is_nonnegative and not rest.is_nonnegative:
            return "Sub", 0, self._quotient(divisor - 1 - dividend, divisor)
        whole, remainder = divmod(int(offset), divisor)
        term = self._term(rest + remainder)
        quotient: Term = _positive(
            ("Div", term if rest.is_Symbol and rest.is_nonnegative else _positive(term), divisor)
        )
        if not rest.is_nonnegative:
            below_zero = ("Add", _positive(("Sub", 0, term)), divisor - 1)
            quotient = "Sub", quotient, _positive(("Div", below_zero, divisor))
        return ("Add", quotient, whole) if whole else quotient


def _factors_of(expr: Any) -> list[Any]:
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 1:
        return [expr.base] * int(expr.exp)
    return [factor for part in expr.args for factor in _factors_of(part)] if expr.is_Mul else [expr]


def _depth(term: Term) -> int:
    return max(map(_depth, term[1:])) + (term[0] in ("Max", "Min")) if isinstance(term, tuple) else 0


def _chain(op_type: str, terms: Iterable[Term]) -> Term:
    return functools.reduce(lambda a, b: (op_type, a, b), terms)


def _positive(term: Term) -> Term:
    return "Max", term, 0


def _is_positive(term: Term) -> Term:
    return "Min", _positive(term), 1


def _as_factor(term: Term) -> Term:
    match term:
        case ("Max", ("Div", sympy.Symbol() | ("Add", int(), sympy.Symbol()), _) as quotient, 0):
            return quotient  # as tract itself writes the size after a stride
        case ("Max" | "Min", _, _):
            return term
    return _positive(term)
