"""Overrides of torch functions that would specialize a number before any operator is dispatched."""

import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode

from fx2onnx.capture.control_flow.higher_order import trace_higher_order
from fx2onnx.capture.control_flow.list_functions import JOINS
from fx2onnx.capture.control_flow.lists import TracedList
from fx2onnx.capture.environment.monitoring import suspended
from fx2onnx.capture.sparse import SPARSE_FUNCTIONS, sparse_call
from fx2onnx.capture.tracer import functionalize, scalars, subscripts, tensor_queries
from fx2onnx.capture.tracer.batching import BATCHED_JOINS, join_batched
from fx2onnx.capture.tracer.constants import is_constant, value_of
from fx2onnx.capture.tracer.numpy_arrays import TracedArray
from fx2onnx.capture.tracer.python_data import legacy_tensor, tensor_of
from fx2onnx.capture.tracer.tensors import Traced, mark_may_alias
from fx2onnx.capture.tracer.tracer import PLAIN_TENSORS, Tracer, is_plain_tensor
from fx2onnx.core.symbolic import expr_of, is_static

aten = torch.ops.aten
Function = Callable[..., Any]

# Each takes the tracer and the call's arguments. NotImplemented lets the function run as usual.
_OVERRIDES: dict[Any, Function] = {}
_WRITTEN_IN_C = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)


class Overrides(TorchFunctionMode):
    """The function mode that applies the overrides, and traces higher-order operators."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if type(func) in _WRITTEN_IN_C and all(kind in PLAIN_TENSORS for kind in types):
            with suspended():  # C++ evaluates many guards, and runs none of the model's code
                return self._call(func, args, kwargs or {})
        return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in SPARSE_FUNCTIONS and (result := sparse_call(func, args, kwargs)) is not NotImplemented:
            return result
        if override := _OVERRIDES.get(func):
            if (result := override(self._tracer, *args, **kwargs)) is not NotImplemented:
                return result
        elif isinstance(func, HigherOrderOperator):
            with self:
                return trace_higher_order(func, args, kwargs)
        return func(*args, **kwargs)


def overrides(*functions: Any) -> Callable[[Function], Function]:
    """Registers an override of these functions. It takes the tracer, and then the call's arguments."""

    def register(override: Function) -> Function:
        _OVERRIDES.update(dict.fromkeys(functions, override))
        return override

    return register


