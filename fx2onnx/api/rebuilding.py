"""Builds a program's model again from its trace, without losing what the user has done to it since."""

from collections.abc import Collection
from typing import Any

import onnx_ir as ir

from fx2onnx.core.errors import InputError, Problem
from fx2onnx.core.onnx_graph import structural_key
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.pipeline.stages import build


def has_folded_weights(model: ir.Model) -> bool:
    """Whether a pass has computed one of the model's initializers from weights."""
    return any("lazy_steps" in value.meta for value in model.graph.initializers.values())


def require_unedited(model: ir.Model, conversion: Conversion) -> None:
    """Raises unless the model computes just what the conversion builds."""
    if structural_key(model.graph) != structural_key(build(conversion).graph):
        what = "This needs the graph to be built again, which would lose the edits made to program.model"
        raise InputError.of(Problem(what, None, "Make them afterwards, or with fx2onnx.extend.add_pass."))


def take_weights(model: ir.Model, old: Conversion, new: Conversion, given: Collection[str]) -> None:
    """Gives the model the weights that `new` builds. Its nodes stay, and so do any edits to them."""
    present, rebuilt = model.graph.initializers, build(new)
    key = structural_key(rebuilt.graph)
    if key != structural_key(model.graph) and key != structural_key(build(old).graph):
        what = "The graph's nodes were chosen for the values of its weights, and do not fit the new ones"
        raise InputError.of(Problem(what, None, "Load the weights into the model, and export again."))
    weights = rebuilt.graph.initializers
    # A pass of the user's may have made any initializer from any weight.
    stale = [
        name
        for name, value in weights.items()
        if "lazy_steps" in value.meta or value.meta.get("name") in given or new.options.extensions.passes
    ]
    for name in stale:
        if name not in present or _type_of(present[name]) != _type_of(weights[name]):
            what = f"The initializer {name} has been renamed, converted or removed since the export"
            raise InputError.of(Problem(what, None, "Apply the weights before you edit program.model."))
    for name in stale:
        present[name].const_value = weights[name].const_value


def copy_labels(source: ir.Model, target: ir.Model) -> None:
    """Copies the names and declared shapes of inputs and outputs, and the model's metadata."""
    for field in ("doc_string", "domain", "ir_version", "model_version", "producer_name", "producer_version"):
        setattr(target, field, getattr(source, field))
    target.graph.name, target.graph.doc_string = source.graph.name, source.graph.doc_string
    target.metadata_props.update(source.metadata_props)
    target.graph.metadata_props.update(source.graph.metadata_props)
    target.opset_imports.update({d: v for d, v in source.opset_imports.items() if d in target.opset_imports})
    pairs = [*zip(source.graph.inputs, target.graph.inputs), *zip(source.graph.outputs, target.graph.outputs)]
    for old, new in pairs:
        new.name, new.shape, new.doc_string = old.name, old.shape, old.doc_string


def _type_of(value: ir.Value) -> tuple[Any, ...]:
    tensor = value.const_value
    return () if tensor is None else (tensor.dtype, tensor.shape.numpy())
