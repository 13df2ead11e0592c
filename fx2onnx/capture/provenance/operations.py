"""A trace as the model's author sees it: one operation for each call, with its steps, and a name for each."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from fx2onnx.capture.provenance.call_log import CallLog, OperatorCall
from fx2onnx.capture.provenance.elementary import Elementary, ElementaryGraph
from fx2onnx.core.errors import Location
from fx2onnx.core.fx_graph import bodies_of
from fx2onnx.core.op_schemas import bind
from fx2onnx.core.primitives import Primitive

# A branch or a loop, and one of its bodies.
Enclosure = tuple[fx.Node, fx.Graph]
_PRIMITIVES_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    Primitive.BRANCH: ("condition",),
    Primitive.LOOP: ("count", "starts", "carries"),
    Primitive.CHECK: ("condition", "message"),
    Primitive.FRAGMENT: ("symbolic", "inputs"),
}


@dataclass(eq=False)
class TracedOperation:
    """One call by the model, with the nodes that it led to and the names of its steps."""

    target: Any  # as the model called it, in place or not
    arguments: dict[str, Any]
    results: tuple[Any, ...]
    nodes: list[fx.Node]  # what the trace holds for it
    enclosures: tuple[Enclosure, ...]  # outermost first
    our_decomposition: Callable[..., Any] | None = None
    name: str = ""
    decomposition: ElementaryGraph | None = None  # of its only node
    steps: dict[fx.Node, str] = field(default_factory=dict)  # its own nodes or the decomposition's, by name

    @property
    def location(self) -> Location:
        """The line and module that made the call."""
        return self.nodes[-1].meta["location"]

    @property
    def calls(self) -> list[fx.Node]:
        """The operation's nodes, less those that only pick one of several results or replay a view op."""
        calls = [node for node in self.nodes if node.target is not operator.getitem]
        return (
            calls if self.our_decomposition else [node for node in calls if not _is_view(node)] or calls[-1:]
        )

    @property
    def own_nodes(self) -> list[fx.Node]:
        """The operation's nodes. Empty for a branch or loop of the model's, which holds other operations."""
        return [] if bodies_of(self.nodes[0]) and "call" not in self.nodes[0].meta else self.nodes

    @property
    def full_name(self) -> str:
        """The name as `intermediates` takes it: "MODULE:NAME"."""
        return f"{self.location.module}:{self.name}"

    def named_results(self) -> dict[fx.Node, str]:
        """The name of each result that is a node."""
        results = [result for result in self.results if isinstance(result, fx.Node)]
        if len(results) == 1:
            return {results[0]: self.name}
        return {result: f"{self.name}[{index}]" for index, result in enumerate(results)}


def operations_of(
    call_log: CallLog, elementary: Elementary, is_wanted: Callable[[str], bool] = lambda module: True
) -> list[TracedOperation]:
    """The operations of the wanted modules, in order. Names are unique within a module."""
    operations = [o for o in _grouped(call_log.tracer.scopes[0].graph, ()) if is_wanted(o.location.module)]
    uses: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for operation in operations:
        _name(operation, elementary, uses[operation.location.module])
    return operations


def _grouped(graph: fx.Graph, enclosures: tuple[Enclosure, ...]) -> Iterator[TracedOperation]:
    found: dict[OperatorCall | fx.Node, TracedOperation] = {}
    for node in graph.nodes:
        if node.op != "call_function" or _computes_nothing(node):
            continue
        call, picked = node.meta.get("call"), node.args[0] if node.target is operator.getitem else None
        if (key := call or picked or node) in found:
            found[key].nodes.append(node)
            if call is None:  # the results are the items that are picked
                found[key].results = tuple(found[key].nodes[1:])
        elif call is not None:
            found[key] = TracedOperation(
                call.op, call.arguments, call.results, [node], enclosures, call.our_decomposition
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
    names = _PRIMITIVES_ARGUMENTS.get(node.target) or map(str, range(len(node.args)))
    return dict(zip(names, node.args))


def _is_view(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view


def _computes_nothing(node: fx.Node) -> bool:
    """Whether a node is a query such as `can_cast`, decided while tracing, or an empty If."""
    if bodies := bodies_of(node):
        return node.meta["type"] == () and all(len(body.nodes) == 1 for body in bodies)
    return isinstance(node.meta["type"], (int, float, torch.dtype))


def _is_incidental(step: fx.Node, operation: TracedOperation, steps: Set[fx.Node]) -> bool:
    """Whether a step is a view that serves at most one other step, and is shown as a part of that."""
    is_single = not isinstance(step.meta["type"], tuple) and step not in operation.results
    return _is_view(step) and is_single and len(step.users) <= 1 and step.users.keys() <= steps


def _name(operation: TracedOperation, elementary: Elementary, uses: Counter[str]) -> None:
    def claim(target: Any) -> str:
        stem = target._opname.strip("_") if isinstance(target, OpOverload) else str(target)
        uses[stem] += 1
        return stem if uses[stem] == 1 else f"{stem}_{uses[stem]}"

    operation.name = claim(operation.target)
    nodes = operation.nodes
    if operation.our_decomposition is None and len(operation.calls) == 1:
        operation.decomposition = elementary(operation.calls[0])
        nodes = list(operation.decomposition.graph.nodes) if operation.decomposition else []
    within = {node for node in nodes if node.op == "call_function"}
    for node in nodes:
        if node.target is operator.getitem:
            if (whole := operation.steps.get(node.args[0])) is not None:  # type: ignore[arg-type]
                operation.steps[node] = f"{whole}[{node.args[1]}]"
        elif node.op == "call_function" and not _is_incidental(node, operation, within):
            operation.steps[node] = claim(node.target)
