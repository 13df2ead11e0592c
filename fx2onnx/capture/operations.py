"""A trace as the model's author sees it: one operation for each call, with its steps, and a name for each."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch._ops import OpOverload

from fx2onnx.capture.elementary import Elementary, Steps
from fx2onnx.capture.journal import Journal, OperatorCall
from fx2onnx.capture.nodes import bodies_of
from fx2onnx.errors import Location
from fx2onnx.operators import bind

# A branch or a loop, and one of its bodies.
Enclosure = tuple[fx.Node, fx.Graph]


@dataclass(eq=False)
class TracedOperation:
    target: Any  # as the model called it, in place or not
    arguments: dict[str, Any]
    results: tuple[Any, ...]
    nodes: list[fx.Node]  # what the trace holds for it
    enclosures: tuple[Enclosure, ...]  # outermost first
    composite: Callable[..., Any] | None = None
    name: str = ""
    decomposition: Steps | None = None  # of its only node
    steps: dict[fx.Node, str] = field(default_factory=dict)  # its own nodes or the decomposition's, by name

    @property
    def location(self) -> Location:
        return self.nodes[-1].meta["location"]

    @property
    def calls(self) -> list[fx.Node]:
        """Its nodes, less those that only pick one of several results."""
        return [node for node in self.nodes if node.target is not operator.getitem]

    def named_results(self) -> dict[fx.Node, str]:
        results = [result for result in self.results if isinstance(result, fx.Node)]
        if len(results) == 1:
            return {results[0]: self.name}
        return {result: f"{self.name}[{index}]" for index, result in enumerate(results)}


def operations_of(
    journal: Journal, elementary: Elementary, is_wanted: Callable[[str], bool] = lambda module: True
) -> list[TracedOperation]:
    """The operations of the wanted modules, in order. Names are unique within a module."""
    operations = [o for o in _grouped(journal.tracer.scopes[0].graph, ()) if is_wanted(o.location.module)]
    uses: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for operation in operations:
        _name(operation, elementary, uses[operation.location.module])
    return operations


def _grouped(graph: fx.Graph, enclosures: tuple[Enclosure, ...]) -> Iterator[TracedOperation]:
    found: dict[OperatorCall | fx.Node, TracedOperation] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        call, picked = node.meta.get("call"), node.args[0] if node.target is operator.getitem else None
        if (key := call or picked or node) in found:
            found[key].nodes.append(node)
            if call is None:  # the results are the items that are picked
                found[key].results = tuple(found[key].nodes[1:])
        elif call is not None:
            found[key] = TracedOperation(
                call.op, call.arguments, call.results, [node], enclosures, call.composite
            )
        elif picked is None:
            found[key] = TracedOperation(node.target, _arguments_of(node), (node,), [node], enclosures)
    for key, operation in found.items():
        yield operation
        for body in bodies_of(key) if isinstance(key, fx.Node) else ():
            yield from _grouped(body, (*enclosures, (operation.nodes[0], body)))


def _arguments_of(node: fx.Node) -> dict[str, Any]:
    if isinstance(node.target, OpOverload):
        return bind(node.target, node.args, node.kwargs)
    return {str(index): arg for index, arg in enumerate(node.args) if not isinstance(arg, fx.Graph)}


def _name(operation: TracedOperation, elementary: Elementary, uses: Counter[str]) -> None:
    def claim(target: Any) -> str:
        stem = target._opname.strip("_") if isinstance(target, OpOverload) else str(target)
        uses[stem] += 1
        return stem if uses[stem] == 1 else f"{stem}_{uses[stem]}"

    operation.name = claim(operation.target)
    nodes = operation.nodes
    if operation.composite is None and len(operation.calls) == 1:
        operation.decomposition = elementary(operation.calls[0])
        nodes = list(operation.decomposition.graph.nodes) if operation.decomposition else []
    for node in nodes:
        if node.target is operator.getitem:
            if (whole := operation.steps.get(node.args[0])) is not None:  # type: ignore[arg-type]
                operation.steps[node] = f"{whole}[{node.args[1]}]"
        elif node.op == "call_function":
            operation.steps[node] = claim(node.target)
