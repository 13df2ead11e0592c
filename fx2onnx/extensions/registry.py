"""The extensions in force. An export keeps those that it started with."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Self

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from torch._ops import OpOverload

from fx2onnx.builder import Builder
from fx2onnx.capture.custom_operators import CustomOperators, resolve_operator
from fx2onnx.core.errors import ExportError, InputError, brief
from fx2onnx.core.op_schemas import overloads_of, writes
from fx2onnx.extensions.symbolics.tracing import Symbolics
from fx2onnx.lowering import Lowering

# torch.onnx translates arithmetic on sizes like any operator. Here sizes are expressions, computed exactly.
_MODULES_OF_SIZE_ARITHMETIC = ("_operator", "math")


@dataclass
class Extensions:
    """The user's lowerings, bodies and passes. An operator has a lowering or a body, whichever came last."""

    lowerings: dict[OpOverload, Lowering] = field(default_factory=dict)
    bodies: dict[OpOverload, Callable[..., Any]] = field(default_factory=dict)
    passes: list[Callable[[ir.Model], Any]] = field(default_factory=list)
    forwards: frozenset[type] = frozenset()  # the `autograd.Function`s whose symbolic is not to be used

    def copy(self) -> Self:
        """A copy that later registrations do not change."""
        return replace(self, lowerings=dict(self.lowerings), bodies=dict(self.bodies), passes=[*self.passes])

    def set_lowering(self, op: OpOverload, lowering: Lowering) -> None:
        """Registers a lowering. Refuses an operator that mutates its arguments."""
        if writes(op):
            raise InputError(
                f"{op} writes to its arguments, which an ONNX node cannot. "
                "Lower the operator that returns its result, or use fx2onnx.extend.trace_through."
            )
        self.bodies.pop(op, None)
        self.lowerings[op] = lowering

    def set_body(self, op: OpOverload, body: Callable[..., Any]) -> None:
        """Registers the PyTorch code to trace in place of an operator."""
        self.lowerings.pop(op, None)
        self.bodies[op] = body

    def operators(self, opset: int) -> CustomOperators:
        """What capture must hand to symbolic functions, keep whole, or trace through."""
        return CustomOperators(Symbolics(opset, self.forwards), self.lowerings.keys(), self.bodies)


def run_user_pass(function: Callable[[ir.Model], Any], g: Builder) -> None:
    """Runs a pass from `add_pass`, which edits the model or returns another."""
    try:
        result = function(g.model)
    except Exception as error:
        what = f"The pass {name_of_function(function)} failed: {type(error).__name__}: {brief(error)}"
        raise ExportError(what) from error
    result = result.model if isinstance(result, ir.passes.PassResult) else result
    g.model = NameFixPass()(result if isinstance(result, ir.Model) else g.model).model


_in_force = ContextVar("extensions", default=Extensions())  # noqa: B039  (shared by the process on purpose)


def in_force() -> Extensions:
    """The extensions that are registered in the current scope."""
    return _in_force.get()


@contextmanager
def scope() -> Iterator[None]:
    """A context at whose end everything registered within it is forgotten."""
    token = _in_force.set(in_force().copy())
    try:
        yield
    finally:
        _in_force.reset(token)


def registered(translations: Mapping[Any, Callable[..., Any]] | None = None) -> Extensions:
    """The extensions for one export: those in force, and over them its `custom_translation_table`."""
    extensions = in_force().copy()
    if translations is not None and not isinstance(translations, Mapping):
        raise InputError("custom_translation_table must be a dict from operators to ONNX Script functions.")
    for key, function in (translations or {}).items():
        from fx2onnx.extensions.translation import lowering_from  # ONNX Script is slow to import

        if not callable(function):
            raise InputError(
                f"custom_translation_table must give one function for {key}, not {brief(function)}."
            )
        if not _is_size_arithmetic(key):
            for op in overloads_of(resolve_operator(key)):
                extensions.set_lowering(op, lowering_from(op, function))
    return extensions


def name_of_function(function: Callable[..., Any]) -> str:
    """The name of a callable, for messages."""
    return getattr(function, "__name__", type(function).__name__)


def _is_size_arithmetic(key: Any) -> bool:
    module = getattr(key, "__module__", None)
    return module in _MODULES_OF_SIZE_ARITHMETIC or (
        module == "torch" and name_of_function(key)[:4] == "sym_"
    )
