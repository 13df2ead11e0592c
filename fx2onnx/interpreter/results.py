"""Holds what the lowerings emit to the types that the trace recorded."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.builder.emitter import DTYPE_OF_KIND
from fx2onnx.capture.driver import Captured
from fx2onnx.core.dtypes import onnx_dtype
from fx2onnx.core.symbolic import Symbolic, expr_of, is_static
from fx2onnx.core.types import OptionalType, SequenceType, TensorType


class TracedTypes:
    """Turns traced types into ONNX types, and tells the builder where each symbol in them can be read."""

    def __init__(self, g: Builder, captured: Captured) -> None:
        self._g, self._captured = g, captured
        self.resolved = captured.sizes.resolved
        self._tensor_types: dict[TensorType, Type] = {}

    def to_onnx(self, typed: Any) -> Type:
        """The ONNX type for a traced one. A number is a scalar, and a complex tensor has a last axis of 2."""
        if isinstance(typed, SequenceType):
            return Type(onnx_dtype(typed.dtype), self._g.known_dims(self._dims(typed)), "sequence")
        if isinstance(typed, OptionalType):
            return replace(self.to_onnx(typed.content), container="optional")
        if not isinstance(typed, TensorType):
            return Type(DTYPE_OF_KIND[typed.kind if isinstance(typed, Symbolic) else type(typed)], ())
        if typed not in self._tensor_types:
            self._tensor_types[typed] = Type(onnx_dtype(typed.dtype), self._dims(typed))
        return self._tensor_types[typed]

    def check_result(self, result: Any, typed: Any, fresh: Container[ir.Node | None] = ()) -> Any:
        """The result as a value of its traced type. Only a value from one of the `fresh` nodes is retyped."""
        g = self._g
        if typed is None:
            return None
        if isinstance(typed, tuple):
            return [self.check_result(item, t, fresh) for item, t in zip(result, typed, strict=True)]
        wanted = self.to_onnx(typed)
        value = g.value(result, wanted.dtype)
        if isinstance(typed, Symbolic):
            self._bind(self.resolved(typed), g.reshape(value, ()))
        elif isinstance(typed, TensorType):
            clashes = any(is_static(m, n) and m != n for m, n in zip(value.dims, wanted.dims))
            if value.rank != wanted.rank or clashes:
                raise TypeError(f"the result is {value.typed}, not {wanted}")
            is_new = value is not result or value.producer() in fresh
            if is_new and value.const_value is None:
                value.retype(wanted)
            g.sizes.observe(value, wanted.dims)
        return value

    def locate_symbols(self) -> None:
        """Tells the builder which axes of the graph's inputs have each named size."""
        g = self._g
        inputs: dict[Any, Any] = {value.name: value for value in g.model.graph.inputs}
        for symbol, size in self._captured.sizes.sizes.items():
            resolved = self.resolved(Symbolic(symbol))
            # An optional input cannot be asked for its size unless it is there.
            axes = [(inputs[name], axis) for name, axis in size.axes if inputs[name].typed.container is None]
            if axes and isinstance(resolved, Symbolic) and str(resolved) == size.dimension.name:
                g.sizes.input_axes[resolved.expr] = [*axes]
        self.define_symbols()

    def define_symbols(self) -> None:
        """Tells the builder the expression behind each symbol that has been defined since the last call."""
        known = self._g.sizes.definitions
        for symbol, expr in list(self._captured.definitions.items())[len(known) :]:
            known[expr_of(self.resolved(Symbolic(symbol)))] = expr_of(self.resolved(Symbolic(expr)))

    def _dims(self, typed: TensorType | SequenceType) -> tuple[Any, ...]:
        dims = tuple(map(self.resolved, typed.shape))
        return (*dims, 2) if typed.dtype.is_complex else dims

    def _bind(self, number: Symbolic, scalar: Value) -> None:
        self._g.sizes.bind(number, scalar)
        if number.kind is bool:  # torch writes it as `symbol == 1`
            self._g.sizes.bind(Symbolic(number.expr.lhs), self._g.cast(scalar, DType.INT64))
