"""Versions of Python's and NumPy's functions on numbers that keep a symbol symbolic."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from fx2onnx.capture.scalars import kind_of
from fx2onnx.capture.symbols import SYMBOLIC_TYPES
from fx2onnx.capture.tracer import active_tracer
from fx2onnx.symbolic import Symbolic


def is_symbolic(number: Any) -> bool:
    return type(number) in SYMBOLIC_TYPES and isinstance(active_tracer().symbols.unwrap(number), Symbolic)


def number_in(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _int(value: Any = 0, *base: int) -> Any:
    if not is_symbolic(value := number_in(value)):
        return int(value, *base)
    return _one_or_zero(value) if kind_of(value) is bool else torch.sym_int(value)


def _one_or_zero(flag: torch.SymBool) -> torch.SymInt:
    """Torch's own arithmetic on a flag asks for its truth."""
    symbols = active_tracer().symbols
    return symbols.wrap(symbols.choice(flag.node.expr, sympy.S.One, sympy.S.Zero))


def _float(value: Any = 0.0) -> Any:
    value = number_in(value)
    return (
        torch.sym_float(_one_or_zero(value) if kind_of(value) is bool else value)
        if is_symbolic(value)
        else float(value)
    )


def _real_function(name: str, value: Any, *others: Any) -> Any:
    value = number_in(value)
    if not is_symbolic(value):
        return getattr(math, name)(value, *others)
    if name in ("ceil", "floor", "trunc"):
        return getattr(math, name)(value)
    if name == "pow":
        return _float(value) ** others[0]
    if name == "log":
        return _real_function("log2", value) / (
            _real_function("log2", others[0]) if others else math.log2(math.e)
        )
    return math.e ** _float(value) if name == "exp" else getattr(torch, f"_sym_{name}")(_float(value))


def _divmod(a: Any, b: Any) -> Any:
    return (a // b, a % b) if is_symbolic(a) or is_symbolic(b) else NotImplemented


def bit_length(number: Any) -> Any:
    """The fraction keeps the logarithm clear of whole numbers, where its rounding would matter."""
    return math.floor(_real_function("log2", abs(number) + 0.75)) + 1


def _numpy_function(name: str, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1:
        return NotImplemented
    if name == "prod":
        return (
            math.prod(args[0])
            if isinstance(args[0], (tuple, list)) and any(map(is_symbolic, args[0]))
            else NotImplemented
        )
    return _float(_real_function(name, args[0])) if is_symbolic(args[0]) else NotImplemented


_NUMPY_FUNCTIONS = "ceil floor sqrt exp log log2 prod"
_REAL_FUNCTIONS = "ceil floor trunc sqrt exp log log2 pow sin cos tan tanh asin acos atan sinh cosh"
# By the function that each stands for. NotImplemented calls the original.
ARITHMETIC: dict[Any, Callable[..., Any]] = {
    int: _int,
    float: _float,
    divmod: _divmod,
    **{getattr(math, name): functools.partial(_real_function, name) for name in _REAL_FUNCTIONS.split()},
    **{getattr(np, name): functools.partial(_numpy_function, name) for name in _NUMPY_FUNCTIONS.split()},
}
