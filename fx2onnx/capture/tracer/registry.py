"""The tables of composites."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._ops import OpOverload

from fx2onnx.core.op_schemas import Operators, overloads_of

F = TypeVar("F", bound=Callable[..., Any])

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
COMPLEX_DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}


def register_decomposition(*operators: Operators, complex: bool = False) -> Callable[[F], F]:
    """Registers an operator's definition in PyTorch. With `complex`, only for complex arguments."""
    table = COMPLEX_DECOMPOSITIONS if complex else DECOMPOSITIONS

    def register(composite: F) -> F:
        for op in overloads_of(*operators):
            if table.setdefault(op, composite) is not composite:
                raise ValueError(f"{op} has two composites")
        return composite

    return register
