"""For teaching the exporter new operators and passes. What is registered holds for every later export."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import onnx_ir as ir
from torch.autograd import Function

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.capture.custom_operators import body_of, resolve_operator
from fx2onnx.core.errors import InputError, Refusal
from fx2onnx.core.op_schemas import overloads_of
from fx2onnx.extensions.failures import blaming
from fx2onnx.extensions.registry import in_force, scope
from fx2onnx.lowering import Lowering

__all__ = ["Builder", "DType", "Refusal", "Type", "Value", "add_pass", "lowers", "scope", "trace_through"]

_F = TypeVar("_F", bound=Callable[..., Any])
_Pass = TypeVar("_Pass", bound=Callable[[ir.Model], Any])


def lowers(operator: Any, /) -> Callable[[_F], _F]:
    """Registers `function(g, *arguments)` as the lowering of an operator, ahead of any that fx2onnx has.

    The function gets the operator's arguments with defaults filled in, and returns a `Value` for each result.
    It may raise `Refusal`, or return `NotImplemented` to leave the call to fx2onnx.
    """
    overloads = list(overloads_of(resolve_operator(operator)))

    def register(function: _F) -> _F:
        @functools.wraps(function)
        def lowering(*args: Any, **kwargs: Any) -> Any:
            with blaming(function):
                return function(*args, **kwargs)

        for op in overloads:
            in_force().set_lowering(op, Lowering(lowering))
        return function

    return register


def trace_through(operator: _F, /, body: Callable[..., Any] | None = None) -> _F:
    """Exports a custom operator as the PyTorch code of its body. Also a decorator, above `custom_op`.

    `body` is traced instead of the operator's own, which may be a kernel that cannot be traced.
    An `autograd.Function` is exported as its `forward`, even if it has a symbolic.
    """
    if isinstance(operator, type) and issubclass(operator, Function):
        if body is not None:
            raise InputError(f"The body of {operator.__name__} is its forward. Leave `body` out.")
        in_force().forwards |= {operator}
        return operator
    named = resolve_operator(operator)
    for op in named.op_overloads() if hasattr(named, "op_overloads") else [named]:
        if op.namespace == "aten":
            raise InputError(f"{op} is no custom operator. To replace it, use fx2onnx.extend.lowers.")
        if (chosen := body or body_of(op)) is None:
            raise InputError(
                f"{op} was not made by torch.library.custom_op. Pass its PyTorch code as `body`."
            )
        in_force().set_body(op, chosen)
    return operator


def add_pass(function: _Pass, /) -> _Pass:
    """Registers `function(model)`, which edits each finished `onnx_ir.Model` or returns another."""
    if not callable(function):
        raise InputError(f"A pass is a function that takes the model, not a {type(function).__name__}.")
    in_force().passes.append(function)
    return function
