"""Emits a fragment: a small graph that was built elsewhere, whose inputs stand for the builder's values.

Passes need the type of every value and know only standard operators. A fragment that they could misread
is held as an opaque subgraph, in one node, while they run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from fx2onnx.builder.adapters import has_old_form
from fx2onnx.builder.builder import Builder
from fx2onnx.builder.emitter import ORIGIN, origin_of
from fx2onnx.builder.metadata import MetaKey
from fx2onnx.builder.values import Type, Value, outputs_of
from fx2onnx.core.dtypes import DType
from fx2onnx.core.errors import Refusal
from fx2onnx.core.onnx_schemas import is_valid_at
from fx2onnx.core.symbolic import Size

# Their old forms still mean the same at later opsets.
_ONLY_EXTENDED = frozenset(("DequantizeLinear", "QuantizeLinear", "Resize"))
_OPAQUE_DOMAIN = "fx2onnx.opaque"
_FRAGMENT = MetaKey[ir.Graph]("fragment")
_RANDOM_PREFIXES = ("Bernoulli", "Dropout", "Multinomial", "Random")


@dataclass(frozen=True, eq=False)
class Fragment:
    """What a symbolic function built, as a node of the trace holds it."""

    name: str  # of the symbolic
    model: onnx.ModelProto

    def __repr__(self) -> str:
        return self.name

    @property
    def is_standard(self) -> bool:
        """Whether all its operators are the standard's."""
        return not any(node.domain for node in self.model.graph.node)

    @property
    def is_random(self) -> bool:
        """Whether it may draw random numbers."""
        return any(node.op_type.startswith(_RANDOM_PREFIXES) for node in self.model.graph.node)

    def evaluate(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The results of a standard fragment, by ONNX's reference evaluator."""
        from onnx.reference import ReferenceEvaluator  # slow to import

        feeds = {entry.name: TorchTensor(x).numpy() for entry, x in zip(self.model.graph.input, tensors)}
        return [torch.tensor(array) for array in ReferenceEvaluator(self.model).run(None, feeds)]

    def graph_for(self, inputs: Sequence[Value]) -> ir.Graph:
        """A new copy to emit, whose dynamic sizes are named as those of these inputs."""
        graph = ir.serde.deserialize_model(self.model).graph
        pairs = (pair for own, x in zip(graph.inputs, inputs) for pair in zip(own.shape or (), x.dims))
        sizes = {own: size if isinstance(size, int) else str(size) for own, size in pairs}
        for value in (value for node in graph for value in node.outputs):
            if value.shape is not None:
                value.shape = ir.Shape([n if isinstance(n, int) else sizes.get(n) for n in value.shape])
        return graph


def emit_fragment(
    g: Builder, fragment: ir.Graph, inputs: Sequence[Value], results: Sequence[Type]
) -> Sequence[Value]:
    """Emits the fragment, whose outputs are known to have the types `results`. It cannot be used again.

    Its standard operators are spelt for the opset that it imports, or else for the file's.
    """
    for domain in {node.domain for node in fragment.all_nodes()} - {""}:
        version = fragment.opset_imports[domain]
        if g.model.opset_imports.setdefault(domain, version) != version:
            raise Refusal(f"The domain {domain!r} is used at two versions. Use one throughout.")
    sizes = {str(dim): dim for value in inputs for dim in value.dims}
    _forget_other_sizes(fragment, sizes)
    known = dict(zip(fragment.outputs, results, strict=True))
    written = fragment.opset_imports.get("", g.opset)
    if not all(_is_transparent(node, known, written) for node in fragment):
        _require_opset(fragment, written, g.opset)
        values = g.custom_op(_OPAQUE_DOMAIN, "Fragment", *inputs, outputs=results)
        _FRAGMENT.set(g.emitted[-1], fragment)
        return values

    ours: dict[Any, Any] = {None: None, **dict(zip(fragment.inputs, inputs, strict=True))}
    for node in fragment:
        types = [known.get(value) or _type_of(g, value, sizes) for value in node.outputs]
        ours.update(zip(node.outputs, _emit(g, node, [ours[value] for value in node.inputs], types)))
    return [ours[value] for value in fragment.outputs]


def inline_opaque_subgraphs(g: Builder) -> None:
    """Replaces each opaque node by the nodes that it holds. No pass may run after this."""
    model = g.model
    if model.opset_imports.pop(_OPAQUE_DOMAIN, None) is None:
        return
    for opaque in [node for node in model.graph.all_nodes() if node.domain == _OPAQUE_DOMAIN]:
        fragment = _FRAGMENT.of(opaque)
        results = [Value(old.typed, old.name) for old in outputs_of(opaque)]
        fragment.extend(
            [ir.Node("", "Identity", [x], outputs=[y]) for x, y in zip(fragment.outputs, results)]
        )
        fragment.outputs.clear()
        ir.convenience.replace_all_uses_with(list(fragment.inputs), opaque.inputs)  # type: ignore[arg-type]
        for node in fragment.all_nodes():
            ORIGIN.set(node, origin_of(opaque))
            node.metadata_props.update(opaque.metadata_props)
        nodes = list(fragment)
        fragment.remove(nodes)
        assert opaque.graph is not None
        opaque.graph.insert_before(opaque, nodes)
        ir.convenience.replace_all_uses_with(opaque.outputs, results, replace_graph_outputs=True)
        opaque.graph.remove(opaque, safe=True)


def _forget_other_sizes(fragment: ir.Graph, sizes: dict[str, Size]) -> None:
    """Drops the names that inference made up: equal names in two fragments would claim equal sizes."""
    carried = (value for graph in fragment.subgraphs() for value in graph.inputs)
    for value in [*carried, *(value for node in fragment.all_nodes() for value in node.outputs)]:
        if value.shape is not None:
            value.shape = ir.Shape(
                [d if isinstance(d, int) or str(d) in sizes else None for d in value.shape]
            )


def _require_opset(fragment: ir.Graph, written: int, opset: int) -> None:
    """Refuses an opaque fragment that would need respelling for the file's opset, as no pass looks inside."""
    for node in fragment.all_nodes():
        if node.domain or not onnx.defs.has(node.op_type):
            continue
        is_respelt = has_old_form(node.op_type, written) != has_old_form(node.op_type, opset)
        is_respelt &= opset < written or node.op_type not in _ONLY_EXTENDED
        if is_respelt or (opset < written and not is_valid_at(node, opset)):
            raise Refusal(
                f"It uses {node.op_type} of opset {written}, which cannot be converted to {opset} here. "
                f"Pass opset_version={written}."
            )


def _is_transparent(node: ir.Node, known: dict[ir.Value, Type], written: int) -> bool:
    """Whether passes can read the node: it is typed, has no subgraph or strings, and has a known form."""
    typed = (v in known or (isinstance(v.type, ir.TensorType) and v.shape is not None) for v in node.outputs)
    has_body = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    has_text = any(value.dtype == DType.STRING for value in node.outputs)
    is_known = bool(node.domain) or (onnx.defs.has(node.op_type) and not has_old_form(node.op_type, written))
    return all(typed) and not has_body and not has_text and is_known


def _type_of(g: Builder, value: ir.Value, sizes: dict[str, Size]) -> Type:
    assert value.dtype is not None and value.shape is not None
    return Type(
        value.dtype, g.known_dims([d if isinstance(d, int) else sizes.get(str(d)) for d in value.shape])
    )


def _emit(g: Builder, node: ir.Node, inputs: list[Any], types: list[Type]) -> Sequence[Value]:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if node.domain:
        version = g.model.opset_imports[node.domain]
        values = g.custom_op(node.domain, node.op_type, *inputs, outputs=types, version=version)
        g.emitted[-1].attributes.update(node.attributes)
    elif node.op_type == "Constant":
        (content,) = attributes.values()
        return [g.constant(content.numpy() if "value" in attributes else np.array(content), types[0].dtype)]
    elif node.op_type == "CastLike":
        return [g.cast(inputs[0], inputs[1].dtype)]
    else:
        values = g.op(node.op_type, *inputs, outputs=types, **attributes)
    g.emitted[-1].metadata_props.update(node.metadata_props)
    return values
