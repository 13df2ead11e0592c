"""Runs a traced graph in PyTorch, one node at a time, so that each node's value can be seen or replaced."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fx2onnx.core.fx_graph import NestedInterpreter
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Symbolic
from fx2onnx.core.types import OptionalType, TensorType
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.verification.compare.symbol_values import SymbolValues
from fx2onnx.verification.compare.symbolics import run_fragment

aten = torch.ops.aten

# A value that was put in a node's place may have other strides than eager's.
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


class Replay(NestedInterpreter):
    """Runs a captured graph on real tensors, on the CPU. `env` then holds each node's latest value.

    Subclasses override `call_function` to look at a result, or to continue with another.
    """

    def __init__(self, conversion: Conversion) -> None:
        super().__init__(conversion.captured.graph)
        self._inputs, self._replacements = conversion.signature.inputs, conversion.replacements
        self._resolved, self._symbol_values = (
            conversion.captured.sizes.resolved,
            SymbolValues(conversion.captured),
        )
        self._symbols: dict[str, Any] = {}

    def run_feeds(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The graph's outputs, for feeds by input name."""
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return self.run(*(feeds.get(entry.name) for entry in self._inputs))

    def run_node(self, n: fx.Node) -> Any:
        """A node's value, from which the symbols in the node's type get theirs."""
        value = super().run_node(n)
        if n.op != "output":
            self._bind_symbols(n.meta["type"], value)
        return value

    def convert_argument(self, arg: Any) -> Any:
        """A symbolic number as its value in this run."""
        arg = self._resolved(arg)
        return self._symbol_values.value_of(arg.expr, self._symbols) if isinstance(arg, Symbolic) else arg

    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The next input of the graph."""
        return as_input(super().placeholder(target, args, kwargs), self.node.meta["type"])

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        """A weight, or the tensor that replaces it in the exported graph."""
        weight = self.node.meta["weight"]
        tensor = self._replacements.get(weight.name, weight.tensor)
        assert isinstance(tensor, torch.Tensor)
        # Some operators update a buffer although their schema does not say so.
        return tensor.detach().to("cpu", copy=not isinstance(weight.tensor, torch.nn.Parameter))

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """An operator's result."""
        return self.compute(self.node, args, kwargs)

    def compute(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """PyTorch's result for a node on these arguments. Subclasses may call this more than once."""
        target: Any = node.target
        if target is Primitive.BRANCH:
            return self.run_graph(args[1] if args[0] else args[2], [])
        if target is Primitive.LOOP:
            return self._loop(node, *args)
        if target is Primitive.FRAGMENT:
            return run_fragment(args[0].model, args[1])
        if target in _RESHAPES:
            return args[0].reshape(args[1])
        if target is aten._conj.default:  # the nodes that follow know nothing of a lazy conjugate
            return args[0].conj_physical()
        return _PLAIN_PRIMITIVES.get(target, target)(*args, **kwargs)

    def _loop(
        self, node: fx.Node, count: int | None, keep_going: Any, carries: list[Any], body: fx.Graph
    ) -> Any:
        iterations = []
        for index in itertools.count() if count is None else range(count):
            if not keep_going:
                break
            keep_going, *results = self.run_graph(body, [index, *carries])
            carries = results[: len(carries)]
            iterations.append(results[len(carries) :])
        if iterations:
            return [*carries, *map(torch.stack, zip(*iterations))]
        scan_types = node.meta["type"][len(carries) :]
        empty = (torch.empty(0, *map(self.convert_argument, t.shape[1:]), dtype=t.dtype) for t in scan_types)
        return [*carries, *empty]

    def _bind_symbols(self, typed: Any, value: Any) -> None:
        typed = typed.content if isinstance(typed, OptionalType) and value is not None else typed
        pairs = zip(typed.shape, value.shape) if isinstance(typed, TensorType) else [(typed, value)]
        for traced, number in pairs:
            if isinstance(resolved := self._resolved(traced), Symbolic):
                # Torch writes a bool as `symbol == 1`.
                symbol, number = (
                    (resolved.expr.lhs, int(number)) if resolved.kind is bool else (resolved.expr, number)
                )
                if symbol.is_Symbol:
                    self._symbols[symbol.name] = number


def as_input(value: Any, typed: Any) -> Any:
    """An input on the CPU. A number becomes a tensor if it was traced as one."""
    if isinstance(value, list | tuple):
        return [tensor.detach().cpu() for tensor in value]
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    return torch.tensor(value, dtype=typed.dtype) if isinstance(typed, TensorType) else value
