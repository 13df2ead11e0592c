"""Traced values as they are for the example call."""

from typing import Any

from torch import fx

from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from fx2onnx.core.pytree import map_nested
from fx2onnx.core.symbolic import Symbolic
from fx2onnx.core.types import TensorType


class Unknown(Exception):
    """A number depends on the data."""


class ExampleSizes:
    """Maps nodes to their types, and symbols to their values in the example. Lists become tuples."""

    def __init__(self, shape_env: TracingShapeEnv) -> None:
        self._shape_env = shape_env
        self._numbers: dict[Symbolic, Any] = {}

    def __call__(self, value: Any) -> Any:
        return map_nested(self._leaf, value)

    def _leaf(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self(value.meta["type"])
        if isinstance(value, TensorType):
            return TensorType(value.dtype, self(value.shape), self(value.strides))
        if not isinstance(value, Symbolic):
            return value
        if value not in self._numbers:
            self._numbers[value] = self._shape_env.hint(self._shape_env.replace(value.expr))
        if self._numbers[value] is None:
            raise Unknown
        return self._numbers[value]
