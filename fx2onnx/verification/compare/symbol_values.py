"""Computes the symbolic numbers of a trace, given the sizes of one call."""

from collections.abc import Mapping
from typing import Any

import sympy

from fx2onnx.capture.driver import Captured
from fx2onnx.core.symbolic import Symbolic, from_expr


class SymbolValues:
    """Evaluates a trace's expressions, written in the names that `InputSizes.with_user_names` gives."""

    def __init__(self, captured: Captured) -> None:
        with_user_names = captured.sizes.with_user_names
        self.definitions = {
            with_user_names(symbol): with_user_names(expr) for symbol, expr in captured.definitions.items()
        }

    def value_of(self, expr: sympy.Basic, known: Mapping[str, Any]) -> Any:
        """The expression as a Python number, or None if it has an unknown or divides by zero."""
        values: dict[sympy.Basic, sympy.Basic] = {}

        def substituted(expr: sympy.Basic) -> sympy.Basic:
            for symbol in expr.free_symbols - values.keys():
                value = substituted(self.definitions[symbol]) if symbol in self.definitions else symbol
                values[symbol] = sympy.sympify(known.get(symbol.name, value) if value.free_symbols else value)
            return expr.xreplace(values)

        try:
            number = from_expr(substituted(expr))
        except (ZeroDivisionError, AssertionError, TypeError):  # as torch's functions and sympy raise them
            return None
        return None if isinstance(number, Symbolic) else number

    def names_in(self, expr: sympy.Basic) -> set[str]:
        """The names of the symbols that the expression depends on, through any definitions."""
        seen: set[sympy.Symbol] = set()
        waiting = list(expr.free_symbols)
        while waiting:
            if (symbol := waiting.pop()) not in seen:
                seen.add(symbol)
                waiting += self.definitions.get(symbol, symbol).free_symbols
        return {symbol.name for symbol in seen}
