"""Logs which call each node came from, and what the modules returned.

A plain export keeps no call log, and pays nothing for it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch._ops import OpOverload

from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.capture.provenance.definitions import logging_definitions
from fx2onnx.capture.shapes.input_sizes import InputSizes
from fx2onnx.capture.tracer.dispatch import decompositions_for
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.fx_graph import last_node, nodes_after
from fx2onnx.core.op_schemas import bind
from fx2onnx.core.pytree import Path, flattened, leaves, map_nested


@dataclass(frozen=True, eq=False)
class OperatorCall:
    """An operator as the model called it. Each node that it led to has it in `meta["call"]`."""

    op: OpOverload
    arguments: dict[str, Any]  # by the schema's names, with nodes in place of tensors
    results: tuple[Any, ...]
    our_decomposition: (
        Callable[..., Any] | None
    )  # our definition of the operator, if that was traced in its place


@dataclass(frozen=True)
class ModuleOutput:
    """The tensors that one call of a module returned."""

    module: str
    tensors: dict[Path, fx.Node]


class CallLog:
    """The calls and module outputs of the latest trace, also if that failed."""

    tracer: Tracer
    sizes: InputSizes
    module_state: ModuleState

    def __init__(self, is_watched: Callable[[str], bool] = lambda module: False) -> None:
        self._is_watched = is_watched
        self._is_in_a_call = False
        self.module_outputs: list[ModuleOutput] = []

    @contextmanager
    def following(self, tracer: Tracer, sizes: InputSizes, module_state: ModuleState) -> Iterator[None]:
        """Within this, the log is of a new trace by `tracer`."""
        self.tracer, self.sizes, self.module_state, self.module_outputs = tracer, sizes, module_state, []
        with hooking_outputs(module_state, self._is_watched, self._log_output):
            yield

    def logging(self, dispatch: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a dispatch function so that it logs each outermost call."""
        return functools.partial(self._log_call, logging_definitions(dispatch))

    def _log_call(
        self, dispatch: Any, tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if self._is_in_a_call:
            return dispatch(tracer, op, args, kwargs)
        graph = tracer.graph
        last = last_node(graph)
        arguments = {name: map_nested(self._peek, arg) for name, arg in bind(op, args, kwargs).items()}
        self._is_in_a_call = True
        try:
            result = dispatch(tracer, op, args, kwargs)
        finally:
            self._is_in_a_call = False
        nodes = nodes_after(last, graph)
        is_expanded = any(node.meta.get("within") is op for node in nodes)
        our_decomposition = next(iter(decompositions_for(op, args, kwargs)), None) if is_expanded else None
        call = OperatorCall(op, arguments, tuple(map(self._peek, flattened(result))), our_decomposition)
        for node in nodes:
            node.meta["call"] = call
        return result

    def _peek(self, arg: Any) -> Any:
        """As `Tracer.argument`, but records no view anew, so that the graph is that of a plain export."""
        if not isinstance(arg, torch.Tensor):
            return self.tracer.argument(arg)
        view = self.tracer.traced(arg).storage_view
        present = view.storage.node
        return present if view.parent is None and isinstance(present, fx.Node) else view.node

    def _log_output(self, module: str, tensors: dict[Path, torch.Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            nodes = {path: self.tracer.argument(tensor) for path, tensor in tensors.items()}
        self.module_outputs.append(ModuleOutput(module, nodes))


@contextmanager
def hooking_outputs(
    module_state: ModuleState,
    is_watched: Callable[[str], bool],
    note: Callable[[str, dict[Path, torch.Tensor]], None],
) -> Iterator[None]:
    """Tells `note` of the tensors that these modules return, after the model's own hooks."""

    def hook(name: str, module: nn.Module, args: Any, result: Any) -> None:
        note(name, {path: leaf for path, leaf in leaves(result) if isinstance(leaf, torch.Tensor)})

    with ExitStack() as hooks:
        for module, name in module_state.modules.items():
            if is_watched(name):
                # Through the base class, since a ScriptModule's own method refuses.
                hooks.enter_context(nn.Module.register_forward_hook(module, functools.partial(hook, name)))
        yield
