"""Traces PyTorch's decomposition of one node, for the interpreter to run in its place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch import fx
from torch._ops import OpOverload

from fx2onnx.capture.environment.locations import Locator
from fx2onnx.capture.environment.patches import quiet_meta_functions
from fx2onnx.capture.environment.signals import Abort
from fx2onnx.capture.shapes.inference import Inference, call_key, sizes_in
from fx2onnx.capture.shapes.meta_guards import GuardSensitivity, MetaGuardHandler
from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from fx2onnx.capture.tracer.torch_decompositions import decompositions_of
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import Refusal, brief
from fx2onnx.core.pytree import map_nested
from fx2onnx.core.symbolic import NeedsStaticSize
from fx2onnx.core.types import TensorType


@dataclass(frozen=True)
class Decomposition:
    """The traced decomposition of one node."""

    graph: fx.Graph  # takes the node's tensor arguments, in order
    function: Callable[..., Any]
    assumptions: tuple[Boolean, ...]  # the graph is right only where these hold


class _NoSpecialization(MetaGuardHandler):
    """Refuses to specialize a size, since the model has been traced already."""

    def guard_int(self, expr: sympy.Expr) -> Any:
        raise NeedsStaticSize(expr)


class Decomposer:
    """Traces PyTorch's decompositions, cached by operator and argument types."""

    def __init__(self, shape_env: TracingShapeEnv, infer: Inference, dispatch: Callable[..., Any]) -> None:
        self._shape_env, self._infer, self._dispatch = shape_env, infer, dispatch
        self._known: dict[tuple[Any, ...], Decomposition] = {}

    def __call__(self, node: fx.Node) -> Decomposition | None:
        """The node's decomposition, or None. Raises `Refusal` if torch's fails for these arguments."""
        op = node.target
        if not isinstance(op, OpOverload):
            return None
        args = map_nested(_type_of, node.args)
        kwargs = {name: map_nested(_type_of, arg) for name, arg in node.kwargs.items()}
        key = call_key(self._shape_env, op, args, kwargs)
        refusals: list[Refusal] = []
        for function in () if key in self._known else decompositions_of(op):
            try:
                with (
                    quiet_meta_functions(),
                    self._shape_env.handling_guards(_NoSpecialization(self._shape_env)),
                ):
                    self._known[key] = self._explore(op, function, args, kwargs)
                break
            except Refusal as refusal:
                refusals.append(refusal)
        if refusals and key not in self._known:
            raise refusals[0]
        return self._known.get(key)

    def _explore(
        self, op: OpOverload, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Decomposition:
        sizes = sizes_in((args, tuple(kwargs.values())))
        try:
            sensitivity = GuardSensitivity(
                self._shape_env, lambda: self._trace(op, function, args, kwargs), sizes
            )
        except Refusal:
            raise
        except Exception as error:
            if sizes and needs_static_sizes(error):
                raise NeedsStaticSize(sympy.Tuple(*sizes)) from None
            raise Refusal(f"PyTorch cannot decompose it here ({brief(error)[:120]}).") from error
        graph = sensitivity.result
        key = _structural_key(graph)
        sensitive = [
            condition for condition, other in sensitivity.alternatives() if _structural_key(other) != key
        ]
        return Decomposition(
            graph, function, tuple(dict.fromkeys([*sensitivity.handler.assumptions, *sensitive]))
        )

    def _trace(
        self, op: OpOverload, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> fx.Graph:
        tracer = Tracer(self._shape_env, self._infer, Locator({}), self._dispatch)

        def proxy_for(arg: Any) -> Any:
            if isinstance(arg, tuple):
                return [proxy_for(item) for item in arg]
            if isinstance(arg, TensorType):
                return tracer.results(tracer.placeholder("x", arg))
            return self._shape_env.wrap(arg)

        try:
            with tracer.tracing(), torch._C.DisableTorchFunction():
                result = function(*proxy_for(args), **{name: proxy_for(arg) for name, arg in kwargs.items()})
                if result is NotImplemented:
                    raise NotImplementedError("not for these arguments")
                tracer.graph.output(map_nested(tracer.argument, result))
        except Abort as abort:
            raise Refusal(abort.problem.what) from None
        return tracer.graph


def needs_static_sizes(error: Exception) -> bool:
    """Whether C++ failed by reading a symbolic size as an int. Only the message tells; a test pins it."""
    return "symbolic sizes" in str(error)


def _type_of(arg: Any) -> Any:
    """An argument's type without its layout, which no result depends on, so that more calls share a key."""
    if not isinstance(arg, fx.Node):
        return arg
    return TensorType.contiguous(arg.meta["type"].dtype, arg.meta["type"].shape)


def _structural_key(graph: fx.Graph) -> list[Any]:
    return [(node.target, str(node.args), str(node.kwargs)) for node in graph.nodes]
