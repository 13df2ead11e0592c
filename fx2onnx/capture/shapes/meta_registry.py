"""Our own meta functions, for operators where torch's specialize a size or hold only for the example.

A meta function takes tensors without data and `SymInt`s, and returns such tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from fx2onnx.core.op_schemas import Operators, overloads_of

aten = torch.ops.aten

META_FUNCTIONS: dict[OpOverload, Callable[..., Any]] = {}

# Their results' sizes have one formula, whatever guards their meta functions evaluate.
_GUARD_FREE = frozenset(
    overloads_of(
        *(aten.addmm, aten.baddbmm, aten.bmm, aten.linear, aten.matmul, aten.mm, aten.einsum),
        *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.embedding),
        *(aten.batch_norm, aten.group_norm, aten.layer_norm, aten.rms_norm, aten.softmax, aten.log_softmax),
        *(aten.cat, aten.stack, aten.expand, aten.permute, aten.transpose, aten.unsqueeze, aten.flatten),
        *(aten.clone, aten.contiguous, aten.to, aten._to_copy, aten.copy, aten.mean, aten.sum),
    )
)
_UNTAGGED_POINTWISE = frozenset(
    (
        "__and__",
        "__or__",
        "__xor__",
        "floor_divide",
        "gelu",
        "hardswish",
        "isclose",
        "masked_fill",
        "rsub",
        "where",
    )
)
LARGEST_SIZE = 2**62


def register_meta(*operators: Operators) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a meta function for these operators, in place of torch's."""

    def register(meta_function: Callable[..., Any]) -> Callable[..., Any]:
        META_FUNCTIONS.update(dict.fromkeys(overloads_of(*operators), meta_function))
        return meta_function

    return register


def is_guard_free(op: OpOverload) -> bool:
    """Whether one formula gives the result's sizes, so that the guards need no probe runs."""
    return op in META_FUNCTIONS or op in _GUARD_FREE or is_pointwise(op)


def is_pointwise(op: OpOverload) -> bool:
    """Whether the operator works element by element on its broadcast arguments."""
    is_tagged = torch.Tag.pointwise in op.tags and op not in _GUARD_FREE
    return is_tagged or op._opname in _UNTAGGED_POINTWISE


def broadcast(*shapes: Sequence[Any]) -> list[Any]:
    """As `torch.broadcast_shapes`, which evaluates several times as many guards."""
    result: list[Any] = []
    for axis in range(-max(map(len, shapes)), 0):
        size: Any = 1
        for other in (shape[axis] for shape in shapes if len(shape) >= -axis):
            if other is size or (isinstance(other, int) and other == 1):
                continue
            if size == 1:
                size = other
            elif other != 1:
                torch._check(size == other, lambda: f"the shapes {shapes} do not broadcast")
        result.append(size)
    return result


def shape_env_of(fake: Tensor) -> TracingShapeEnv:
    """The shape environment that a fake tensor's sizes belong to."""
    return fake.fake_mode.shape_env  # type: ignore[attr-defined]


def data_dependent_size(fake: Tensor) -> torch.SymInt:
    """A new unbacked size: one that the contents of the arguments decide."""
    shape_env = shape_env_of(fake)
    shape_env.unbacked_symint_counter += 1  # which tells inference that the result depends on the data
    return shape_env.wrap(shape_env.new_size(None))


@register_meta(aten.scaled_dot_product_attention.default)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    torch._check(query.shape[-1] == key.shape[-1], lambda: "queries and keys differ in their last size")
    torch._check(key.shape[-2] == value.shape[-2], lambda: "keys and values differ in length")
    kept = 3 if kwargs.get("enable_gqa") else 2
    batch = broadcast(*(x.shape[:-kept] for x in (query, key, value)))
    if attn_mask is not None:
        # So that its sizes are known to match.
        attn_mask.expand([*batch, *query.shape[-kept:-1], key.shape[-2]])
    return query.new_empty([*batch, *query.shape[-kept:-1], value.shape[-1]])


@register_meta(aten._grouped_mm.default)
def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces torch's meta function, which has the limits of the GPU kernel."""
    groups = () if a.ndim != b.ndim else (a.shape[0] if offs is None else offs.shape[0],)
    return a.new_empty([*groups, a.shape[-2], b.shape[-1]])
