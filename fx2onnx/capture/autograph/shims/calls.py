"""Chooses the shim for each call in rewritten code that would otherwise guard on a symbol."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from fx2onnx.capture.autograph.paths.branches import choose
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.loops import trace_loop
from fx2onnx.capture.autograph.paths.paths import active_paths
from fx2onnx.capture.autograph.shims import dicts
from fx2onnx.capture.autograph.shims.arithmetic import bit_length, is_symbolic
from fx2onnx.capture.autograph.shims.builtins import REPLACEMENTS, collection, extreme, sum_
from fx2onnx.capture.autograph.shims.iteration import (
    ITERATORS,
    SymbolicIterable,
    SymbolicIterator,
    Unshared,
    as_symbolic_iterable,
)
from fx2onnx.capture.autograph.shims.splitting import SPLITTING, pieces
from fx2onnx.capture.control_flow.lists import A_LIST, A_TUPLE, DynamicList, TracedList
from fx2onnx.capture.control_flow.record_lists import TracedRecords, dynamic_list_of
from fx2onnx.capture.tracer.numpy_arrays import TracedArray
from fx2onnx.capture.tracer.python_data import legacy_tensor
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.pytree import leaves
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, expr_of

IMPLEMENTS_PYTHON = True  # see `exceptions.implements_python`

# What becomes of a call's result. If it is iterated over, named or passed on, it need not be a tuple.
Use: TypeAlias = Literal["iterated", "kept", ""]

_WALKS_OF_A_MODULE = (nn.Module.children, nn.Module.named_children, nn.Module.modules, nn.Module.parameters)


def callee(site: Site, function: Any, use: Use) -> Any:
    """The function to call in place of `function`: a wrapper that tries its shim, or itself."""
    if active_paths.get(None) is None:
        return function
    replacement = REPLACEMENTS.get(id(function)) or _replacement_of(site, function, use)
    is_adapter = use == "iterated" and _only_passes_items_on(function)
    if replacement is None and not is_adapter:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        is_taken = replacement is not None and (not kwargs or _takes(replacement, args, kwargs))
        result = replacement(*args, **kwargs) if is_taken else NotImplemented  # type: ignore[misc]
        if result is not NotImplemented:
            return _as_used(function, result, use) if type(result) is SymbolicIterable else result
        result = function(*args, **kwargs)
        is_unshared = is_adapter and not any(
            isinstance(arg, Iterator) or (callable(arg) and not isinstance(arg, nn.Module)) for arg in args
        )
        return Unshared(result) if is_unshared and isinstance(result, Iterator) else result

    return call


def zip_of_all(site: Site, function: Any, use: Use, records: Any) -> Any:
    """As `function(*records)`, where `function` is whatever the model's name `zip` refers to."""
    is_varying = function is zip and isinstance(records, TracedRecords)
    return records.transposed() if is_varying else callee(site, function, use)(*records)


def _only_passes_items_on(function: Any) -> bool:
    if type(function) is MethodType:
        return function.__func__ in _WALKS_OF_A_MODULE
    return type(function) is type and (function in ITERATORS or function.__module__ == "itertools")


def _takes(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _as_used(function: Any, elements: SymbolicIterable, use: Use) -> Any:
    is_copy = function is list or function is tuple or function.__name__ == "tolist"
    if function is range or (use == "iterated" and not is_copy):
        return elements
    if function in ITERATORS:
        return SymbolicIterator(elements)
    return _collected(elements, A_LIST if function.__name__ in ("list", "tolist") else A_TUPLE)


def _replacement_of(site: Site, function: Any, use: Use) -> Callable[..., Any] | None:
    kind = type(function)
    if function is min or function is max:
        return functools.partial(extreme, site, function)
    if function is list or function is tuple:
        return functools.partial(collection, site, frozenset([function]))
    if function is sum or function is functools.reduce:
        return functools.partial(sum_ if function is sum else _reduce, site)
    if function is Tensor or kind is type(torch.FloatTensor):
        return functools.partial(
            legacy_tensor, torch.get_default_dtype() if function is Tensor else function.dtype
        )
    if kind is functools._lru_cache_wrapper:
        return functools.partial(_uncached, function)
    if kind not in (BuiltinFunctionType, MethodType, FunctionType):
        return None
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if name == "tolist" and type(owner) is TracedArray:
        owner = owner.traced_tensor
    is_method = isinstance(owner, Tensor)
    if name in SPLITTING and (is_method or function is getattr(torch, name, None)):
        return functools.partial(pieces, site, name, use, *([owner] if is_method else []))
    if name == "bit_length" and is_symbolic(owner):
        return functools.partial(bit_length, owner)
    if name in ("get", "setdefault") and isinstance(owner, dict) and kind is BuiltinFunctionType:
        return functools.partial(dicts.get if name == "get" else dicts.setdefault, site, owner)
    if kind is BuiltinFunctionType and (is_method or (function.__module__ or "").startswith("torch")):
        return functools.partial(_for_both_flags, site, function)
    return None


def _reduce(site: Site, function: Callable[[Any, Any], Any], items: Any, *initial: Any) -> Any:
    if (elements := as_symbolic_iterable(items)) is None:
        return NotImplemented
    if not initial:
        shape_env = active_tracer().shape_env
        is_empty = expr_of(shape_env.unwrap(elements.length == 0))
        shape_env.raises_if(is_empty, TypeError, "reduce() of empty iterable with no initial value")
    skipped, total = (0, initial[0]) if initial else (1, elements.at(0))

    def iteration(index: Any) -> bool:
        nonlocal total
        total = function(total, elements.at(index + skipped))
        return True

    trace_loop(site, elements.length - skipped, True, iteration, [iteration])
    return total


def _for_both_flags(site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Traces a call for each value of a symbolic bool, since an option like `is_causal` takes no symbol."""
    flag = next((arg for arg in (*args, *kwargs.values()) if type(arg) is torch.SymBool), None)
    if flag is None:
        return NotImplemented

    def call(truth_value: bool) -> Any:
        chosen = {name: truth_value if arg is flag else arg for name, arg in kwargs.items()}
        return callee(site, function, "")(*(truth_value if arg is flag else arg for arg in args), **chosen)

    return choose(site, flag, lambda: call(True), lambda: call(False))


def _uncached(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Bypasses an `lru_cache` for symbolic arguments, which cannot be hashed."""
    has_symbols = any(
        type(leaf) in SYMBOLIC_TYPES or dicts.is_symbolic_key(leaf) for _, leaf in leaves((args, kwargs))
    )
    return function.__wrapped__(*args, **kwargs) if has_symbols else NotImplemented


def _collected(elements: SymbolicIterable, kinds: frozenset[type]) -> DynamicList:
    items = dynamic_list_of(active_tracer(), [], elements.at(0))
    items.kinds = kinds
    items.append_each(elements.length, elements.at)
    if isinstance(items, TracedList):
        items.node.meta["length"] = elements.length
    return items
