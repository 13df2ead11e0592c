"""Turns symbolic numbers into graph values, computing each distinct one once."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any

import sympy

from fx2onnx.builder.arithmetic import Arithmetic
from fx2onnx.builder.checks import one_or_failure
from fx2onnx.builder.metadata import MetaKey
from fx2onnx.builder.values import Type, Value
from fx2onnx.core.dtypes import DType
from fx2onnx.core.errors import Refusal
from fx2onnx.core.opaque import Ceil, FloatDiv, Floor, ToFloat, Trunc, kind_of_expr
from fx2onnx.core.symbolic import Number, Size, Symbolic, expr_of, from_expr, label

if TYPE_CHECKING:
    from fx2onnx.builder.emitter import Emitter

_DEFINITIONS = MetaKey[dict[sympy.Basic, sympy.Basic]]("size_definitions")
_INPUT_AXES = MetaKey[dict[sympy.Basic, list[tuple[Value, int | None]]]]("input_axes")

_LARGEST_STEP = 2**53


class UnknownSize(Refusal):
    """Raised for a size that no value in scope has."""


class Sizes:
    """Records where each symbol can be read, and which expressions the open graphs have computed."""

    def __init__(self, g: "Emitter") -> None:
        self._g = g
        self.definitions = _DEFINITIONS.setdefault(g.model, {})
        # Where each symbol is in the graph's inputs: an axis, or None for a scalar's content.
        # If it is in several places, the graph checks that they agree.
        self.input_axes = _INPUT_AXES.setdefault(g.model, {})
        self._axes: ChainMap[sympy.Basic, tuple[Value, int]] = ChainMap()
        self._computed: ChainMap[Any, Value] = ChainMap()
        self._arithmetic = Arithmetic(g, self._compute)

    @contextmanager
    def scope(self, near: Sequence[Value | None] = ()) -> Iterator[None]:
        """A scope whose sizes are forgotten at its end, as a subgraph's are. It observes `near` first."""
        outer = self._axes, self._computed
        self._axes, self._computed = self._axes.new_child(), self._computed.new_child()
        try:
            for value in near:
                if value is not None:
                    self.observe(value)
            yield
        finally:
            self._axes, self._computed = outer

    def observe(self, value: Value, dims: Sequence[Size] | None = None) -> None:
        """Notes that the value's sizes, also known as `dims`, can be read from it."""
        if value.typed.container is None:
            for axis, dim in enumerate(dims or value.dims):
                if isinstance(dim, Symbolic):
                    self._axes[dim.expr] = value, axis

    def bind(self, number: Symbolic, scalar: Value) -> None:
        """Notes that a symbol is the content of this one-element value."""
        self._computed[number.expr] = scalar

    def scalar(self, number: Symbolic) -> Value:
        """The number as a value of rank 0."""
        return self._of_rank(0, number)

    def vector(self, items: Sequence[Number | Value]) -> Value:
        """The items as an int64 vector. A value among them adds all its elements."""
        key = ("vector", *items)
        if key not in self._computed:
            parts: list[Value] = []
            for is_plain, group in groupby(items, lambda item: not isinstance(item, (Symbolic, Value))):
                run = list(group)
                parts += [self._g.constant(run, DType.INT64)] if is_plain else map(self._part, run)
            vector = parts[0] if len(parts) == 1 else self._g.Concat(*parts, axis=0)
            if not any(isinstance(item, Value) for item in items):
                vector.content = tuple(items)
            self._computed[key] = vector
        return self._computed[key]

    def _part(self, item: Any) -> Value:
        if isinstance(item, Symbolic):
            item = self._of_rank(1, item)
        return self._g.cast(item if item.rank else self._g.Unsqueeze(item, [0]), DType.INT64)

    def _of_rank(self, rank: int, number: Symbolic) -> Value:
        key = (rank, number)
        if key not in self._computed:
            value = self._compute(number.expr)
            if value.rank != rank:
                value = self._g.Unsqueeze(value, [0]) if rank else self._g.Squeeze(value, [0])
            if number.kind is int:
                value.content = (number,)
            self._computed[key] = value
        return self._computed[key]

    def _compute(self, expr: sympy.Basic) -> Value:
        """The expression as an int64, float64 or bool value of shape [] or [1], whichever comes cheaper."""
        if expr not in self._computed:
            number = from_expr(expr)
            if not isinstance(number, Symbolic):
                return self._arithmetic.constant(number)
            if expr in self.definitions:
                self._compute_floats_in(self.definitions[expr])
            self._computed[expr] = self._derive(expr)
        return self._computed[expr]

    def _compute_floats_in(self, expr: sympy.Basic) -> None:
        """Computes the named floats in a float, innermost first: a long sum is too deep to recurse."""

        def missing(part: sympy.Basic) -> list[sympy.Basic]:
            if kind_of_expr(part) is not float or part in self._computed:
                return []
            return [part] if part in self.definitions else [s for arg in part.args for s in missing(arg)]

        waiting = missing(expr)
        while waiting:
            if needed := missing(self.definitions[waiting[-1]]):
                waiting += needed
            else:
                with self._arithmetic.speculating():
                    self._compute(waiting.pop())

    def _derive(self, expr: sympy.Basic) -> Value:
        if expr in self.input_axes:
            return self._read_inputs(expr)
        if expr in self._axes and not all(map(self._is_in_scope, expr.free_symbols)):
            return self._read(*self._axes[expr])
        if expr in self.definitions:
            return self._compute(self.definitions[expr])
        if (quotient := self._as_integer_division(expr)) is not None:
            return self._compute(quotient)
        if not expr.is_Symbol:
            return self._arithmetic.emit(expr)
        raise UnknownSize(f"The size {label(expr)} cannot be computed at this point of the graph.")

    def _as_integer_division(self, expr: sympy.Basic) -> sympy.Basic | None:
        """`math.ceil(size / 2)` and the like without float64, which many runtimes lack.

        The two agree for numbers below 2**53, as the sizes of tensors are.
        """
        if not isinstance(expr, (Floor, Ceil, Trunc)) or not isinstance(expr.args[0], FloatDiv):
            return None
        dividend, divisor = expr.args[0].args
        if not (isinstance(dividend, ToFloat) and divisor.is_Float and float(divisor).is_integer()):
            return None
        size, step = dividend.args[0], int(divisor)
        if not 0 < step < _LARGEST_STEP or not (
            size in self._axes or (size in self.input_axes and size.is_nonnegative)
        ):
            return None
        return expr_of((from_expr(size) + (step - 1) * isinstance(expr, Ceil)) // step)

    def _is_in_scope(self, symbol: sympy.Basic) -> bool:
        return symbol in self.input_axes or symbol in self._computed

    def _read(self, value: Value, axis: int | None) -> Value:
        if axis is None:
            return value
        if value.typed.container == "optional":
            value = self._g.OptionalGetElement(value, outputs=Type(value.dtype, value.dims))
        return self._g.Shape(value, start=axis, end=axis + 1, outputs=Type(DType.INT64, (1,)))

    def _read_inputs(self, symbol: sympy.Basic) -> Value:
        g, axes = self._g, self.input_axes[symbol]
        sizes = [self._read(*axis) for axis in axes]
        if len(sizes) == 1:
            return sizes[0]
        # The trace took them for equal, but eager might broadcast a 1 among them.
        first, last = sizes if len(sizes) == 2 else (g.Min(*sizes), g.Max(*sizes))
        one = one_or_failure(g, g.Equal(first, last), f"all inputs must agree on {label(symbol)}")
        return g.Mul(self._part(sizes[0]), one)
