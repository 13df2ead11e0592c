"""Turns symbolic numbers into graph values, computing each distinct one once."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any

import sympy
from torch.utils._sympy import functions as fn

from fx2onnx.builder.values import DType, Type, Value
from fx2onnx.errors import Refusal
from fx2onnx.symbolic import Number, Size, Symbolic, from_expr, label

if TYPE_CHECKING:
    from fx2onnx.builder.emitter import Emitter

# A node that carries a run-time check. No pass may rewrite it or look through it.
CHECK = "check"


class UnknownSize(Refusal):
    """No value in reach has this size."""


class Sizes:
    """Knows where each symbol can be read, and what has been computed in the graphs now open."""

    def __init__(self, g: "Emitter") -> None:
        self._g = g
        self.definitions: dict[sympy.Basic, sympy.Basic] = g.model.meta.setdefault("size_definitions", {})
        # Where each symbol is in the graph's inputs: an axis, or None for a scalar's content.
        # If it is in several places, the graph checks that they agree.
        self.input_axes: dict[sympy.Basic, list[tuple[Value, int | None]]]
        self.input_axes = g.model.meta.setdefault("input_axes", {})
        self._axes: ChainMap[sympy.Basic, tuple[Value, int]] = ChainMap()
        self._computed: ChainMap[Any, Value] = ChainMap()

    @contextmanager
    def scope(self, near: Sequence[Value | None] = ()) -> Iterator[None]:
        """What is learnt within this is forgotten after it, as a subgraph's values are."""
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

    def zero_or_failure(self, violation: Value, message: str) -> Value:
        """[0] where the one-element `violation` is zero or false. Elsewhere the run fails with `message`."""
        g = self._g
        zero = g.Gather(
            [0], g.cast(violation if violation.rank else g.Unsqueeze(violation, [0]), DType.INT64)
        )
        zero.producer().meta[CHECK] = message
        return zero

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
                return self._g.constant(number)
            self._computed[expr] = self._derive(expr)
        return self._computed[expr]

    def _derive(self, expr: sympy.Basic) -> Value:
        if expr in self.input_axes:
            return self._read_inputs(expr)
        if expr in self._axes and not all(map(self._is_at_hand, expr.free_symbols)):
            return self._read(*self._axes[expr])
        if expr in self.definitions:
            return self._compute(self.definitions[expr])
        if not expr.is_Symbol:
            return _arithmetic(self._g, expr, self._compute)
        raise UnknownSize(f"The size {label(expr)} cannot be computed at this point of the graph.")

    def _is_at_hand(self, symbol: sympy.Basic) -> bool:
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
        spread = g.Abs(g.Sub(*sizes)) if len(sizes) == 2 else g.Sub(g.Max(*sizes), g.Min(*sizes))
        size = g.Gather(self._part(sizes[0]), spread)
        size.producer().meta[CHECK] = f"all inputs must agree on {label(symbol)}"
        return size


_NAMESAKES: dict[type, str] = {
    sympy.Mul: "Mul",
    sympy.Abs: "Abs",
    sympy.And: "And",
    sympy.Or: "Or",
    sympy.Not: "Not",
    sympy.Eq: "Equal",
    sympy.Lt: "Less",
    sympy.Le: "LessOrEqual",
    sympy.Gt: "Greater",
    sympy.Ge: "GreaterOrEqual",
    sympy.Max: "Max",
    sympy.Min: "Min",
    sympy.Mod: "Mod",
    sympy.Pow: "Pow",
    fn.Max: "Max",
    fn.Min: "Min",
    fn.Mod: "Mod",
    fn.PythonMod: "Mod",
    fn.CleanDiv: "Div",
    fn.PowByNatural: "Pow",
    fn.BitwiseFn_bitwise_and: "BitwiseAnd",
    fn.BitwiseFn_bitwise_or: "BitwiseOr",
    fn.BitwiseFn_bitwise_xor: "BitwiseXor",
}
_REAL_FUNCTIONS = ("Sqrt", "Exp", "Log", "Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan")
_ON_FLOATS: dict[type, str] = {
    fn.IntTrueDiv: "Div",
    fn.FloatTrueDiv: "Div",
    fn.FloatPow: "Pow",
    fn.FloorToInt: "Floor",
    fn.CeilToInt: "Ceil",
    fn.RoundToInt: "Round",
    sympy.floor: "Floor",
    sympy.ceiling: "Ceil",
    **{getattr(fn, f"OpaqueUnaryFn_{name.lower()}"): name for name in _REAL_FUNCTIONS},
}


def _arithmetic(g: "Emitter", expr: sympy.Basic, compute: Callable[[sympy.Basic], Value]) -> Value:
    """One step of an expression, with Python's rounding."""

    def alike(*args: sympy.Basic, floats: bool = False) -> list[Value]:
        values = [compute(arg) for arg in args]
        floats = floats or any(value.dtype == DType.DOUBLE for value in values)
        return [g.cast(value, DType.DOUBLE) for value in values] if floats else values

    def chain(op_type: str, values: list[Value]) -> Value:
        return g.op(op_type, *values) if len(values) == 1 else functools.reduce(getattr(g, op_type), values)

    kind, args = type(expr), expr.args
    if kind is sympy.Add:
        added = [term for term in args if not term.could_extract_minus_sign()] or [args[0]]
        values = alike(*added, *(-term for term in args if term not in added))
        return functools.reduce(g.Sub, values[len(added) :], functools.reduce(g.Add, values[: len(added)]))
    if kind is sympy.Pow and args[1].is_Integer and args[1] > 1:
        return chain("Mul", alike(args[0]) * int(args[1]))
    if kind in _NAMESAKES:
        return chain(_NAMESAKES[kind], alike(*args))
    if kind in _ON_FLOATS:
        result = chain(_ON_FLOATS[kind], alike(*args, floats=True))
        return g.cast(result, DType.INT64) if expr.is_integer else result
    if kind is fn.FloorDiv:
        a, b = alike(*args)
        truncation_floors = args[0].is_nonnegative and args[1].is_nonnegative
        return g.Div(a if truncation_floors else g.Sub(a, g.Mod(a, b)), b)
    if kind is sympy.Ne:
        return g.Not(compute(sympy.Eq(*args)))
    if kind in (fn.ToFloat, fn.TruncToInt, fn.TruncToFloat):
        value = compute(args[0]) if kind is fn.ToFloat else g.cast(compute(args[0]), DType.INT64)
        return value if kind is fn.TruncToInt else g.cast(value, DType.DOUBLE)
    if kind is fn.OpaqueUnaryFn_log2:
        return g.Div(g.Log(*alike(*args, floats=True)), g.Log(g.constant(2.0)))
    if kind is fn.RoundDecimal:
        value, scale = alike(args[0], fn.FloatPow(sympy.Float(10), fn.ToFloat(args[1])), floats=True)
        return g.Div(g.Round(g.Mul(value, scale)), scale)
    if kind is sympy.Piecewise:
        (chosen, condition), *rest = (pair.args for pair in args)
        return g.Where(compute(condition), *alike(chosen, sympy.Piecewise(*rest)))
    if kind is sympy.ITE:
        return compute(expr.to_nnf())
    raise Refusal(f"ONNX cannot compute {label(expr)}. Compute it with tensors, or make its sizes static.")