def with_overrides_inside(function: Function, tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """Runs one of torch's Python functions. Ordinarily, the calls that it makes are not overridden."""
    if not hasattr(torch.overrides, "redispatch_function"):
        return NotImplemented
    with Overrides(tracer):
        return torch.overrides.redispatch_function(function, (), args, kwargs)


# Tensors from Python data


@overrides(torch.tensor)
def _tensor(
    tracer: Tracer, data: Any, *, dtype: Any = None, requires_grad: bool = False, **placement: Any
) -> Tensor:
    """As `torch.tensor`, without the device: on the meta device the data would be lost."""
    return _leaf(tracer, tensor_of(data, dtype), requires_grad)


def _leaf(tracer: Tracer, x: Tensor, requires_grad: bool) -> Tensor:
    """The tensor without its autograd history, as one made from data has none."""
    x = x.detach() if tracer.has_autograd else x
    return x.requires_grad_() if requires_grad else x


@overrides(torch.as_tensor, torch.asarray)
def _as_tensor(tracer: Tracer, data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
    copy, requires_grad = bool(options.get("copy")), options.get("requires_grad")
    if isinstance(data, np.ndarray) and not copy:
        with tracer.reentered():
            data = torch.from_numpy(data)
    if not isinstance(data, Tensor):
        return _leaf(tracer, tensor_of(data, dtype), bool(requires_grad))
    result = data.to(dtype or data.dtype, copy=copy)
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()


@overrides(Tensor.new)
def _new(tracer: Tracer, like: Tensor, *args: Any, **placement: Any) -> Any:
    return legacy_tensor(like.dtype, *args)


@overrides(Tensor.new_tensor)
def _new_tensor(tracer: Tracer, like: Tensor, data: Any, dtype: Any = None, **options: Any) -> Tensor:
    return _tensor(tracer, data, dtype=dtype or like.dtype, **options)


# Python data from tensors


@overrides(Tensor.tolist)
def _tolist(tracer: Tracer, x: Tensor) -> Any:
    if is_constant(node := tracer.argument(x)):
        return value_of(node).tolist()
    return [_tolist(tracer, row) for row in x] if x.ndim else x.item()


@overrides(Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)
def _truth(tracer: Tracer, input: Tensor) -> Any:
    """As `bool(input)`. Under autograd and torch.func, ATen would decompose it and guard on the value."""
    if not tracer.has_autograd and is_plain_tensor(input):
        return NotImplemented
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(input)
    return bool((input != 0).item()) if is_wrapped or is_plain_tensor(input) else NotImplemented


def _as_number(convert: Function, tracer: Tracer, x: Tensor) -> Any:
    """As `float(x)` and its kin, which would take a dynamic size for more than 1."""
    is_dynamic = isinstance(x, Traced) and not is_static(*x.storage_view.type.shape)
    return convert(x.item()) if is_dynamic else NotImplemented


for _convert in (float, int, operator.index):
    overrides(getattr(Tensor, f"__{_convert.__name__}__"))(functools.partial(_as_number, _convert))


@overrides(Tensor.numpy)
def _numpy(tracer: Tracer, x: Tensor, force: bool = False) -> Any:
    if not is_constant(node := tracer.argument(x)):
        return TracedArray(x.detach())
    real = value_of(node)
    with torch.utils._python_dispatch._disable_current_modes():
        array = real.resolve_conj().numpy()
    array.flags.writeable = False  # it may be a weight's own memory
    tracer.numpy.lend(tracer.traced(x).storage_view.storage, array)
    return array


@overrides(Tensor.__array__)
def _array(tracer: Tracer, x: Tensor, dtype: Any = None) -> np.ndarray:
    return np.asarray(_numpy(tracer, x), dtype)


@overrides(Tensor.__repr__, Tensor.__format__)
def _text(tracer: Tracer, x: Tensor, *args: Any, **kwargs: Any) -> str:
    return repr(tracer.traced(x)) if is_plain_tensor(x) and not x.is_quantized else f"Traced({x.dtype})"


overrides(torch.equal, Tensor.equal)(lambda tracer, input, other: scalars.equal(tracer, input, other))


@overrides(torch.allclose, Tensor.allclose)
def _allclose(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


@overrides(torch._assert)
def _assert(tracer: Tracer, condition: Any, message: str) -> Any:
    """Like `assert`, this exports the path that does not raise."""
    if not isinstance(condition, (Tensor, torch.SymBool)):
        return NotImplemented
    truth = scalars.truth_of(tracer, condition) if isinstance(condition, Tensor) else condition
    tracer.shape_env.may_raise(~expr_of(tracer.shape_env.unwrap(truth)), AssertionError)
    if isinstance(condition, torch.SymBool):
        tracer.shape_env.guard_handler.runtime_assert(condition.node.expr)  # type: ignore[attr-defined]
    return None


# Indexing


overrides(Tensor.__getitem__)(lambda tracer, *args: subscripts.getitem(*args))
overrides(Tensor.__setitem__)(lambda tracer, *args: subscripts.setitem(*args))


# Storage


@overrides(Tensor.contiguous)
def _contiguous(
    tracer: Tracer, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """As `x.contiguous()`. The operator's inference is cached by type, where the method's guards are not."""
    if not is_plain_tensor(x):
        return NotImplemented
    view = tracer.traced(x).storage_view
    if memory_format == torch.contiguous_format and view.type.is_contiguous and view.storage.is_layout_known:
        return x
    if tracer.has_autograd:  # which does not see what is recorded directly
        return NotImplemented
    return tracer.record(aten.contiguous.default, (x,), {"memory_format": memory_format})


@overrides(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(tracer: Tracer, x: Tensor, data: Tensor) -> None:
    if x is data:  # as in `module.to(dtype)`, for the dtype that it has
        return
    old, new = (tracer.traced(tensor).storage_view.type for tensor in (x, data))
    if type(x) is not type(data) and (old.dtype, old.shape) == (new.dtype, new.shape):
        functionalize.write(tracer, x, data)
        mark_may_alias(tracer.traced(x).storage_view.storage, tracer.traced(data).storage_view.storage)
    else:
        functionalize.rebind(tracer, x, data)


@overrides(Tensor.data.__get__)  # type: ignore[attr-defined]
def _get_data(tracer: Tracer, x: Tensor) -> Tensor:
    return x.detach()


@overrides(Tensor.storage_offset)
def _storage_offset(tracer: Tracer, x: Tensor) -> Any:
    is_plain = type(x) in PLAIN_TENSORS and not x.is_quantized
    return functionalize.storage_offset(tracer, x) if is_plain else NotImplemented


_OVERRIDES.update(tensor_queries.QUERIES)


@overrides(Tensor.__deepcopy__)
def _deepcopy(tracer: Tracer, x: Tensor, memo: Any) -> Tensor:
    return x.clone()


# Lists of varying length


def _joining(function: Any, tracer: Tracer, tensors: Any, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    if out is not None:
        return NotImplemented
    if not isinstance(tensors, TracedList):
        return (
            join_batched(function, tensors, *args, **kwargs) if function in BATCHED_JOINS else NotImplemented
        )
    is_empty = expr_of(tracer.shape_env.unwrap(tensors.length() == 0))
    tracer.shape_env.raises_if(
        is_empty, _error_for_no_tensors(function), "expected a non-empty list of tensors"
    )
    return JOINS[function](tensors, *args, **kwargs)


@functools.cache
def _error_for_no_tensors(function: Function) -> type[Exception]:
    """The exception class for an empty list, which differs between functions and torch versions."""
    try:
        with torch.utils._python_dispatch._disable_current_modes():
            function([])
    except Exception as error:
        return type(error)
    return RuntimeError


_OVERRIDES.update({function: functools.partial(_joining, function) for function in JOINS})


@overrides(torch.split, Tensor.split)
def _split(tracer: Tracer, x: Tensor, sizes: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Counts a list of varying length, which has the caller rewritten so that it need not be counted."""
    is_varying = isinstance(sizes, TracedList)
    return x.split([sizes[n] for n in range(len(sizes))], *args, **kwargs) if is_varying else NotImplemented
