"""Converts one-element tensors to Python numbers, which are symbolic unless they are constant."""

from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.tracer.constants import is_constant, value_of
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, Symbolic, expr_of

aten = torch.ops.aten

NUMBER_TYPES = (bool, int, float, *SYMBOLIC_TYPES)
DTYPE_OF_KIND = {bool: torch.bool, int: torch.int64, float: torch.float64}


def number_type_of(number: Any) -> type:
    """The Python type of a plain or symbolic number: bool, int or float."""
    if isinstance(number, SYMBOLIC_TYPES):
        return number.node.pytype
    return next(kind for kind in DTYPE_OF_KIND if isinstance(number, kind))


def item(tracer: Tracer, x: Tensor) -> Any:
    """The tensor's one element: a plain number if the weights alone decide it, else a symbol."""
    node = tracer.argument(x)
    if is_constant(node):
        return value_of(node).item()
    if x.ndim:
        is_not_one = expr_of(tracer.shape_env.unwrap(x.numel() != 1))
        tracer.shape_env.raises_if(
            is_not_one, RuntimeError, "only a Tensor of one element can be converted to Scalar"
        )
    if x.is_complex():
        tracer.abort("A complex tensor is turned into a Python number.", "Keep it a tensor.")
    number = node.args[0] if node.target is aten.scalar_tensor.default else None
    if isinstance(number, Symbolic) and x.dtype == DTYPE_OF_KIND[number.kind]:
        return tracer.shape_env.wrap(number)
    kind = bool if x.dtype == torch.bool else float if x.is_floating_point() else int
    op = aten.item.default
    return tracer.results(
        tracer.once((op, node), lambda: tracer.node(op, (node,), {}, tracer.shape_env.new_number(kind)))
    )


def truth_of(tracer: Tracer, x: Tensor) -> Any:
    """What `bool(x)` gives, as a `SymBool` unless it is known."""
    with tracer.reentered():
        return item(tracer, x if x.dtype == torch.bool else x != 0)


def equal(tracer: Tracer, a: Tensor, b: Tensor) -> Any:
    """What `torch.equal` gives, as a `SymBool` unless it is known."""
    matches = [m == n for m, n in zip(a.shape, b.shape)]
    if a.ndim != b.ndim or any(match is False for match in matches):
        return False
    with tracer.reentered():
        for axis, match in enumerate(matches):
            if match is not True:
                shared = torch.sym_min(a.shape[axis], b.shape[axis])
                a, b = a.narrow(axis, 0, shared), b.narrow(axis, 0, shared)
        same = item(tracer, (a == b).all())
    for match in matches:
        same = same & match
    return same
