"""Graph values that know their type and symbolic shape, and that do arithmetic."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

import numpy as np
import onnx_ir as ir

from fx2onnx.core.dtypes import DType
from fx2onnx.core.symbolic import Number, Size, Symbolic, dimension_name

if TYPE_CHECKING:
    from fx2onnx.builder.emitter import Emitter


# Receives the nodes that operators on values emit.
active_emitter: ContextVar["Emitter"] = ContextVar("active_emitter")


@dataclass(frozen=True)
class Type:
    """The dtype and sizes of a value. For a sequence or an optional, those of the tensors inside."""

    dtype: DType
    dims: tuple[Size, ...]
    container: Literal["sequence", "optional"] | None = None

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.dims)

    def __str__(self) -> str:
        tensor = f"{self.dtype.name.lower()}{list(self.dims)}"
        return f"{self.container} of {tensor}" if self.container else tensor


def _operator(op_type: str, reflected: bool = False) -> Callable[..., "Value"]:
    def method(*operands: Any) -> "Value":
        return active_emitter.get().op(op_type, *(operands[::-1] if reflected else operands))

    return method


class Value(ir.Value):
    """An `ir.Value` with its true type. Operators emit their ONNX namesakes: `/` truncates integers.

    `==` stays identity, since values are keys everywhere; write `g.Equal(a, b)`.
    """

    __slots__ = ("content", "is_weight", "typed")
    __array_ufunc__ = None  # so that `array + value` reaches `__radd__`

    def __init__(self, typed: Type, name: str | None = None, tensor: ir.TensorProtocol | None = None) -> None:
        super().__init__(name=name, const_value=tensor)
        self.retype(typed)
        # The elements of a small integer vector or scalar, where they are known as sizes.
        self.content: tuple[Size, ...] | None = None
        # A weight, or a constant computed from one. Reading it may be slow, and it may be swapped.
        self.is_weight = False

    def retype(self, typed: Type) -> None:
        """Sets the type, and with it what the ONNX file declares."""
        self.typed = typed
        self.type, self.shape = _declaration(typed)

    @property  # type: ignore[misc]
    def dtype(self) -> DType:
        """The dtype of the elements."""
        return self.typed.dtype

    @property
    def dims(self) -> tuple[Size, ...]:
        """The size of each axis, as an int or a symbolic expression."""
        return self.typed.dims

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.typed.dims)

    @property
    def use_count(self) -> int:
        """`len(self.uses())`, without copying them: a constant may have thousands."""
        return len(self._uses)

    @property
    def literal(self) -> np.ndarray | None:
        """The contents of a constant that is not a weight."""
        return None if self.const_value is None or self.is_weight else self.const_value.numpy()

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__ = __rand__ = _operator("And")
    __or__ = __ror__ = _operator("Or")
    __matmul__, __neg__, __invert__ = _operator("MatMul"), _operator("Neg"), _operator("Not")


Operand: TypeAlias = Value | Number | Sequence[Number | Value] | np.ndarray


def inputs_of(owner: ir.Node | ir.Graph) -> Sequence[Value]:
    """The inputs as the typed values that they are. An omitted optional input is None."""
    return cast(Sequence[Value], owner.inputs)


def outputs_of(owner: ir.Node | ir.Graph) -> Sequence[Value]:
    """The outputs as the typed values that they are."""
    return cast(Sequence[Value], owner.outputs)


def _declaration(typed: Type) -> tuple[ir.TypeProtocol, ir.Shape]:
    tensor = ir.TensorType(typed.dtype)
    if typed.container == "sequence":
        # A name would claim that all the elements have the same size.
        unnamed = [None if isinstance(dim, Symbolic) else dim for dim in typed.dims]
        return ir.SequenceType(tensor), ir.Shape(unnamed)
    return (ir.OptionalType(tensor) if typed.container else tensor), _shape(typed.dims)


@functools.lru_cache(maxsize=4096)
def _shape(dims: tuple[Size, ...]) -> ir.Shape:
    return ir.Shape(
        [dimension_name(dim.expr) if isinstance(dim, Symbolic) else dim for dim in dims], frozen=True
    )
