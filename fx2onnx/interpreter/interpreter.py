"""The interpreter: types, sizes, locations and decomposition are handled here, once for all lowerings."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fx2onnx.builder import Builder, Origin, Type, Value
from fx2onnx.capture.driver import Captured
from fx2onnx.core.dtypes import onnx_dtype
from fx2onnx.core.errors import Problem, Refusal, WarningKind
from fx2onnx.core.fx_graph import NestedInterpreter
from fx2onnx.core.op_schemas import name_of
from fx2onnx.core.pytree import flattened
from fx2onnx.core.signature import Input
from fx2onnx.core.symbolic import Symbolic
from fx2onnx.core.types import TensorType
from fx2onnx.interpreter.binding import call_lowering
from fx2onnx.interpreter.failures import emit_placeholder, reason_of
from fx2onnx.interpreter.results import TracedTypes
from fx2onnx.interpreter.weights import Replacements, weight_value
from fx2onnx.lowering import Lowering

_NO_LOWERING = (
    "It has no lowering. Move the call out of the model, add it to custom_translation_table, "
    "or see fx2onnx.extend."
)


@dataclass(frozen=True)
class Body:
    """A branch of an If or the body of a Loop, as its lowering gets it. Calling it emits its nodes."""

    interpreter: "Interpreter"
    graph: fx.Graph

    @property
    def input_types(self) -> list[Type]:
        """The types that the body was traced with, which hold in every iteration."""
        inputs = self.graph.find_nodes(op="placeholder")
        return [self.interpreter.types.to_onnx(node.meta["type"]) for node in inputs]

    def __call__(self, *inputs: Value) -> list[Any]:
        return self.interpreter.run_graph(self.graph, inputs)


class Interpreter(NestedInterpreter):
    """Runs a captured graph on ONNX values, so that each node emits its ONNX nodes.

    lower()
      +-- run_graph()              also for each body and each decomposition
            +-- run_node()
                  +-- placeholder()      an input
                  +-- get_attr()         an initializer
                  +-- call_function()    the user's lowering, else ours, else torch's decomposition
                  +-- output()
    """

    def __init__(
        self,
        captured: Captured,
        g: Builder,
        lowerings: Mapping[Any, Lowering],
        custom_lowerings: Mapping[Any, Lowering],
        replaced_weights: Replacements,
    ) -> None:
        super().__init__(captured.graph)
        self.types = TracedTypes(g, captured)
        self._captured, self._g, self._replaced_weights = captured, g, replaced_weights
        self._lowerings, self._custom_lowerings = lowerings, custom_lowerings
        self._decomposing: list[Any] = []

    def lower(self, inputs: Sequence[Input], state_as_inputs: bool) -> None:
        """Fills the builder's main graph."""
        g, to_onnx = self._g, self.types.to_onnx
        placeholders = self.graph.find_nodes(op="placeholder")
        values = [
            g.input(entry.name, to_onnx(node.meta["type"])) for entry, node in zip(inputs, placeholders)
        ]
        for update in self._captured.updates if state_as_inputs else ():
            self.env[update.before] = g.input(update.name, to_onnx(update.before.meta["type"]))
        self.types.locate_symbols()
        with g.active():
            g.set_outputs(self.run(*values))

    def run_graph(self, graph: fx.Graph, inputs: Sequence[Any]) -> Any:
        """Emits a graph's nodes. The lowering that asked for them then goes on where it was."""
        g = self._g
        outer = g.origin, g.results
        try:
            return super().run_graph(graph, inputs)
        finally:
            g.origin, g.results = outer

    def convert_argument(self, arg: Any) -> Any:
        """A dtype as ONNX's, a size in terms of the inputs, and a subgraph as a `Body`."""
        if isinstance(arg, torch.dtype):
            return onnx_dtype(arg)
        return Body(self, arg) if isinstance(arg, fx.Graph) else self.types.resolved(arg)

    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The next input of the graph, whose sizes can be read from here on."""
        return self.types.check_result(super().placeholder(target, args, kwargs), self.node.meta["type"])

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        """A weight's initializer, or the input that stands for it if it is state."""
        if self.node in self.env:
            return self.env[self.node]
        return weight_value(self._g, self.node.meta["weight"], self._replaced_weights)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """An operator's results. If it cannot be lowered, those of a placeholder node."""
        if target is operator.getitem:
            return super().call_function(target, args, kwargs)
        g, node, typed = self._g, self.node, self.node.meta["type"]
        if not self._decomposing:
            g.origin = Origin(node.meta["location"], node.name)
        start = len(g.emitted)
        try:
            g.results = [self.types.to_onnx(t) for t in flattened(typed) if t is not None]
            result = self._lower(node, list(args), kwargs)
            if isinstance(result, tuple):  # a lowering may refuse one of several results
                result = [
                    emit_placeholder(g, self.types, node, args, item)[i]
                    if isinstance(item, Refusal)
                    else item
                    for i, item in enumerate(result)
                ]
            return self.types.check_result(result, typed, g.emitted[start:])
        except Exception as error:
            if self._decomposing:
                raise Refusal(f"It decomposes into {target}. {reason_of(error)}") from error
            return emit_placeholder(g, self.types, node, [args, *kwargs.values()], error)

    def _lower(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        ours = self._lowerings.get(node.target) or self._lowerings.get(name_of(node.target))
        for lowering in (self._custom_lowerings.get(node.target), ours):
            if lowering is not None and (lowering.takes_complex or not _has_complex(node)):
                result = call_lowering(self._g, lowering, node, args, kwargs)
                if result is not NotImplemented:
                    return result
        return self._decompose(node, args, kwargs)

    def _decompose(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Emits torch's decomposition of a node. If our own refused the call, its reason goes first."""
        our_refusal = node.meta.get("refusal")
        try:
            decomposition = None if node.target in self._decomposing else self._captured.decompose(node)
        except Refusal:
            if not our_refusal:
                raise
            decomposition = None
        if decomposition is None:
            raise our_refusal or Refusal(_NO_LOWERING)

        for condition in decomposition.assumptions:
            self._check_assumption(self.types.resolved(Symbolic(condition)), node)
        self.types.define_symbols()
        tensors = [value for value in flattened([args, *kwargs.values()]) if isinstance(value, Value)]
        with self._inside_decomposition_of(node.target):
            return self.run_graph(decomposition.graph, tensors)

    @contextmanager
    def _inside_decomposition_of(self, target: Any) -> Iterator[None]:
        self._decomposing.append(target)
        try:
            yield
        finally:
            self._decomposing.pop()

    def _check_assumption(self, condition: bool | Symbolic, node: fx.Node) -> None:
        if condition is not True:
            location = self._g.origin.location
            self._g.check(condition, f"{location.source} needs {condition}")
            what = f"The graph holds only where {condition}, and fails at run time elsewhere."
            reason = f"PyTorch's decomposition of {node.target} depends on it."
            self._g.warnings.append(Problem(what, location, reason, WarningKind.RESTRICTED))


def _has_complex(node: fx.Node) -> bool:
    types = flattened([node.meta["type"], *(source.meta["type"] for source in node.all_input_nodes)])
    return any(isinstance(typed, TensorType) and typed.dtype.is_complex for typed in types)
