"""The sizes on either side of each condition that the model's code tested."""

from collections.abc import Iterator, Mapping
from typing import Any

import sympy
from sympy.core.relational import Relational
from torch import fx

from fx2onnx.capture.trace import Captured
from fx2onnx.primitives import Primitive
from fx2onnx.symbolic import Symbolic

_NEARBY = 16


class Conditions:
    def __init__(self, captured: Captured) -> None:
        spelt = captured.sizes.spelt
        self._definitions = {spelt(symbol): spelt(expr) for symbol, expr in captured.definitions.items()}
        tests = [*map(spelt, _tests_in(captured.graph)), *self._definitions.values()]
        self._comparisons = sorted({part for test in tests for part in test.atoms(Relational)}, key=str)

    def boundaries(self, example: Mapping[str, int], name: str, allowed: range) -> Iterator[int]:
        """Values of `name` in pairs of neighbours, between which a condition changes its answer."""
        start = example[name]
        for comparison in self._comparisons:
            answer = self._answer(comparison, example)
            if answer is None or name not in self._names_in(comparison):
                continue
            landmarks = [*example.values(), *(abs(int(n)) for n in comparison.atoms(sympy.Integer))]
            candidates = {*range(start - _NEARBY, start + _NEARBY), *landmarks, allowed[0], allowed[-1]}
            for other in sorted(candidates, key=lambda size: (abs(size - start), size)):
                if other in allowed and self._answer(comparison, {**example, name: other}) != answer:
                    same = start
                    while abs(other - same) > 1:
                        middle = (same + other) // 2
                        is_same = self._answer(comparison, {**example, name: middle}) == answer
                        same, other = (middle, other) if is_same else (same, middle)
                    yield from (same, other)
                    break

    def _names_in(self, expr: sympy.Basic) -> set[str]:
        seen: set[sympy.Symbol] = set()
        waiting = list(expr.free_symbols)
        while waiting:
            if (symbol := waiting.pop()) not in seen:
                seen.add(symbol)
                waiting += self._definitions.get(symbol, symbol).free_symbols
        return {symbol.name for symbol in seen}

    def _answer(self, comparison: sympy.Basic, sizes: Mapping[str, int]) -> bool | None:
        """None where it depends on the data, or divides by zero."""
        values: dict[sympy.Symbol, Any] = {}

        def evaluate(expr: sympy.Basic) -> Any:
            for symbol in expr.free_symbols - values.keys():
                definition = self._definitions.get(symbol)
                value = sizes[symbol.name] if definition is None else evaluate(definition)
                values[symbol] = sympy.sympify(value)
            return expr.xreplace(values)

        try:
            return bool(evaluate(comparison))
        except (KeyError, ZeroDivisionError, AssertionError, TypeError):
            return None


def _tests_in(graph: fx.Graph) -> Iterator[sympy.Basic]:
    for node in graph.nodes:
        if node.target in (Primitive.BRANCH, Primitive.CHECK) and isinstance(node.args[0], Symbolic):
            yield node.args[0].expr
        for argument in node.args:
            if isinstance(argument, fx.Graph):
                yield from _tests_in(argument)
