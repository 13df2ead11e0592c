"""Where symbolic functions come from: an `autograd.Function`, or torch's registry for operators."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd.function import Function, FunctionMeta
from torch.onnx._internal.torchscript_exporter import registration
from torch.onnx._internal.torchscript_exporter._globals import GLOBALS

from fx2onnx.capture.environment.patches import patched
from fx2onnx.core.pytree import flattened

# Under this name, a symbolic stands for every Function that has none of its own.
_ANY_FUNCTION = "prim::PythonOp"

_is_intercepting: ContextVar[bool] = ContextVar("is_intercepting", default=True)


class Application(NamedTuple):
    """One call of `apply` on a Function that has a symbolic."""

    function: type[Function]
    symbolic: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    forward: Callable[[], Any]  # goes on as torch would have

    @property
    def name(self) -> str:
        """The symbolic's name, for messages."""
        return f"{self.function.__name__}.symbolic"

    def apply_to(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """What `forward` gives for other arguments. No Function within it is intercepted."""
        with _not_intercepting():
            # Not `function.apply`, which a subclass may have given other parameters.
            return vars(Function)["apply"].__get__(None, self.function)(*args, **kwargs)


Handler: TypeAlias = Callable[[Application], Any]


def registered_symbolics(opset: int) -> dict[str, Callable[..., Any]]:
    """What `register_custom_op_symbolic` was given for this opset, by the operator's name.

    Those that torchvision registers on import are left out: they are approximate, and our lowerings are not.
    """
    found = {}
    for name, group in registration.registry._registry.items():
        overrides = group._functions._overrides
        for version in sorted(overrides) if overrides else ():
            module = getattr(overrides[version], "__module__", None) or ""
            if version <= opset and not module.startswith("torchvision."):
                found[name] = overrides[version]
    return found


@contextmanager
def intercepting_functions(
    handle: Handler, opset: int, is_exempt: Callable[[type[Function]], bool]
) -> Iterator[None]:
    """Has `handle` called in place of `forward`, for this thread's Functions that have a symbolic.

    Libraries keep `apply` under other names, so it cannot be patched. It looks `forward` up on each call.
    """
    thread, common = threading.get_ident(), registered_symbolics(opset).get(_ANY_FUNCTION)

    def attribute_of(function: Any, name: str) -> Any:
        found = type.__getattribute__(function, name)
        if name != "forward" or threading.get_ident() != thread or not _is_intercepting.get():
            return found
        symbolic = getattr(function, "symbolic", None) or (common and _as_python_op(common, function))
        return (
            _intercepted(function, found, symbolic, handle) if symbolic and not is_exempt(function) else found
        )

    # Helpers and libraries read the opset from torch's global.
    with (
        patched(FunctionMeta, "__getattribute__", attribute_of),
        patched(GLOBALS, "export_onnx_opset_version", opset),
    ):
        yield


def _intercepted(function: Any, forward: Any, symbolic: Callable[..., Any], handle: Handler) -> Any:
    takes_context = function.setup_context is Function.setup_context

    @functools.wraps(forward)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if takes_context and not (args and type(args[0]) is function._backward_cls):
            return forward(*args, **kwargs)  # called directly, and not by `apply`

        def go_on() -> Any:
            with _not_intercepting():
                return forward(*args, **kwargs)

        return handle(Application(function, symbolic, args[1:] if takes_context else args, kwargs, go_on))

    return intercepted


def _as_python_op(symbolic: Callable[..., Any], function: type[Function]) -> Callable[..., Any]:
    """The symbolic for all Functions, which takes their tensors only, and their names as keywords."""

    def for_function(g: Any, *args: Any) -> Any:
        values = (arg for arg in flattened(args) if isinstance(arg, torch._C.Value))
        return symbolic(g, *values, name=function.__name__, module=function.__module__, inplace=0)

    return for_function


@contextmanager
def _not_intercepting() -> Iterator[None]:
    token = _is_intercepting.set(False)
    try:
        yield
    finally:
        _is_intercepting.reset(token)
