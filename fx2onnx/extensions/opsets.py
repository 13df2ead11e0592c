"""Brings recorded nodes to the opset of the export, and infers their types."""

import functools

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from fx2onnx.core.errors import Refusal

# The opsets at which an operator changed its meaning, though not its inputs or defaults.
_CHANGED_AT = {"GroupNormalization": 21, "RoiAlign": 16}


def typed_at_opset(model: ir.Model, opset: int) -> ir.Graph:
    """The model's graph at this opset. Each node's `version` is the opset that it was written for."""
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    nodes = [node for node in model.graph.all_nodes() if not node.domain]
    misfit = next((node for node in nodes if not _means_the_same(node, opset)), None)
    if misfit is None:
        return ir.serde.deserialize_model(_inferred(ir.serde.serialize_model(model))).graph

    written = misfit.version or opset
    refusal = Refusal(
        f"Its translation uses {misfit.op_type} of opset {written}, which cannot be converted to {opset}. "
        f"Write it with onnxscript.opset{opset}, or change opset_version."
    )
    if not all(_means_the_same(node, written) for node in nodes):
        raise refusal
    model.opset_imports[""] = written
    proto = _inferred(ir.serde.serialize_model(model))
    try:
        converted = ir.serde.deserialize_model(
            _inferred(onnx.version_converter.convert_version(proto, opset))
        )
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        raise refusal from None
    standard = (node for node in converted.graph.all_nodes() if not node.domain)
    if converted.graph.initializers or not all(_means_the_same(node, opset) for node in standard):
        raise refusal  # the converter passes over some attributes that the opset lacks
    return converted.graph


def _inferred(proto: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True, data_prop=True)


def _means_the_same(node: ir.Node, opset: int) -> bool:
    written = node.version or opset
    if min(written, opset) < _CHANGED_AT.get(node.op_type, 0) <= max(written, opset):
        return False
    if not onnx.defs.has(node.op_type, opset):
        return False
    (old_inputs, old), (new_inputs, new) = (
        _schema_key(node.op_type, written),
        _schema_key(node.op_type, opset),
    )
    return (
        len(node.inputs) <= len(new_inputs)
        and old_inputs[: len(node.inputs)] == new_inputs[: len(node.inputs)]
        and node.attributes.keys() <= new.keys()
        and all(new[name] == default for name, default in old.items() if name in new)
        and not (node.op_type == "Split" and len(node.inputs) == 1 and old.keys() != new.keys())
    )


@functools.cache
def _schema_key(op_type: str, opset: int) -> tuple[list[str], dict[str, onnx.AttributeProto]]:
    """The names of the inputs, and each attribute's default."""
    schema = onnx.defs.get_schema(op_type, opset)
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    return [parameter.name for parameter in schema.inputs], defaults
