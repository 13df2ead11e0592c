"""An operator as a flat graph of elementary ones, by applying PyTorch's decompositions over and over."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from sympy.logic.boolalg import Boolean
from torch import fx
from torch._ops import OpOverload

from fx2onnx.capture.provenance.definitions import logging_definitions
from fx2onnx.capture.shapes.inference import call_key
from fx2onnx.capture.tracer.decomposer import Decomposer, Decomposition
from fx2onnx.capture.tracer.dispatch import dispatch
from fx2onnx.capture.tracer.torch_decompositions import decompositions_of
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import Refusal
from fx2onnx.core.fx_graph import ancestors_of
from fx2onnx.core.op_schemas import bind, name_of, overloads_of
from fx2onnx.core.pytree import flattened, map_nested

aten = torch.ops.aten

# PyTorch can take these apart too, but into nothing plainer.
_ELEMENTARY = frozenset(
    overloads_of(
        *(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.pow, aten.var_mean, aten.var, aten.mean),
        *(aten.clamp, aten.clamp_min, aten.clamp_max, aten.masked_fill, aten.where, aten.tril, aten.triu),
        *(aten.cat, aten.index, aten.index_select, aten.constant_pad_nd, aten.arange, aten.sum),
        *(aten.conv1d, aten.conv2d, aten.conv3d, aten._convolution, aten._convolution_mode),
        *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
        *(aten.zeros, aten.ones, aten.full, aten.zeros_like, aten.ones_like, aten.full_like),
        *(aten.new_zeros, aten.new_ones, aten.new_full, aten._to_copy, aten.type_as, aten.copy),
    )
)
_RECURRENT = frozenset(overloads_of(aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu))
_COPIES = ("aten::to", "aten::_to_copy", "aten::clone", "aten::contiguous", "aten::detach")
_MOST_STEPS_UNROLLED = 8


@dataclass
class ElementaryGraph:
    """An operator's steps: its decomposition, flattened to elementary operators."""

    graph: fx.Graph = field(default_factory=fx.Graph)  # takes the operator's tensor arguments, in order
    assumptions: list[Boolean] = field(default_factory=list)  # it is right only where these hold


class Elementary:
    """Gives a node's `ElementaryGraph`, or None if it has none. Equal calls share one graph."""

    def __init__(self, tracer: Tracer) -> None:
        self._shape_env = tracer.shape_env
        self._decompose = Decomposer(tracer.shape_env, tracer.infer, logging_definitions(_dispatch))
        self._known: dict[tuple[Any, ...], ElementaryGraph | None] = {}
        self._under_way: list[OpOverload] = []

    def __call__(self, node: fx.Node) -> ElementaryGraph | None:
        op = node.target
        if not isinstance(op, OpOverload) or op.is_view or op in _ELEMENTARY or op in self._under_way:
            return None
        kwargs = {name: map_nested(_type_of, arg) for name, arg in node.kwargs.items()}
        key = call_key(self._shape_env, op, map_nested(_type_of, node.args), kwargs)
        if key not in self._known:
            self._under_way.append(op)
            try:
                decomposition = self._decomposition_of(node)
                self._known[key] = self._flatten(decomposition) if decomposition else None
            finally:
                self._under_way.pop()
        return self._known[key]

    def _decomposition_of(self, node: fx.Node) -> Decomposition | None:
        if node.target in _RECURRENT and _is_long(node):
            return None
        try:
            decomposition = self._decompose(node)
        except Refusal:
            return None
        if decomposition is None or any(_is_no_plainer(step, node) for step in decomposition.graph.nodes):
            return None
        return decomposition

    def _flatten(self, decomposition: Decomposition) -> ElementaryGraph:
        flat = ElementaryGraph(assumptions=list(decomposition.assumptions))
        values: dict[fx.Node, Any] = {}
        for node in decomposition.graph.nodes:
            if node.target is operator.getitem and isinstance(items := values[node.args[0]], (tuple, list)):
                values[node] = items[node.args[1]]
            elif _changes_nothing(node):
                values[node] = values[node.args[0]]
            elif (inner := self(node)) is not None:
                flat.assumptions += inner.assumptions
                copies = copy_steps(inner, [values[tensor] for tensor in tensors_of(node)], flat.graph)
                values[node] = fx.map_arg(inner.graph.output_node().args[0], copies.__getitem__)
                for step, copy in copies.items():
                    if step.op == "call_function" and "defined_at" in node.meta:
                        copy.meta.setdefault("defined_at", node.meta["defined_at"])
            else:
                values[node] = flat.graph.node_copy(node, values.__getitem__)
        needed = ancestors_of([flat.graph.output_node()])
        for node in reversed(flat.graph.nodes):
            if node not in needed and node.op != "placeholder":
                flat.graph.erase_node(node)
        return flat


def tensors_of(node: fx.Node) -> list[fx.Node]:
    """The tensor arguments, in the order in which a graph of steps takes them."""
    return [arg for arg in flattened([node.args, list(node.kwargs.values())]) if isinstance(arg, fx.Node)]


def copy_steps(steps: ElementaryGraph, tensors: list[fx.Node], graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Appends the steps to a graph, applied to these of its nodes. Returns the copy of each."""
    copies = dict(zip(steps.graph.find_nodes(op="placeholder"), tensors))
    graph.graph_copy(steps.graph, copies)
    return copies


def _dispatch(tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """As `dispatch`, but with torch's `native_batch_norm` for inference: ours leads back to `batch_norm`."""
    if op is aten.native_batch_norm.default and not bind(op, args, kwargs)["training"]:
        with tracer.reentered():
            return decompositions_of(op)[-1](*args, **kwargs)
    return dispatch(tracer, op, args, kwargs)


def _type_of(arg: Any) -> Any:
    return arg.meta["type"] if isinstance(arg, fx.Node) else arg


def _is_no_plainer(step: fx.Node, whole: fx.Node) -> bool:
    """Whether a step is the operator itself or one of `prims`, so that aten has nothing simpler."""
    name = name_of(step.target) or ""
    return name == name_of(whole.target) or (name.startswith("prims::") and "convert_element" not in name)


def _is_long(recurrence: fx.Node) -> bool:
    """Whether a recurrent layer has too many time steps to show, since PyTorch unrolls them."""
    x = tensors_of(recurrence)[0].meta["type"]
    is_packed = isinstance(recurrence.args[1], fx.Node) and len(x.shape) == 2
    length = x.shape[1 if not is_packed and recurrence.args[-1] else 0]
    return not isinstance(length, int) or length > _MOST_STEPS_UNROLLED


def _changes_nothing(node: fx.Node) -> bool:
    """Whether a node is a copy, or a product with 1, as `addmm` makes with its `alpha` and `beta`."""
    is_copy = name_of(node.target) in _COPIES
    is_by_one: Any = node.target in (aten.mul.Tensor, aten.mul.Scalar) and node.args[1] == 1
    return (is_copy or is_by_one) and _type_of(node.args[0]).dtype == node.meta["type"].dtype
