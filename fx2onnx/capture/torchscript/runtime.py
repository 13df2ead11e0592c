"""What translated code calls, as `script`. It also runs outside a trace, on real tensors."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx2onnx.capture.control_flow.lists import DynamicList
from fx2onnx.capture.environment.script_state import ScriptInstance
from fx2onnx.capture.tracer.constants import is_constant
from fx2onnx.capture.tracer.scalars import DTYPE_OF_KIND, NUMBER_TYPES, number_type_of
from fx2onnx.capture.tracer.tensors import Traced
from fx2onnx.capture.tracer.tracer import active_tracer

aten = torch.ops.aten

FROM_SCRIPT = "_is_called_from_script"  # a keyword of translated methods
HAS_OWN_HOOKS = "_has_own_hooks"  # an attribute of translated modules

_PYTHON_TYPES: dict[str, Any] = {
    "AnyType": object,
    "NoneType": type(None),
    "TensorType": Tensor,
    "StringType": str,
    "DeviceObjType": torch.device,
    "NumberType": NUMBER_TYPES,
    "AnyListType": list,
    "AnyTupleType": tuple,
}
_NUMBERS = {"BoolType": bool, "IntType": int, "FloatType": float}


def refuse(what: str) -> NoReturn:
    """Ends the trace at something that has no translation."""
    active_tracer().abort(
        f"The TorchScript code uses {what}, which cannot be exported.",
        "Export the model as it was before scripting or tracing, or script it without that.",
    )


def call(owner: Any, name: str, *args: Any) -> Any:
    """Calls a method. `forward` is called through its module, so that the trace knows where it is."""
    if isinstance(owner, ScriptInstance):
        refuse(f"the method {name} of an interface")
    if not isinstance(owner, nn.Module):
        return getattr(owner, name)(*args)
    # The compiler has put the module's own hooks into the caller's graph.
    method = owner if name == "forward" and not getattr(owner, HAS_OWN_HOOKS) else getattr(owner, name)
    return method(*args, **{FROM_SCRIPT: True})


# Dtypes, which are ints in TorchScript


@functools.cache
def code_of(constant: torch.dtype | torch.layout | torch.memory_format) -> int:
    """The int that stands for a dtype, a layout or a memory format."""
    graph: Any = torch._C.Graph()
    return graph.insertConstant(constant).toIValue()


@functools.cache
def dtype_of(code: int | None) -> torch.dtype | None:
    """The dtype that an int stands for."""
    dtypes = (value for value in vars(torch).values() if isinstance(value, torch.dtype))
    return None if code is None else next(dtype for dtype in dtypes if code_of(dtype) == code)


# Numbers, converted without a guard


def integer(value: Any) -> Any:
    """As `int(value)`."""
    number = value.item() if isinstance(value, Tensor) else value
    return math.trunc(number) if number_type_of(number) is float else number + 0


def real(value: Any) -> Any:
    """As `float(value)`."""
    number = value.item() if isinstance(value, Tensor) else value
    return number if number_type_of(number) is float else torch.sym_float(number + 0)


def truth(value: Any) -> Any:
    """As `bool(value)`."""
    if isinstance(value, Tensor):
        return (value if value.dtype == torch.bool else value != 0).item()
    return value != 0


def floor_divide(a: Any, b: Any) -> Any:
    """TorchScript's `a // b`. It rounds a quotient of floats first, so `1 // 0.1` is 10, and not 9."""
    return real(math.floor(a / b)) if float in map(number_type_of, (a, b)) else a // b


