"""The tables of our decompositions, which the `decompositions` package fills."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._ops import OpOverload

from fx2onnx.core.op_schemas import Operators, overloads_of

F = TypeVar("F", bound=Callable[..., Any])

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
COMPLEX_DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
# By qualified name, for the operators of libraries, which exist only once those are imported.
LIBRARY_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def register_decomposition(*operators: Operators, complex: bool = False) -> Callable[[F], F]:
    """Registers a decomposition of these operators. With `complex`, only for complex arguments."""
    table = COMPLEX_DECOMPOSITIONS if complex else DECOMPOSITIONS

    def register(decomposition: F) -> F:
        for op in overloads_of(*operators):
            if table.setdefault(op, decomposition) is not decomposition:
                raise ValueError(f"{op} has two decompositions")
        return decomposition

    return register
