"""The causes in a graph that is not what we export now: an older, edited or other exporter's file."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from torch import fx

from fx2onnx.core.errors import brief
from fx2onnx.core.fx_graph import ancestors_of
from fx2onnx.runtime.probe import RunFailure, as_tensor
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.diagnosis.records import Diagnosis, Finding, Mismatch, location_of
from fx2onnx.verification.diagnosis.steps import Steps, diagnosis_at
from fx2onnx.verification.diagnosis.value_matching import ValueIndex

_WEIGHTS_REMEDY = "Compare with the weights that the graph was exported from, or export again."
_ROUNDED_TO_HALF = 1e-2


def is_as_we_export(subject: GraphUnderTest, exported: GraphUnderTest) -> bool:
    return _is_built_alike(subject, exported) and next(_differing_constants(subject, exported), None) is None


def blame_the_weights(mismatch: Mismatch, exported: GraphUnderTest) -> Finding | None:
    """For a graph that differs from ours in its weights alone."""
    if not _is_built_alike(mismatch.subject, exported):
        return None
    differing = {
        v.name: node for node, v in _differing_constants(mismatch.subject, exported) if "name" in v.meta
    }
    if not differing:
        return None
    (name, node), *others = differing.items()
    what = f"{name} and {len(others)} more differ" if others else f"{name} differs"
    explanation = f"The cause is the weights: the graph is built as it should be, but {what} from the model's"
    return Finding(
        Diagnosis("weights", name or "", node.op_type, location_of(node)), explanation, _WEIGHTS_REMEDY
    )


def blame_the_graph(mismatch: Mismatch, steps: Steps) -> Finding:
    model = mismatch.subject.model
    maker = brief(f"{model.producer_name or 'an unknown exporter'} {model.producer_version or ''}")
    history = f"The file, written by {maker}, is not" if mismatch.is_file else "The graph is no longer"
    explanation = f"{history} what fx2onnx exports for this model"
    remedy = "Check that it was made from this model in this mode, or export again."
    try:
        step = steps.first_to_diverge()
    except RunFailure as failure:
        node = failure.node
        if node is None:
            return Finding(Diagnosis("graph"), explanation, remedy)
        diagnosis = Diagnosis("graph", "", brief(f"{node.op_type} {node.name or ''}"), location_of(node))
        return Finding(diagnosis, explanation, remedy, "cannot be computed at these sizes")
    if step is not None and (name := _absent_weight(step, model, steps.values)):
        explanation = f"The cause seems to be the weights: no tensor in the graph has the values of {name}"
        return Finding(replace(diagnosis_at(step, "weights"), culprit=name), explanation, _WEIGHTS_REMEDY)
    return Finding(diagnosis_at(step, "graph"), explanation, remedy, "is nowhere in the graph")


def _absent_weight(step: fx.Node, model: ir.Model, values: dict[fx.Node, Any]) -> str | None:
    if any("batch_norm" in str(user.target) for user in step.users):
        return None  # exporters fold that into the weights
    constants = [source for source in step.all_input_nodes if source.meta.get("constant")]
    weights = [node for node in step.graph.find_nodes(op="get_attr") if node in ancestors_of(constants)]
    stored = [value.const_value for value in model.graph.initializers.values() if value.const_value]
    for node in weights:
        tensor, name = values[node], node.meta["weight"].name
        alike = [as_tensor(t) for t in stored if t.size == tensor.numel() and t.dtype.is_floating_point()]
        # Exporters transpose and reshape weights, so the order of the elements does not count.
        pool = ValueIndex(
            (t.flatten().sort()[0], 0 if t.dtype == tensor.dtype else _ROUNDED_TO_HALF) for t in alike
        )
        if name and alike and not pool.holds(tensor.flatten().sort()[0]):
            return name
    return None


def _is_built_alike(subject: GraphUnderTest, exported: GraphUnderTest) -> bool:
    return _outline(subject.model.graph) == _outline(exported.model.graph)


def _outline(graph: ir.Graph) -> list[Any]:
    """The nodes and their wiring, without names or the content of constants."""
    numbers: dict[ir.Value | None, int] = {value: index for index, value in enumerate(graph.inputs)}

    def numbered(values: Any) -> list[int]:
        return [numbers.setdefault(value, len(numbers)) for value in values]

    nodes = [
        (node.op_type, numbered(node.inputs), numbered(node.outputs), _attributes(node))
        for node in graph.all_nodes()
    ]
    return [nodes, numbered(graph.outputs)]


def _attributes(node: ir.Node) -> dict[str, bytes]:
    """Serialised, since a file holds floats in single precision."""
    plain = (a for a in node.attributes.values() if a.type != ir.AttributeType.GRAPH)
    return {a.name: ir.serde.serialize_attribute(a).SerializeToString() for a in plain}


def _differing_constants(
    subject: GraphUnderTest, exported: GraphUnderTest
) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Of two graphs that are built alike: our constants that the other lacks, each with its first reader."""
    compared = set()
    for theirs, ours in zip(subject.model.graph.all_nodes(), exported.model.graph.all_nodes()):
        for other, own in zip(theirs.inputs, ours.inputs):
            if own and other and own.const_value is not None and own not in compared:
                compared.add(own)
                if other.const_value is None or not _is_same(own.const_value, other.const_value):
                    yield ours, own


def _is_same(first: ir.TensorProtocol, second: ir.TensorProtocol) -> bool:
    return (first.dtype, first.shape) == (second.dtype, second.shape) and first.tobytes() == second.tobytes()
