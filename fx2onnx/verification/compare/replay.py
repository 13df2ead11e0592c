"""Runs a traced graph in PyTorch, one step at a time, so that each step's value can be seen or replaced."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Symbolic
from fx2onnx.core.types import OptionalType, TensorType
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.verification.compare.symbol_values import Numbers

aten = torch.ops.aten

# A value that was put in a step's place may have other strides than eager's.
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_PLAIN_PRIMITIVES: dict[Any, Callable[..., Any]] = {
    Primitive.CHECK: lambda condition, message: None,
    Primitive.SEQUENCE: list,
    Primitive.SEQUENCE_APPEND: lambda items, tensor: [*items, tensor],
    Primitive.SEQUENCE_INSERT: lambda items, index, tensor: [*items[:index], tensor, *items[index:]],
    Primitive.SEQUENCE_ERASE: lambda items, index: [
        x for i, x in enumerate(items) if i != index % len(items)
    ],
    Primitive.SEQUENCE_AT: operator.getitem,
    Primitive.SEQUENCE_LENGTH: len,
    Primitive.SEQUENCE_JOIN: lambda items, dim, stack: (torch.stack if stack else torch.cat)(items, dim),
    Primitive.IS_PRESENT: lambda optional: optional is not None,
    Primitive.CONTENT: lambda optional: optional,
}


class Replay:
    """Subclasses override `step` to look at a value, or to go on with another."""

    def __init__(self, conversion: Conversion) -> None:
        self.conversion = conversion
        self.values: dict[fx.Node, Any] = {}  # in a loop, those of the latest turn
        self._final, self._numbers = conversion.captured.sizes.resolved, Numbers(conversion.captured)
        self._replacements = conversion.replacements
        self._symbols: dict[str, Any] = {}

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The graph's outputs. `feeds` are by input name."""
        inputs = [feeds.get(entry.name) for entry in self.conversion.signature.inputs]
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return self.run_graph(self.conversion.captured.graph, inputs)

    def run_graph(self, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            self._keep(node, _as_typed(value, node.meta["type"]))
        self.entered(graph)
        for node in graph.nodes:
            if node.op == "get_attr":
                self._keep(node, self._weight(node))
            elif node.op == "call_function":
                kwargs = {name: self._argument(arg) for name, arg in node.kwargs.items()}
                self._keep(node, self.step(node, self._argument(node.args), kwargs))
        return self._argument(graph.output_node().args[0])

    def entered(self, graph: fx.Graph) -> None:
        """The graph's inputs have their values, and its first step is about to run."""

    def step(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self.compute(node, args, kwargs)

    def compute(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        if target is Primitive.BRANCH:
            return self.run_graph(args[1] if args[0] else args[2], [])
        if target is Primitive.LOOP:
            return self._loop(node, *args)
        if target in _RESHAPES:
            return args[0].reshape(args[1])
        if target is aten._conj.default:  # the steps that follow know nothing of a lazy conjugate
            return args[0].conj_physical()
        return _PLAIN_PRIMITIVES.get(target, target)(*args, **kwargs)

    def _loop(
        self, node: fx.Node, count: int | None, goes_on: Any, carries: list[Any], body: fx.Graph
    ) -> Any:
        turns = []
        for index in itertools.count() if count is None else range(count):
            if not goes_on:
                break
            goes_on, *results = self.run_graph(body, [index, *carries])
            carries = results[: len(carries)]
            turns.append(results[len(carries) :])
        if turns:
            return [*carries, *map(torch.stack, zip(*turns))]
        stacks = node.meta["type"][len(carries) :]
        return [*carries, *(torch.empty(0, *self._argument(t.shape[1:]), dtype=t.dtype) for t in stacks)]

    def _weight(self, node: fx.Node) -> torch.Tensor:
        weight = node.meta["weight"]
        tensor = self._replacements.get(weight.name, weight.tensor)
        assert isinstance(tensor, torch.Tensor)
        # Some operators update a buffer although their schema does not say so.
        return tensor.detach().to("cpu", copy=not isinstance(weight.tensor, torch.nn.Parameter))

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, fx.Node):
            return self.values[arg]
        if isinstance(arg, tuple | list):
            return [self._argument(item) for item in arg]
        arg = self._final(arg)
        return self._numbers.value_of(arg.expr, self._symbols) if isinstance(arg, Symbolic) else arg

    def _keep(self, node: fx.Node, value: Any) -> None:
        """Notes the value, and what it tells of the symbols in its type."""
        self.values[node], typed = value, node.meta["type"]
        typed = typed.content if isinstance(typed, OptionalType) and value is not None else typed
        pairs = zip(typed.shape, value.shape) if isinstance(typed, TensorType) else [(typed, value)]
        for traced, number in pairs:
            if isinstance(final := self._final(traced), Symbolic):
                # Torch writes a bool as `symbol == 1`.
                symbol, number = (final.expr.lhs, int(number)) if final.kind is bool else (final.expr, number)
                if symbol.is_Symbol:
                    self._symbols[symbol.name] = number


def _as_typed(value: Any, typed: Any) -> Any:
    if isinstance(value, list | tuple):
        return [tensor.detach().cpu() for tensor in value]
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    return torch.tensor(value, dtype=typed.dtype) if isinstance(typed, TensorType) else value
