"""Floating-point building blocks that ONNX lacks, for the lowerings that need them."""

from fx2onnx.builder import Builder, DType, Value
from fx2onnx.core.symbolic import Number


def is_half(dtype: DType) -> bool:
    """Whether the dtype is a 16-bit float."""
    return dtype in (DType.FLOAT16, DType.BFLOAT16)


def computing_dtype(dtype: DType) -> DType:
    """The dtype that eager computes in: float32 for the half types."""
    return DType.FLOAT if is_half(dtype) else dtype


def widest_for(g: Builder, dtype: DType) -> DType:
    """The widest dtype of the same kind. Float32 does not become a float64 that the target lacks."""
    if not dtype.is_floating_point():
        return DType.INT64
    return DType.DOUBLE if g.supports("Mul", DType.DOUBLE) else computing_dtype(dtype)


def precise(g: Builder, x: Value) -> Value:
    """`x` in the dtype that eager computes in."""
    return g.cast(x, computing_dtype(x.dtype))


def number_in(operand: Value | Number) -> float | None:
    """The number that an operand is known to be, if it is a Python number or a scalar constant."""
    if isinstance(operand, Value):
        return operand.literal.item() if operand.rank == 0 and operand.literal is not None else None
    return operand if isinstance(operand, (int, float)) else None


def truncate(g: Builder, x: Value) -> Value:
    """`x` rounded towards zero."""
    return g.Floor(g.Abs(x)) * g.Sign(x)


def sign_bit(g: Builder, x: Value) -> Value:
    """Whether the sign bit is set. -0.0 is told by its reciprocal; the sign of NaN cannot be read."""
    return (x < 0) | (g.Reciprocal(x) < 0)


def copy_sign(g: Builder, x: Value, other: Value) -> Value:
    """`|x|` with the sign of `other`. A product keeps the sign of a zero, which Where does not."""
    return g.Abs(x) * g.Where(sign_bit(g, other), g.constant(-1, x.dtype), 1)


def log1p(g: Builder, x: Value) -> Value:
    """log(1 + x), corrected by what rounding the sum took away."""
    total = x + 1
    kept = total - 1
    logarithm = g.Log(total)
    is_exact = g.Equal(kept, x)  # infinity among them
    return g.Where(g.Equal(kept, 0), x, g.Where(is_exact, logarithm, logarithm * (x / kept)))


def expm1(g: Builder, x: Value) -> Value:
    """exp(x) - 1. Near 0 the difference cancels, so it is taken from tanh(x / 2) there."""
    half = g.Tanh(x * 0.5)
    return g.Where(g.Abs(x) < 0.5, (half + half) / (1 - half), g.Exp(x) - 1)


def softplus(g: Builder, x: Value) -> Value:
    """log(1 + exp(x)). The runtime's Softplus lacks float64."""
    return g.Relu(x) + log1p(g, g.Exp(-g.Abs(x))) if x.dtype == DType.DOUBLE else g.Softplus(x)


def log_add_exp(g: Builder, x: Value, other: Value, log_of_base: float = 1.0) -> Value:
    """The logarithm of a sum of two powers, without overflow."""
    gap = g.Where(g.Equal(x, other), 0, g.Abs(x - other))  # equal infinities have no difference
    return g.Max(x, other) + softplus(g, gap * -log_of_base) / log_of_base
