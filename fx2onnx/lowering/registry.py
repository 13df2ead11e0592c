"""Which function lowers each operator, and how that function wants its arguments."""

import enum
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.op_schemas import Operators, overloads_of
from fx2onnx.core.primitives import Primitive

F = TypeVar("F", bound=Callable[..., Any])


class Promote(enum.Enum):
    """The dtype that operands are brought to. Python numbers among them become values too.

    The operands are the arguments of type Tensor, and the scalars called `self` and `other`.
    """

    RESULT = enum.auto()  # the result's
    PRECISE = enum.auto()  # the result's, but float32 for the half types, as eager computes them
    COMMON = enum.auto()  # what PyTorch promotes them to among themselves, as for a comparison


@dataclass(frozen=True)
class Lowering:
    """A function that emits an operator, and how it wants its arguments. See `lowers`."""

    function: Callable[..., Any]
    promote: Promote | None = None
    keep: tuple[str, ...] = ()  # tensor arguments that are no operands, such as a mask or indices
    takes_complex: bool = False
    as_called: bool = False  # it gets the arguments that the call has, with no defaults filled in
    registered_at: tuple[str, int] = ("", 0)  # a file and a line


LOWERINGS: dict[Any, Lowering] = {}


def lowers(
    *operators: Operators | Primitive | str,
    promote: Promote | None = None,
    keep: tuple[str, ...] = (),
    complex: bool = False,
) -> Callable[[F], F]:
    """Registers `function(g, *arguments)` as the lowering of these overloads, or of a packet's.

    A name, such as "torchvision::nms", stands for every overload of an operator that may not be defined yet.

    It gets the schema's positional arguments by position and its keyword-only ones by name, with defaults
    filled in. An argument that it has no parameter for must be at its default, or the operator is refused.
    Tensors arrive as `Value`, sizes as `int` or `Symbolic`, dtypes as `DType`. With `complex`, it also takes
    and returns complex tensors, as real ones with a last axis of 2.

    It returns a value or number for each result, which is cast to the traced dtype (see `g.result`).
    It raises `Refusal` for what it cannot do, or returns `NotImplemented` to have the operator decomposed.
    A `Refusal` in place of one result of several counts only if the model uses that result.
    """

    def register(function: F) -> F:
        for op in overloads_of(*operators):  # type: ignore[arg-type]
            if op in LOWERINGS:
                raise ValueError(f"{op} has two lowerings")
            LOWERINGS[op] = Lowering(function, promote, keep, complex, registered_at=_caller())
        return function

    return register


def _caller() -> tuple[str, int]:
    frame = sys._getframe(1)
    while frame.f_code.co_filename == __file__ and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def pointwise(table: Mapping[Any, str | Callable[..., Any]], promote: Promote = Promote.RESULT) -> None:
    """Registers rows of `operator: ONNX operator or function`. A key may be a tuple of operators."""
    for key, row in table.items():
        function = by_dtype(row) if isinstance(row, str) else row
        lowers(*(key if isinstance(key, tuple) else (key,)), promote=promote)(function)


def by_dtype(op_type: str, *, bool: str | None = None) -> Callable[..., Value]:
    """One ONNX operator on one or two operands, or another for booleans."""

    def lowering(g: Builder, x: Value, other: Value | None = None) -> Value:
        return g.op(bool if bool and x.dtype == DType.BOOL else op_type, x, other)

    return lowering
