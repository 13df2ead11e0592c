"""Operators that return a view where the strides allow it and a copy elsewhere, and the layouts of results.

Which of the two eager does may depend on a dynamic size, or on a layout that the trace does not know. The
result is then traced as a copy with an `AliasLink` to its source, which costs nothing until one is written.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch._ops import OpOverload

from fx2onnx.capture.shapes import layouts
from fx2onnx.capture.shapes.meta_registry import is_pointwise
from fx2onnx.capture.tracer.tensors import AliasLink, Traced, View
from fx2onnx.core.op_schemas import bind, overloads_of
from fx2onnx.core.pytree import flattened
from fx2onnx.core.symbolic import is_static
from fx2onnx.core.types import TensorType

aten = torch.ops.aten

RESHAPES = frozenset((aten.reshape.default, aten.flatten.using_ints, aten.ravel.default))
COPY_IF_NEEDED = RESHAPES | {aten.contiguous.default, aten.sum_to_size.default, *overloads_of(aten.to)}

# Whatever the layouts of their arguments, their results are contiguous.
_FIXED_LAYOUT = frozenset(
    overloads_of(
        *(aten.linear, aten.addmm, aten.mm, aten.bmm, aten.baddbmm, aten.embedding, aten.layer_norm),
        *(aten.softmax, aten.log_softmax, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
    )
)
# Inference gives eager's layout for these from any known layouts. For the rest, from contiguous ones only.
_FOLLOWED_LAYOUT = COPY_IF_NEEDED | frozenset(
    overloads_of(
        *(aten.clone, aten._to_copy, aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
        *(aten.matmul, aten.sum, aten.mean, aten.cat, aten.stack, aten.repeat, aten.where),
    )
)
# Pointwise operators whose kernels order their operands, and so their result's axes, in a way of their own.
_ODD_POINTWISE = frozenset(
    overloads_of(
        *(aten.copysign, aten.div.Tensor_mode, aten.floor_divide, aten.heaviside, aten.ldexp, aten.logaddexp),
        *(aten.logical_and, aten.logical_or, aten.logical_xor, aten.isclose, aten.masked_fill, aten.rsub),
    )
)
# Eager lays out their results as suits the kernel that it picks, such as column by column for LAPACK.
_KERNEL_LAYOUT = re.compile(
    "linalg_|_linalg_|fft_|_fft_|i?stft|cholesky|lu_|_lu_|geqrf|orgqr|ormqr|triangular_solve|inverse|qr|svd"
    "|einsum|diag_embed|kthvalue|native_group_norm|_?scaled_dot_product|lstm|gru|rnn_"
)


def has_known_layout(op: OpOverload, kwargs: dict[str, Any], inputs: Sequence[View]) -> bool:
    """Whether the strides that were inferred for an operator's new tensors are eager's."""
    if _has_kernel_layout(op):
        return False
    if all(x.storage.is_layout_known and x.type.is_contiguous for x in inputs):
        return True
    if op in _FIXED_LAYOUT or kwargs.get("memory_format") not in (None, torch.preserve_format):
        return True
    is_followed = op in _FOLLOWED_LAYOUT or (is_pointwise(op) and op not in _ODD_POINTWISE)
    return is_followed and all(x.storage.is_layout_known for x in inputs)


@functools.cache
def _has_kernel_layout(op: OpOverload) -> bool:
    return op.namespace != "aten" or _KERNEL_LAYOUT.match(op._opname) is not None


def forget_layouts(results: Any, inputs: Sequence[View]) -> None:
    """Marks the layouts of the new tensors among an operator's results as unknown."""
    for result in flattened(results):
        if not isinstance(result, Traced) or any(result.storage_view.storage is x.storage for x in inputs):
            continue
        if sum(size != 1 for size in result.storage_view.type.shape) > 1:
            result.storage_view.storage.is_layout_known = False


def type_if_sometimes_copied(
    op: OpOverload, source: View, args: Sequence[Any], kwargs: dict[str, Any], result: TensorType
) -> TensorType | None:
    """The type of the copy that one of `COPY_IF_NEEDED` may make, or None if its inference always holds."""
    typed, is_known = source.type, source.storage.is_layout_known
    if is_known and is_static(*typed.shape, *typed.strides):
        return None
    if op is aten.sum_to_size.default:
        may_be_same = layouts.same_sizes_when(typed.shape, result.shape) not in (sympy.true, sympy.false)
        return TensorType.contiguous(result.dtype, result.shape) if may_be_same else None
    if op in RESHAPES and op is not aten.ravel.default:
        is_view = (is_known and typed.is_contiguous) or layouts.is_always_viewable(
            typed, result.shape, is_known
        )
        return None if is_view else TensorType.contiguous(result.dtype, result.shape)
    given = bind(op, args, kwargs)
    memory_format = given.get("memory_format")
    keeps_layout = op._opname == "to" and memory_format in (None, torch.preserve_format)
    if keeps_layout or given.get("copy") or result.dtype != typed.dtype or not typed.shape:
        return None
    order = layouts.order_of_format(memory_format, len(typed.shape))
    if order is None or (is_known and layouts.permuted(typed, order).is_contiguous):
        return None
    if op is aten.ravel.default:
        return TensorType.contiguous(result.dtype, result.shape)
    return layouts.dense_type(result.dtype, result.shape, order)


def is_copy_layout_known(op: OpOverload) -> bool:
    """Whether the result has the same strides when it is a view as when it is a copy."""
    return op in (aten.contiguous.default, aten.ravel.default)


def shared_when(link: AliasLink) -> Boolean | None:
    """The condition under which the two ends of a link share storage in eager, or None if it is unknown."""
    source = link.source.type
    if not link.source.storage.is_layout_known:
        return None
    if link.op in (aten.reshape.default, aten.flatten.using_ints):
        return layouts.viewable_when(source, link.type.shape)
    if link.op is aten.ravel.default:  # which is `contiguous().view(-1)`
        return layouts.contiguous_when(source)
    order = layouts.dense_order(link.type) if link.op is aten.contiguous.default else None
    return None if order is None else layouts.contiguous_when(layouts.permuted(source, order))
