"""Diagnoses a foreign graph: an older, edited or other exporter's file, unlike what we export now."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from torch import fx

from fx2onnx.core.errors import brief
from fx2onnx.core.fx_graph import ancestors_of
from fx2onnx.core.onnx_graph import structural_key
from fx2onnx.runtime.probe import RunFailure, as_tensor
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.diagnosis.records import Diagnosis, Finding, Mismatch, location_of
from fx2onnx.verification.diagnosis.steps import TraceDiagnoser, diagnosis_at
from fx2onnx.verification.diagnosis.value_matching import ValueIndex

_WEIGHTS_REMEDY = "Compare with the weights that the graph was exported from, or export again."
_ROUNDED_TO_HALF = 1e-2


def is_as_we_export(tested: GraphUnderTest, exported: GraphUnderTest) -> bool:
    """Whether a graph has the structure and the constants of our own export."""
    return _is_built_alike(tested, exported) and next(_differing_constants(tested, exported), None) is None


def diagnose_weights(mismatch: Mismatch, exported: GraphUnderTest) -> Finding | None:
    """The finding for a graph that differs from our export in its weights alone, otherwise None."""
    if not _is_built_alike(mismatch.tested, exported):
        return None
    differing = {
        v.name: node for node, v in _differing_constants(mismatch.tested, exported) if "name" in v.meta
    }
    if not differing:
        return None
    (name, node), *others = differing.items()
    what = f"{name} and {len(others)} more differ" if others else f"{name} differs"
    explanation = f"The cause is the weights: the graph is built as it should be, but {what} from the model's"
    return Finding(
        Diagnosis("weights", name or "", node.op_type, location_of(node)), explanation, _WEIGHTS_REMEDY
    )


def diagnose_graph(mismatch: Mismatch, diagnoser: TraceDiagnoser) -> Finding:
    """The finding for a graph that is built unlike our export. The operator is found by its values."""
    model = mismatch.tested.model
    maker = brief(f"{model.producer_name or 'an unknown exporter'} {model.producer_version or ''}")
    history = f"The file, written by {maker}, is not" if mismatch.is_file else "The graph is no longer"
    explanation = f"{history} what fx2onnx exports for this model"
    remedy = "Check that it was made from this model in this mode, or export again."
    try:
        step = diagnoser.first_to_diverge()
    except RunFailure as failure:
        node = failure.node
        if node is None:
            return Finding(Diagnosis("graph"), explanation, remedy)
        diagnosis = Diagnosis("graph", "", brief(f"{node.op_type} {node.name or ''}"), location_of(node))
        return Finding(diagnosis, explanation, remedy, "cannot be computed at these sizes")
    if step is not None and (name := _absent_weight(step, model, diagnoser.values)):
        explanation = f"The cause seems to be the weights: no tensor in the graph has the values of {name}"
        return Finding(replace(diagnosis_at(step, "weights"), culprit=name), explanation, _WEIGHTS_REMEDY)
    return Finding(diagnosis_at(step, "graph"), explanation, remedy, "is nowhere in the graph")


def _absent_weight(step: fx.Node, model: ir.Model, values: dict[fx.Node, Any]) -> str | None:
    """The name of a weight that `step` reads and whose values no initializer has, if any."""
    if any("batch_norm" in str(user.target) for user in step.users):
        return None  # exporters fold that into the weights
    constants = [source for source in step.all_input_nodes if source.meta.get("constant")]
    ancestors = ancestors_of(constants)
    weights = [node for node in step.graph.find_nodes(op="get_attr") if node in ancestors]
    stored = [value.const_value for value in model.graph.initializers.values() if value.const_value]
    for node in weights:
        tensor, name = values[node], node.meta["weight"].name
        alike = [as_tensor(t) for t in stored if t.size == tensor.numel() and t.dtype.is_floating_point()]
        # Exporters transpose and reshape weights, so the order of the elements does not count.
        value_index = ValueIndex(
            (t.flatten().sort()[0], 0 if t.dtype == tensor.dtype else _ROUNDED_TO_HALF) for t in alike
        )
        if name and alike and not value_index.holds(tensor.flatten().sort()[0]):
            return name
    return None


def _is_built_alike(tested: GraphUnderTest, exported: GraphUnderTest) -> bool:
    return structural_key(tested.model.graph) == structural_key(exported.model.graph)


def _differing_constants(
    tested: GraphUnderTest, exported: GraphUnderTest
) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Our constants that differ in a graph of the same structure, each with its first consumer."""
    compared = set()
    for theirs, ours in zip(tested.model.graph.all_nodes(), exported.model.graph.all_nodes()):
        for other, own in zip(theirs.inputs, ours.inputs):
            if own and other and own.const_value is not None and own not in compared:
                compared.add(own)
                if other.const_value is None or not _is_same(own.const_value, other.const_value):
                    yield ours, own


def _is_same(first: ir.TensorProtocol, second: ir.TensorProtocol) -> bool:
    return (first.dtype, first.shape) == (second.dtype, second.shape) and first.tobytes() == second.tobytes()
