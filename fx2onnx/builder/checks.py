"""Run-time checks, in a form that no runtime may pass over. ONNX has no operator that asserts.

A check is a Reshape that changes the number of elements, which every runtime has to refuse before it can
allocate the result. An index out of range would not do: OpenVINO and CUDA kernels read a 0 there.
"""

import math
from typing import TYPE_CHECKING

from fx2onnx.builder.metadata import CHECK
from fx2onnx.builder.values import Type, Value
from fx2onnx.core.dtypes import DType
from fx2onnx.core.symbolic import is_static

if TYPE_CHECKING:
    from fx2onnx.builder.emitter import Emitter


def zero_or_failure(g: "Emitter", condition: Value, message: str) -> Value:
    """An int64 scalar 0 where the one-element condition holds. Elsewhere the run fails with `message`."""
    # Not a second Reshape, which ONNX Runtime would merge with the first.
    return g.ReduceSum(_check(g, condition, message), keepdims=0, outputs=Type(DType.INT64, ()))


def one_or_failure(g: "Emitter", condition: Value, message: str) -> Value:
    """The same check as a factor for a size. Shape inference can bound it, and so still follows the size."""
    return g.Size(_check(g, condition, message), outputs=Type(DType.INT64, ()))


def is_check_factor(value: Value) -> bool:
    """Whether `one_or_failure` made the value."""
    size = value.producer()
    check = size.inputs[0].producer() if size and size.op_type == "Size" and size.inputs[0] else None
    return check is not None and CHECK in check.meta


def _check(g: "Emitter", condition: Value, message: str) -> Value:
    # Of rank 2, since OpenVINO makes [-1] of any shape of rank 1.
    shape = g.Where(condition, g.constant([1, 1]), g.constant([2, 2]))
    zero = g.Reshape(g.constant([0]), shape, outputs=Type(DType.INT64, (g.new_size(), g.new_size())))
    CHECK.set(zero.producer(), message)
    return zero


def after_checks(g: "Emitter", x: Value, zero: Value) -> Value:
    """The same data, computed from the checks' result so that no runtime can drop them.

    A Reshape would copy nothing, but runtimes remove one whose result's shape they can work out.
    """
    # Adding would turn -0.0 into 0.0.
    checked = g.op("Xor" if x.dtype == DType.BOOL else "Sub", x, g.cast(zero, x.dtype), outputs=x.typed)
    CHECK.set(checked.producer(), "")
    return checked


def cost_of_checking(x: Value) -> tuple[int, int]:
    """A key that orders values by their likely size: the number of dynamic axes, then the rest's product."""
    static = [size for size in x.dims if is_static(size)]
    return x.rank - len(static), math.prod(static)  # type: ignore[arg-type]