def range_length(start: Any, stop: Any, step: Any) -> Any:
    """As `len(range(start, stop, step))`."""
    return torch.sym_max(-((start - stop) // step), 0)


def boxed(number: Any) -> Tensor:
    """A number as a 0-d tensor of its own precision."""
    return aten.scalar_tensor.default(number, dtype=DTYPE_OF_KIND[number_type_of(number)])


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a // b if statically_known_true(a >= 0) and statically_known_true(b >= 0) else None


def _quotient(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    return (
        {"floor": operator.floordiv, "trunc": _truncated_quotient}[rounding_mode](a, b)
        if rounding_mode
        else None
    )


# Each gives what the operator would for ints, or None.
SIZE_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "aten::add": lambda a, b, alpha=1: a + b * alpha,
    "aten::sub": lambda a, b, alpha=1: a - b * alpha,
    "aten::rsub": lambda a, b, alpha=1: b - a * alpha,
    "aten::mul": operator.mul,
    "aten::neg": operator.neg,
    "aten::floor_divide": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::div": _quotient,
}


def arithmetic(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """Calls an operator of `SIZE_ARITHMETIC`.

    `torch.jit.trace` records arithmetic on sizes as operators on 0-d tensors. That is done on the sizes here,
    so that the result is still an expression of them, and not a number that depends on data.
    """
    if any(map(_is_boxed_size, args)) and all(map(_is_known_int, args)) and "out" not in kwargs:
        numbers = (arg.item() if isinstance(arg, Tensor) else arg for arg in args)
        result = SIZE_ARITHMETIC[op._schema.name](*numbers, **kwargs)
        if result is not None and number_type_of(result) is int:
            return boxed(result)
    return op(*args, **kwargs)


def _is_boxed_size(x: Any) -> bool:
    if type(x) is not Traced or x.ndim or x.dtype != torch.int64:
        return False
    node = x.tracer.argument(x)
    return node.target is aten.scalar_tensor.default and not is_constant(node)


def _is_known_int(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return type(x) in (int, torch.SymInt)
    return _is_boxed_size(x) or (
        not x.ndim and x.dtype == torch.int64 and is_constant(active_tracer().argument(x))
    )


# Types


def is_instance(value: Any, *kinds: Any) -> bool:
    """Whether the value has one of these TorchScript types."""
    return any(_has_type(value, kind) for kind in kinds)


def _has_type(value: Any, kind: Any) -> bool:
    name, inner = kind.kind(), kind.containedTypes()
    if name in _PYTHON_TYPES:
        return isinstance(value, _PYTHON_TYPES[name])
    if name in _NUMBERS:
        return isinstance(value, NUMBER_TYPES) and number_type_of(value) is _NUMBERS[name]
    if name in ("OptionalType", "UnionType"):
        return is_instance(value, *inner) or (name == "OptionalType" and value is None)
    if name == "TupleType":
        return isinstance(value, tuple) and len(value) == len(inner) and all(map(_has_type, value, inner))
    if name in ("ListType", "DictType") and not isinstance(value, list if name == "ListType" else dict):
        return False
    if name == "ListType" and (isinstance(value, DynamicList) or value):
        return _has_type(value.at(0) if isinstance(value, DynamicList) else value[0], inner[0])
    if name == "DictType" and value:
        return all(map(_has_type, next(iter(value.items())), inner))
    refuse(
        f"isinstance with the type {kind}"
        + (" on an empty container" if name.startswith(("List", "Dict")) else "")
    )


def converted(value: Any, kind: Any, length: int | None = None) -> Any:
    """A Python value as TorchScript receives it for a parameter of this type. Containers are copied.

    A list type with a `length` also takes one item, to be repeated.
    """
    name, inner = kind.kind(), kind.containedTypes()
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return code_of(value)
    if isinstance(value, DynamicList):
        return value.as_a(frozenset([list]))
    if name == "OptionalType":
        return None if value is None else converted(value, inner[0], length)
    if name in _NUMBERS:
        return {"BoolType": truth, "IntType": integer, "FloatType": real}[name](value)
    if name == "ListType":
        items = [value] * length if length and isinstance(value, NUMBER_TYPES) else value
        return [converted(item, inner[0]) for item in items]
    if name == "TupleType":
        items = [converted(item, of_item) for item, of_item in zip(value, inner, strict=True)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if name == "DictType":
        return {key: converted(item, inner[1]) for key, item in value.items()}
    if name == "DeviceObjType":
        return torch.device(value)
    is_instance_of_a_class = name == "ClassType" and not isinstance(value, (nn.Module, torch.ScriptObject))
    return copy.copy(value) if is_instance_of_a_class else value
