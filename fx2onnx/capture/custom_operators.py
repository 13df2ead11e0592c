"""What the user asked of some operators: to be kept whole for their own lowering, or to be traced through."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch._library.custom_ops import CustomOpDef, _maybe_get_opdef
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

from fx2onnx.capture.function_mode import Overrides
from fx2onnx.capture.tracer.dispatch import dispatch, has_complex
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import InputError, brief


class Translator(Protocol):
    """Records ONNX nodes of the user's in place of some calls. Capture knows nothing of what they are."""

    def following(self, tracer: Tracer) -> AbstractContextManager[None]:
        """A context in which it takes the calls of `autograd.Function`s that are its own."""

    def dispatch(self, tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An operator's results, or NotImplemented."""


@dataclass(frozen=True)
class CustomOperators:
    """The symbolic functions, the operators to record whole, and the bodies to trace through."""

    symbolics: Translator
    kept_whole: Collection[OpOverload] = ()
    bodies: Mapping[OpOverload, Callable[..., Any]] = field(default_factory=dict)

    def dispatch(self, tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """As `dispatch`, but an operator that is kept whole is recorded without being decomposed."""
        if op in self.kept_whole and not has_complex(args, kwargs):
            return tracer.record(op, args, kwargs)
        return dispatch(tracer, op, args, kwargs)

    def dispatch_from_model(
        self, tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """As `dispatch`, but a symbolic goes first. None applies to the steps of a decomposition."""
        is_open = not tracer.decomposing and op not in self.kept_whole
        result = self.symbolics.dispatch(tracer, op, args, kwargs) if is_open else NotImplemented
        return self.dispatch(tracer, op, args, kwargs) if result is NotImplemented else result

    def traced_through(self, tracer: Tracer) -> AbstractContextManager[Any]:
        """A context in which each operator that has a body here is replaced by that body."""
        return _TracingThrough(tracer, self.bodies) if self.bodies else nullcontext()


class _TracingThrough(TorchFunctionMode):
    """Calls a body before anything is dispatched, so that it is traced just as the model's own code is."""

    def __init__(self, tracer: Tracer, bodies: Mapping[OpOverload, Callable[..., Any]]) -> None:
        super().__init__()
        self._tracer, self._bodies = tracer, bodies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = func, kwargs or {}
        if isinstance(func, OpOverloadPacket) and any(op.overloadpacket is func for op in self._bodies):
            op = getattr(func, torch._C._jit_resolve_packet(func._qualified_op_name, *args, **kwargs))
        if op not in self._bodies:
            return func(*args, **kwargs)
        with self, Overrides(self._tracer):
            return self._bodies[op](*args, **kwargs)


def resolve_operator(given: Any) -> OpOverload | OpOverloadPacket:
    """The operator that the user means, who may hold what `torch.library.custom_op` returned."""
    operator = given._opoverload if isinstance(given, CustomOpDef) else given
    if not isinstance(operator, (OpOverload, OpOverloadPacket)):
        raise InputError(
            f"{brief(repr(given))} is no operator. Give one such as torch.ops.aten.gelu.default, "
            "or a function made by torch.library.custom_op."
        )
    return operator


def body_of(op: OpOverload) -> Callable[..., Any] | None:
    """The function that `torch.library.custom_op` was applied to."""
    definition = _maybe_get_opdef(op)
    return None if definition is None else definition._init_fn
