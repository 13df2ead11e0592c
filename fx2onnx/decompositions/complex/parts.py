"""Takes complex tensors apart and puts them together: views of the parts, conversions and creation."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.op_schemas import Operators, bind, overloads_of

aten, prims = torch.ops.aten, torch.ops.prims


def is_complex(operand: Any) -> bool:
    """Whether a tensor or a number is complex."""
    return operand.is_complex() if isinstance(operand, Tensor) else isinstance(operand, complex)


def promoted_dtype(*operands: Any) -> torch.dtype:
    """The dtype of an elementwise result of these operands."""
    return elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]


def parts(z: Any) -> tuple[Any, Any]:
    """The real and imaginary parts of a tensor or number, for reading only."""
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    if not z.is_complex():
        return z, torch.zeros_like(z)
    tracer = active_tracer()
    node = tracer.argument(z)
    if node.target is aten.complex.default:  # so that a chain of operators never interleaves the parts
        real, imag = (tracer.results(part).expand(z.shape) for part in node.args)
        return real, imag
    return z.real, z.imag


def register_complex(*operators: Operators) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers one complex decomposition of many operators. It gets the overload and named arguments."""

    def register(decomposition: Callable[..., Any]) -> Callable[..., Any]:
        def expand(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
            return decomposition(op, bind(op, args, kwargs))

        for op in overloads_of(*operators):
            register_decomposition(op, complex=True)(functools.partial(expand, op))
        return decomposition

    return register


def call(op: OpOverload, given: dict[str, Any]) -> Any:
    """Calls an operator with all its arguments by name."""
    keywords = {a.name: given[a.name] for a in op._schema.arguments if a.kwarg_only}
    return op(*(value for name, value in given.items() if name not in keywords), **keywords)


# Views


@register_meta(aten.view_as_complex.default)
def _view_as_complex(x: Tensor) -> Tensor:
    """Accepts any strides, since decompositions view whatever they have computed."""
    torch._check(x.shape[-1] == 2, lambda: "Tensor must have a last dimension of size 2")
    layout = x if statically_known_true(x.stride(-1) == 1) else x.new_empty(x.shape)
    strides = [stride // 2 * 2 for stride in layout.stride()[:-1]]
    return torch.view_as_complex(x.as_strided([*x.shape[:-1], 2], [*strides, 1], 0))


register_decomposition(aten.real, prims.real, complex=True)(lambda z: torch.view_as_real(z).select(-1, 0))
register_decomposition(aten.imag, prims.imag, complex=True)(lambda z: torch.view_as_real(z).select(-1, 1))
register_decomposition(aten.conj, prims.conj, complex=True)(lambda z: aten._conj(z))
register_decomposition(aten.conj_physical, prims.conj_physical, complex=True)(
    lambda z: aten._conj_physical(z)
)
register_decomposition(aten.mH, aten.adjoint, aten.matrix_H, complex=True)(
    lambda z: (z.mT if z.ndim else z).conj()
)


@register_decomposition(aten.view.dtype, complex=True)
def view_as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.is_complex():
        return x if dtype == x.dtype else torch.view_as_real(x).flatten(-2).view(dtype)
    return torch.view_as_complex(x.view(dtype.to_real()).unflatten(-1, (-1, 2)))


# Conversions


@register_meta(aten.complex)
def _complex(real: Tensor, imag: Tensor) -> Tensor:
    return real.new_empty((real + imag).shape, dtype=real.dtype.to_complex())


@register_decomposition(aten.polar)
def polar(length: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(length * angle.cos(), length * angle.sin())


@register_decomposition(aten._to_copy, prims.convert_element_type, complex=True)
def convert(x: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    dtype = dtype or x.dtype
    if dtype == torch.bool:
        return x != 0
    if not dtype.is_complex:
        return parts(x)[0].to(dtype, copy=True)
    if x.is_complex():
        return torch.view_as_complex(torch.view_as_real(x).to(dtype.to_real(), copy=True))
    return torch.complex(*parts(x.to(dtype.to_real())))


@register_decomposition(aten.to.dtype, complex=True)
def to(x: Tensor, dtype: torch.dtype, non_blocking: bool = False, copy: bool = False, *layout: Any) -> Tensor:
    return x if dtype == x.dtype and not copy else convert(x, dtype)


@register_decomposition(aten.copy.default, aten.fill.Tensor, complex=True)
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return convert(source, target.dtype).expand(target.shape)


# Creation

_FILLS = ("fill_value", "value", "s", "start", "end")


@register_complex(
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten.eye),
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten.ones, aten.ones_like, aten.new_ones),
    *(aten.full, aten.full_like, aten.new_full, aten.fill.Scalar, aten.scalar_tensor, aten.linspace),
    *(aten.rand, aten.rand_like, aten.randn, aten.randn_like),
)
def create(op: OpOverload, given: dict[str, Any]) -> Tensor:
    fills = [name for name in _FILLS if name in given]
    like = given.get("self")
    dtype = given.get("dtype") or (promoted_dtype(1j) if like is None else like.dtype)

    def part(index: int) -> Tensor:
        changed = {name: parts(given[name])[index] for name in fills}
        if like is not None:
            changed["self"] = parts(like)[0]
        return call(op, given | changed | ({"dtype": dtype.to_real()} if "dtype" in given else {}))

    real = part(0)
    if not dtype.is_complex:
        return real
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    z = torch.complex(real, part(1) if fills or is_random else torch.zeros_like(real))
    return z * 0.5**0.5 if op.overloadpacket in (aten.randn, aten.randn_like) else z
