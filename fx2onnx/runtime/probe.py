"""Computes any values of an ONNX graph from any others, in one session of a runtime."""

import functools
import itertools
import re
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from fx2onnx.core.dtypes import onnx_dtype, to_torch_dtype
from fx2onnx.core.onnx_graph import subgraphs_of
from fx2onnx.runtime.session import RuntimeRejection, Session, start_session
from fx2onnx.runtime.target_session import Runtime, TargetSession

Known = Mapping[ir.Value, Any]

_LARGEST_STORED_WEIGHT = 1024
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class RunFailure(Exception):
    """The runtime cannot load or run a graph. `node` is the node that its error names, if any."""

    def __init__(self, message: str, node: ir.Node | None) -> None:
        super().__init__(message)
        self.node = node


class ExtractedSubgraph:
    """A model made of the nodes that lead from `known` to `wanted`, even from inside a body.

    The original is not changed. `inputs` are the original values that the new model takes, by their new
    names.
    """

    def __init__(
        self, model: ir.Model, known: Known, wanted: Sequence[ir.Value], *, weights_as_inputs: bool = False
    ) -> None:
        self.inputs: dict[str, ir.Value] = {}
        self.originals: list[ir.Node] = []  # by the number in their copies' names
        self._known, self._weights_as_inputs = known, weights_as_inputs
        self._copies: dict[ir.Value, ir.Value] = {}
        self._serial = itertools.count()
        self._graph = ir.Graph([], [], nodes=[], opset_imports=dict(model.opset_imports), name="extracted")
        needed = nodes_between(known, wanted)
        self._graph.extend([self._node(node) for node in _in_order(model.graph, needed)])
        for index, value in enumerate(wanted):
            result = ir.Value(name=f"result{index}", type=value.type)
            self._add_output(self._graph, value, result)
        self.model = ir.Model(self._graph, ir_version=model.ir_version, functions=[*model.functions.values()])

    def original_of(self, copy: ir.Node) -> ir.Node:
        """The node of the original model that `copy` was made from."""
        return self.originals[int((copy.name or "").strip("node_"))]

    def _node(self, node: ir.Node) -> ir.Node:
        inputs = [value and self._read(value) for value in node.inputs]
        attributes = [
            ir.AttrGraph(a.name, self._body(a.as_graph())) if a.type == ir.AttributeType.GRAPH else a
            for a in node.attributes.values()
        ]
        # An output without a name is one that the node leaves out.
        outputs = [self._new(value) if value.name else ir.Value(name="") for value in node.outputs]
        name = f"node{len(self.originals)}_"
        self.originals.append(node)
        return ir.Node(
            node.domain, node.op_type, inputs, attributes, overload=node.overload, outputs=outputs, name=name
        )

    def _body(self, body: ir.Graph) -> ir.Graph:
        inputs = [self._new(value) for value in body.inputs]
        copy = ir.Graph(inputs, [], nodes=[self._node(node) for node in body], name="body")
        for value in body.outputs:  # the constants are now outside, and a body must make what it returns
            result = ir.Value(name=f"v{next(self._serial)}", type=value.type, shape=value.shape)
            self._add_output(copy, value, result)
        return copy

    def _add_output(self, graph: ir.Graph, value: ir.Value, result: ir.Value) -> None:
        """Outputs the value as `result`. A list goes as it is: Identity takes none before opset 14."""
        copy = self._read(value)
        is_own = copy.producer() is not None and copy.graph is graph and not copy.is_graph_output()
        if is_own and isinstance(value.type, ir.SequenceType):
            graph.outputs.append(copy)
        else:
            graph.append(ir.Node("", "Identity", [copy], outputs=[result]))
            graph.outputs.append(result)

    def _new(self, value: ir.Value) -> ir.Value:
        copy = self._copies[value] = ir.Value(
            name=f"v{next(self._serial)}", type=value.type, shape=value.shape
        )
        return copy

    def _read(self, value: ir.Value) -> ir.Value:
        if value in self._copies:
            return self._copies[value]
        copy, tensor = self._new(value), value.const_value
        if tensor is not None:
            copy.dtype, copy.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
            is_large = tensor.dtype in _FLOATS and tensor.size > _LARGEST_STORED_WEIGHT
            if not (is_large and self._weights_as_inputs):
                copy.const_value = ir.LazyTensor(lambda: tensor, tensor.dtype, copy.shape)  # to keep its name
                self._graph.register_initializer(copy)
                return copy
        elif copy.type is None:
            copy.dtype = onnx_dtype(self._known[value].dtype)
        self._graph.inputs.append(copy)
        self.inputs[copy.name or ""] = value
        return copy


