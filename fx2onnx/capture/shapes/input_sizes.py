"""The symbols that stand for the inputs' dynamic sizes, and what the trace finds out about them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from fx2onnx.core.errors import InputError, Location, Problem, WarningKind
from fx2onnx.core.signature import Dimension, Input
from fx2onnx.core.symbolic import Size, Symbolic, from_expr


@dataclass
class InputSize:
    """A dynamic dimension, and the axes of the inputs that have it."""

    dimension: Dimension
    # Each an input and an axis. The graph checks that they agree.
    axes: list[tuple[str, int]] = field(default_factory=list)


class InputSizes:
    """Maps between the user's dimension names and the trace's symbols."""

    def __init__(self, shape_env: TracingShapeEnv, static: Collection[str]) -> None:
        self._shape_env, self._static = shape_env, static
        self._named: dict[str, sympy.Symbol] = {}
        self.sizes: dict[sympy.Symbol, InputSize] = {}
        self.numbers: dict[sympy.Symbol, str] = {}  # the scalar inputs
        self._batches: set[sympy.Symbol] = set()  # the sizes of leading axes
        self._resolved: dict[sympy.Basic, Any] = {}

    def shape_of(self, name: str, example: torch.Tensor, dimensions: dict[int, Dimension]) -> list[Size]:
        """An input's shape, with a symbol for each dimension that has not been specialized."""
        shape: list[Size] = list(example.shape)
        for axis, dimension in dimensions.items():
            if dimension.name in self._static:
                continue
            if dimension.name not in self._named:
                symbol = self._named[dimension.name] = self._shape_env.new_size(example.shape[axis]).expr
                self.sizes[symbol] = InputSize(dimension)
            symbol = self._named[dimension.name]
            if self._shape_env.hints[symbol] != shape[axis]:
                raise InputError(
                    f"The dimension {dimension.name!r} is {shape[axis]} in {name}, "
                    f"but {self._shape_env.hints[symbol]} in {self.sizes[symbol].axes[0][0]}. "
                    "Give different sizes different names."
                )
            if not (dimension.declared and self.sizes[symbol].axes):
                self.sizes[symbol].axes.append((name, axis))
            if axis == 0 and example.ndim > 1:
                self._batches.add(symbol)
            shape[axis] = Symbolic(symbol)
        return shape

    def unify(self, a: sympy.Symbol, b: sympy.Symbol) -> None:
        """Makes two sizes one. The name that the user gave, or else the earlier one, is kept."""
        order = list(self.sizes)
        kept, merged = sorted((a, b), key=lambda s: (not self.sizes[s].dimension.declared, order.index(s)))
        self.sizes[kept].axes += self.sizes[merged].axes
        self._shape_env.substitute(merged, Symbolic(kept))

    def required_name(self, symbol: sympy.Symbol) -> str | None:
        """The name under which the user asked for this symbol to stay variable, if they did."""
        sharing = (size.dimension for s, size in self.sizes.items() if self._shape_env.replace(s) == symbol)
        return self.numbers.get(symbol) or next((d.name for d in sharing if d.required), None)

    def may_be_fixed(self, symbol: sympy.Symbol) -> bool:
        """Whether an input's symbol may be specialized where there is no other way to export the model."""
        sharing = (size.dimension for s, size in self.sizes.items() if self._shape_env.replace(s) == symbol)
        return symbol not in self.numbers and all(d.may_be_fixed or not d.required for d in sharing)

    def decided_by_declared_ranges(self, condition: Boolean) -> bool | None:
        """The condition's value if the dimensions' declared ranges decide it, else None."""
        ranges = {
            symbol: ValueRanges(
                size.dimension.least, int_oo if size.dimension.most is None else size.dimension.most
            )
            for symbol in condition.free_symbols
            if (size := self.sizes.get(symbol))
        }
        bounds = self._shape_env.bounds(condition, ranges)
        return bool(bounds.lower) if bounds.is_singleton() else None

    def optional_names(self, expr: sympy.Basic) -> set[str]:
        """The dimensions in a resolved expression if all may be specialized, else an empty set."""
        originals = {
            resolved.expr: s
            for s, resolved in self._resolved.items()
            if s.is_Symbol and isinstance(resolved, Symbolic)
        }
        roots = self._shape_env.roots(expr.xreplace(originals))
        if not all(root in self.sizes and self.may_be_fixed(root) for root in roots):
            return set()
        return {size.dimension.name for s, size in self.sizes.items() if self._shape_env.replace(s) in roots}

    def optional_units(self) -> set[str]:
        """The dimensions of 1 in the example that may be specialized. Batches only if there is no other."""
        units = [s for s in self.sizes if self._shape_env.hints[s] == 1 and self.required_name(s) is None]
        inner = [s for s in units if s not in self._batches]
        return {self.sizes[symbol].dimension.name for symbol in inner or units}

    def with_user_names(self, expr: sympy.Basic) -> sympy.Basic:
        """The expression after all substitutions so far, with symbols named as the user names them."""
        expr = self._shape_env.replace(expr)
        return expr.xreplace({symbol: self._renamed(symbol) for symbol in expr.free_symbols})

    def resolved(self, number: Any) -> Any:
        """A traced number as the graph holds it. Valid only once the trace is over."""
        if not isinstance(number, Symbolic):
            return number
        if number.expr not in self._resolved:
            self._resolved[number.expr] = from_expr(self.with_user_names(number.expr))
            for symbol in self._shape_env.replace(number.expr).free_symbols:
                self._resolved[symbol] = Symbolic(self._renamed(symbol))
        return self._resolved[number.expr]

    def update(self, entry: Input) -> None:
        """Drops an input's specialized dimensions, and renames those that were unified with another."""
        for axis, dimension in list(entry.dimensions.items()) if entry.kind != "sequence" else ():
            symbol = self._shape_env.replace(self._named.get(dimension.name, sympy.Integer(0)))
            if symbol.is_Integer:
                del entry.dimensions[axis]
            else:
                entry.dimensions[axis] = self.sizes[symbol].dimension

    def _renamed(self, symbol: sympy.Symbol) -> sympy.Symbol:
        if symbol in self.sizes:
            name = self.sizes[symbol].dimension.name
        else:
            name = self.numbers.get(symbol) or f"size_{symbol.name}"
        if not symbol.is_integer:
            return sympy.Symbol(name, real=True)
        return sympy.Symbol(
            name, integer=True, nonnegative=self._shape_env.var_to_range[symbol].lower >= 0 or None
        )


def fixed_size_warning(name: str, location: Location | None = None) -> Problem:
    """The warning for a dimension that `may_be_fixed`, and that was, although eager takes other sizes."""
    what = f"{name} was declared dynamic, but the graph takes only the example's size there."
    remedy = "To see why as an error, call fx2onnx.export with the same dynamic_axes."
    return Problem(what, location, remedy, WarningKind.RESTRICTED)
