"""Has a trace run TorchScript's translation in place of its interpreter."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import Parameter
from types import MethodType
from typing import Any

import torch
from torch import nn

from fx2onnx.capture.environment.eager import untraced
from fx2onnx.capture.environment.patches import patched
from fx2onnx.capture.environment.script_state import attributes_of, is_native_object, is_scripted
from fx2onnx.capture.environment.snapshot import Snapshot
from fx2onnx.capture.torchscript import runtime
from fx2onnx.capture.torchscript.translation import translate
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.signature import signature_of


def through_its_module(method: Any) -> Callable[..., Any]:
    """A ScriptMethod as the method of a Python module, whose state a trace can follow."""

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, method.name)(*args, **kwargs)

    signature, receiver = signature_of(method), Parameter("self", Parameter.POSITIONAL_ONLY)
    call.__signature__ = signature.replace(parameters=[receiver, *signature.parameters.values()])  # type: ignore[attr-defined]
    return MethodType(call, _module_of(method))


def _module_of(method: Any) -> Any:
    """A Python module for the owner of a ScriptMethod, which knows only the C++ object."""
    return torch.jit._recursive.wrap_cpp_module(method.owner)


class Translations:
    """The translated TorchScript of one export. It is kept across traces, as autograph's rewrites are."""

    def __init__(self) -> None:
        self.has_loops = False  # whether any translation has a loop
        self._functions: dict[Any, Callable[..., Any]] = {}  # by graph, which modules of one type share
        self._module_types: set[str] = set()
        self._modules: dict[int, nn.Module] = {}  # those that are Python for now, by their C++ object

    @property
    def has_any(self) -> bool:
        """Whether the model has called any TorchScript."""
        return bool(self._functions)

    @contextmanager
    def as_python(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Makes each ScriptModule among these a plain module with translated methods, for the block.

        It is the same object, so the modules around it see the change. Its C++ object is left alone.
        """
        with ExitStack() as stack:
            for module in list(filter(is_scripted, modules)):
                key, own = hash(module._c), vars(module)
                if key in self._modules:  # an archive has a Python module for each name of a shared one
                    attributes = vars(self._modules[key])
                else:
                    attributes, self._modules[key] = self._python_attributes(module), module
                    stack.callback(self._modules.pop, key)
                stack.callback(object.__setattr__, module, "__dict__", own)
                object.__setattr__(module, "__dict__", attributes)
            yield

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """Within this, calls by this thread of any ScriptFunction or ScriptMethod run its translation."""
        thread = threading.get_ident()

        def in_place_of(original: Any, run: Callable[..., Any]) -> Callable[..., Any]:
            def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
                owner = getattr(callee, "raw_owner", None)
                is_native = owner is not None and is_native_object(owner._type())
                is_ours = threading.get_ident() == thread and not is_native
                return (run if is_ours else original)(callee, *args, **kwargs)

            return call

        with ExitStack() as stack:
            for kind, run in (
                (torch.jit.ScriptFunction, self._run),
                (torch.ScriptMethod, self._run_detached),
            ):
                stack.enter_context(patched(kind, "__call__", in_place_of(kind.__call__, run)))
            yield

    def _python_attributes(self, module: Any) -> dict[str, Any]:
        self._module_types.add(module._c._type().qualified_name())
        attributes = {"training": False, **vars(module), **attributes_of(module), "_c": module._c}
        for table in ("_parameters", "_buffers", "_modules"):
            attributes[table] = dict(getattr(module, table).items())
        for name in module._c._method_names():
            attributes[name] = MethodType(functools.partial(self._run, module._c._get_method(name)), module)
        # Without the first and with the second, ScriptModule gets and sets attributes as nn.Module does.
        attributes.pop("_actual_script_module", None)
        attributes["_initializing"] = True
        return attributes | {runtime.HAS_OWN_HOOKS: bool(module._forward_hooks or module._forward_pre_hooks)}

    def _run(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the translation of a function, or of a method, whose first argument is then its module."""
        if (graph := callee.graph) not in self._functions:
            with untraced():
                self._functions[graph] = translate(graph, callee.name, self._module_types)
                self.has_loops |= callee.inlined_graph.findNode("prim::Loop") is not None
        if kwargs.pop(runtime.FROM_SCRIPT, False):
            return self._functions[graph](*args)
        owner = args[:1] if isinstance(callee, torch.ScriptMethod) else ()
        bound = signature_of(callee).bind(*args[len(owner) :], **kwargs)
        bound.apply_defaults()
        given = zip(bound.arguments.values(), callee.schema.arguments[len(owner) :], strict=True)
        return self._functions[graph](*owner, *(runtime.converted(value, p.type, p.N) for value, p in given))

    def _run_detached(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a method that was not reached through a module of the model, and so may change no state."""
        with ExitStack() as stack:
            if (module := self._modules.get(hash(method.raw_owner))) is None:
                stack.enter_context(self.as_python((module := _module_of(method)).modules()))
            snapshot = Snapshot([module])
            result = self._run(method, module, *args, **kwargs)
            if snapshot.restore():
                active_tracer().abort(
                    f"The TorchScript method {method.name} changes its module, which is not the model's.",
                    "Make that module a submodule of the model, and call the method through it.",
                )
            return result