class Probe:
    """A session that computes the `wanted` values of a graph from the `known` ones.

    Without `optimize`, weights are fed as inputs and not copied, so that the session starts at once. A
    `runtime` takes the place of ONNX Runtime, and always optimises.
    """

    def __init__(
        self,
        model: ir.Model,
        known: Known,
        wanted: Sequence[ir.Value],
        *,
        optimize: bool = False,
        runtime: Runtime | None = None,
    ) -> None:
        self._wanted = list(dict.fromkeys(wanted))
        feeds_weights = not optimize and runtime is None
        self._extracted = ExtractedSubgraph(model, known, self._wanted, weights_as_inputs=feeds_weights)
        self._prepare(self._extracted)
        self._weights = {
            name: as_tensor(value.const_value).contiguous()
            for name, value in self._extracted.inputs.items()
            if value.const_value is not None
        }
        extracted, start = (
            self._extracted.model,
            functools.partial(start_session, optimize=optimize, spins=False),
        )
        try:
            self._session = TargetSession(extracted, runtime) if runtime else Session(extracted, start)
        except Exception as error:
            raise self._failure(error) from None

    def run(self, known: Known, seconds: float | None = None) -> dict[ir.Value, Any]:
        """The wanted values. Raises `RunFailure`, or TimeoutError after `seconds`."""
        return dict(zip(self._wanted, self._outputs(known, seconds)))

    def _prepare(self, extracted: ExtractedSubgraph) -> None:
        """Lets a subclass edit the extracted model before its session starts."""

    def _outputs(self, known: Known, seconds: float | None) -> list[Any]:
        inputs = self._extracted.inputs
        feeds = {name: known[value] for name, value in inputs.items() if name not in self._weights}
        try:
            return self._session.run(feeds | self._weights, seconds)
        except RuntimeRejection as error:
            raise self._failure(error.__context__ or error) from None

    def close(self) -> None:
        """Frees the session and its weights."""
        self._session.close()
        self._weights = {}

    def _failure(self, error: BaseException) -> RunFailure:
        """The runtime's error as a `RunFailure`. Its text names the failing node, innermost last."""
        numbers = re.findall(r"\bnode(\d+)_", str(error))
        return RunFailure(str(error), self._extracted.originals[int(numbers[-1])] if numbers else None)


def evaluate(model: ir.Model, known: Known, wanted: Sequence[ir.Value]) -> dict[ir.Value, Any]:
    """What the graph itself computes, with the runtime's optimiser off. Raises `RunFailure`."""
    probe = Probe(model, known, wanted)
    try:
        return probe.run(known)
    finally:
        probe.close()


def nodes_between(known: Container[ir.Value], wanted: Sequence[ir.Value]) -> set[ir.Node]:
    """The nodes that it takes to compute `wanted`. Those in their bodies come with them, unlisted."""
    found: set[ir.Node] = set()
    waiting = list(wanted)
    while waiting:
        value = waiting.pop()
        node = value.producer()
        if node is not None and node not in found and value not in known:
            found.add(node)
            waiting += read_from_outside(node)
    return found


def visible_values(graph: ir.Graph) -> list[ir.Value]:
    """The results of the graph's own nodes that are in use, and that torch has a type for."""
    return [
        value
        for node in graph
        for value in node.outputs
        if (value.uses() or value.is_graph_output())
        and not (node.op_type == "Optional" or isinstance(value.type, ir.OptionalType))
        and (value.dtype is None or value.dtype in _FLOATS or _is_whole(value.dtype))
    ]


def as_tensor(stored: ir.TensorProtocol) -> torch.Tensor:
    """An ONNX tensor as a torch tensor in the same memory.

    Torch does not know NumPy's bfloat16, so that goes by way of integers.
    """
    array = stored.numpy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        tensor = torch.from_numpy(array.view(np.uint16) if stored.dtype == ir.DataType.BFLOAT16 else array)
    return tensor.view(to_torch_dtype(stored.dtype))


def _is_whole(dtype: ir.DataType) -> bool:
    return dtype == ir.DataType.BOOL or (dtype.is_integer() and dtype.bitwidth >= 8)


def read_from_outside(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the values from outside that its bodies read."""
    read = [value for value in node.inputs if value is not None]
    for body in subgraphs_of(node):
        inside = [*(value for inner in body for value in read_from_outside(inner)), *body.outputs]
        read += (value for value in inside if value.graph is not body)
    return read


def _in_order(graph: ir.Graph, needed: set[ir.Node]) -> list[ir.Node]:
    nodes = []
    for node in graph:
        if node in needed:
            nodes.append(node)
        else:
            nodes += (inner for body in subgraphs_of(node) for inner in _in_order(body, needed))
    return nodes
