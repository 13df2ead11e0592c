"""Patches for the methods of `SymInt`, `SymFloat` and `SymBool` that go wrong before they reach the node.

C++ makes instances of these very classes, so a subclass would not do. A number of another trace, such as
Dynamo's in another thread, keeps torch's behaviour.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.sym_node import to_node, wrap_node

from fx2onnx.capture.autograph.shims.arithmetic import ARITHMETIC
from fx2onnx.capture.environment.patches import patched
from fx2onnx.capture.shapes.number_nodes import NumberNode
from fx2onnx.capture.tracer.numpy_arrays import from_numpy
from fx2onnx.core.symbolic import SYMBOLIC_TYPES

_NUMBERS = (int, float, *SYMBOLIC_TYPES)
# On an array of objects these call Python's operator, which gives the number that NumPy would.
_OPERATOR_UFUNCS = {
    *(np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.power, np.negative),
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
}


def _power(a: NumberNode, b: NumberNode) -> NumberNode:
    """As `a ** b`. An int to a negative power is a float, so the exponent's sign is a guard."""
    if a.is_float() or b.is_float():
        return a.float_pow(b)
    is_natural = b.ge(b.wrap_int(0))
    # In `2 ** -n` only n == 0 gives an int, which 1.0 stands for.
    is_reciprocal = not a.shape_env.known(is_natural.expr) and a.is_nonnegative(b.neg().expr)
    return a.pow_by_natural(b) if not is_reciprocal and is_natural.bool_() else a.float_pow(b)


def _comparison(name: str, a: NumberNode, b: NumberNode) -> NumberNode:
    return a.compare(name, b)


def _round(number: NumberNode, ndigits: Any = None) -> Any:
    """Rounds an int to tens, hundreds and so on, with ties to even."""
    number = number.pos()
    if ndigits is None or (digits := operator.index(ndigits)) >= 0:
        return number
    unit = 10**-digits
    units, rest = divmod(wrap_node(number) + unit // 2, unit)
    return to_node(number, (units - (rest == 0) * (units % 2)) * unit)


def _binary(original: Any, compute: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(self.node, NumberNode) or not isinstance(other, _NUMBERS):
            return NotImplemented if original is None else original(self, other)
        if not isinstance(other, SYMBOLIC_TYPES) and type(other) is not bool:
            other = float(other) if isinstance(other, float) else int(other)  # such as an IntEnum
        node = to_node(self.node, other)
        if not isinstance(node, NumberNode):
            if getattr(node, "shape_env", None) is not self.node.shape_env:
                return NotImplemented if original is None else original(self, other)
            node = self.node.of(node.expr)
        result = compute(node, self.node) if reflected else compute(self.node, node)
        return tuple(map(wrap_node, result)) if isinstance(result, tuple) else wrap_node(result)

    return method


def _unary(original: Any, compute: Callable[..., NumberNode]) -> Callable[..., Any]:
    def method(self: Any, *args: Any) -> Any:
        if isinstance(self.node, NumberNode):
            return wrap_node(compute(self.node, *args))
        if original is None:
            raise TypeError(f"bad operand type: {type(self).__name__!r}")
        return original(self, *args)

    return method


def _array_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """Applies a ufunc to a symbol. As an object, `np.ceil` would give an int and `np.maximum` drop a NaN."""
    is_traced = isinstance(self.node, NumberNode)
    version = ARITHMETIC.get(ufunc) if is_traced and method == "__call__" else None
    if version and (result := version(*inputs, **kwargs)) is not NotImplemented:
        return result

    def operand(x: Any) -> Any:
        if type(x) not in SYMBOLIC_TYPES:
            return x
        return x.node.pytype(x) if is_traced and ufunc not in _OPERATOR_UFUNCS else np.array(x, dtype=object)

    return getattr(ufunc, method)(*map(operand, inputs), **kwargs)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": NumberNode.add,
    "sub": NumberNode.sub,
    "mul": NumberNode.mul,
    "truediv": NumberNode.float_truediv,
    "floordiv": NumberNode.int_floordiv,
    "mod": NumberNode.mod,
    "divmod": lambda a, b: (a.int_floordiv(b), a.mod(b)),
    "pow": _power,
    "lshift": NumberNode.lshift,
    "rshift": NumberNode.rshift,
    "and": NumberNode.and_,
    "or": NumberNode.or_,
    "xor": NumberNode.xor,
}
_OF_INTS: dict[str, Callable[..., Any]] = {
    "__invert__": lambda a: a.wrap_int(-1).sub(a),
    "__round__": _round,
}
_OF_BOOLS: dict[str, Callable[..., Any]] = {
    **_OF_INTS,
    **{f"__{name}__": getattr(NumberNode, name) for name in ("neg", "pos", "abs", "floor", "ceil", "trunc")},
}


def _patches() -> list[tuple[type, str, Any]]:
    patches: list[tuple[type, str, Any]] = []

    def add(owner: type, name: str, make: Callable[..., Any], *args: Any) -> None:
        patches.append((owner, name, make(getattr(owner, name, None) if name in dir(owner) else None, *args)))

    for owner in SYMBOLIC_TYPES:
        patches.append((owner, "__array_ufunc__", _array_ufunc))
        patches.append((owner, "__deepcopy__", lambda number, memo: number))
        for name, compute in _OPERATORS.items():
            add(owner, f"__{name}__", _binary, compute)
            add(owner, f"__r{name}__", _binary, compute, True)
        for name in ("eq", "ne", "lt", "le", "gt", "ge"):
            add(owner, f"__{name}__", _binary, functools.partial(_comparison, name))
    for owner, methods in ((torch.SymInt, _OF_INTS), (torch.SymBool, _OF_BOOLS)):
        for name, compute in methods.items():
            add(owner, name, _unary, compute)
    return patches


# Each an owner, a name and a value. Some of the names are new to their owner.
_PATCHES = _patches()


@contextmanager
def python_numbers() -> Iterator[None]:
    """Within this, every operator on a traced number computes what Python's, or NumPy's, does.

    Enter it inside `Tracer.tracing`, whose own `torch.from_numpy` takes only real arrays.
    """
    patches = [*_PATCHES, (torch, "from_numpy", functools.partial(from_numpy, torch.from_numpy))]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patched(*patch))
        yield
