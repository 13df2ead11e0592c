"""The inner values of a finished model."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fx2onnx.api.exported_program import ValueNames, operator_family
from fx2onnx.builder import origin_of
from fx2onnx.core.errors import InputError, brief
from fx2onnx.core.types import TensorType
from fx2onnx.passes.rewriter.provenance import history_of
from fx2onnx.pipeline.conversion import Conversion


def with_outputs(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """A copy of the model that computes just these values of its main graph."""
    copy = model.clone()
    graph = copy.graph
    values = _values_by_name(graph)
    if unknown := [name for name in names if name not in values]:
        raise InputError(
            f"The graph has no value called {brief(repr(unknown[0]))}. Print program.model for the names, "
            "or export with `intermediates` to keep one that the passes remove."
        )
    graph.outputs.clear()
    graph.outputs.extend(values[name] for name in names)
    return RemoveUnusedNodesPass()(copy).model


def values_of_steps(model: ir.Model, conversion: Conversion) -> ValueNames:
    """The values that are sure to be traced steps' results. One that a pass has touched may not be."""
    graph, values = model.graph, _values_by_name(model.graph)
    removals = history_of(model).values()
    doubtful = {removal.step for removal in removals} | {removal.into for removal in removals}
    for node in graph:
        # A step that ends in an output lends its name to one of its helpers.
        if origin_of(node).passes or any(value.is_graph_output() for value in node.outputs):
            doubtful.add(origin_of(node).step)

    steps = defaultdict[str, list[str | None]](list)
    for step in conversion.captured.graph.nodes:
        if kind := operator_family(step):
            producer = values[step.name].producer() if step.name in values else None
            is_result = producer is not None and origin_of(producer).step == step.name
            is_sure = is_result and step.name not in doubtful and isinstance(step.meta["type"], TensorType)
            steps[kind].append(step.name if is_sure and "within" not in step.meta else None)
    results = [value.name or "" for value in graph.outputs[: len(conversion.signature.outputs)]]
    return ValueNames(steps, results, values.keys())


def _values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    values = (
        *graph.inputs,
        *graph.initializers.values(),
        *(value for node in graph for value in node.outputs),
    )
    return {value.name: value for value in values if value.name}
