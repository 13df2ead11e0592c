"""A finished model's weights: swapping them, and leaving them for the caller to supply."""

import copy
import warnings
from collections.abc import Mapping

import onnx_ir as ir
import torch

from fx2onnx.capture.weights import Members, Weight, identity_of
from fx2onnx.conversion import Conversion
from fx2onnx.errors import ExportWarning, InputError, brief


def traced_weights(conversion: Conversion) -> dict[str, Weight]:
    """The tensors of the model that the trace read, by name."""
    nodes = conversion.captured.graph.find_nodes(op="get_attr", sort=False)
    return {weight.name: weight for node in nodes if (weight := node.meta["weight"]).name}


def replacements_from(
    state_dict: Mapping[str, torch.Tensor], conversion: Conversion
) -> dict[str, torch.Tensor]:
    """The entries that the graph needs, under the one name that it has for tensors that are tied."""
    members, traced = Members(conversion.source.model), traced_weights(conversion)
    name_of = {identity_of(weight.tensor): name for name, weight in traced.items()}
    aliases = {
        key: name_of.get(identity_of(tensor)) if tensor.layout == torch.strided else None
        for key, tensor in members.tensors.items()
    } | {name: name for name in traced}

    found: dict[str, torch.Tensor] = {}
    for key, tensor in state_dict.items():
        if (name := aliases.get(key)) is None:
            continue
        old = traced[name].tensor
        if not isinstance(tensor, torch.Tensor) or (tensor.dtype, tensor.shape) != (old.dtype, old.shape):
            raise InputError(f"{key} must be a {old.dtype} tensor of shape {list(old.shape)}, as at export.")
        if name in found and not _same(found[name], tensor):
            raise InputError(
                f"{key} is tied to {name}, but they are given different values. Give one of them."
            )
        if not (traced[name].is_baked_in and _same(old, tensor)):
            found[name] = tensor
    if unknown := [key for key in state_dict if key not in aliases]:
        message = f"The model has no tensor called {brief(', '.join(map(str, unknown)))}. Those are skipped."
        warnings.warn(message, ExportWarning, stacklevel=3)
    return found


def has_folded_weights(model: ir.Model) -> bool:
    return any("lazy_steps" in value.meta for value in model.graph.initializers.values())


def with_open_weights(model: ir.Model, conversion: Conversion, *, stored: bool, as_inputs: bool) -> ir.Model:
    """A view of the model for saving. Literals, and weights that the model's Python read, stay constants."""
    graph, traced = model.graph, traced_weights(conversion)
    open_names = {name for name, weight in traced.items() if not weight.is_baked_in}
    weights = {value: None for value in graph.initializers.values() if value.meta.get("name") in open_names}
    view = copy.copy(model)
    view.graph = ir.GraphView(  # type: ignore[assignment]
        [*graph.inputs, *(weights if as_inputs else ())],
        graph.outputs,
        nodes=graph,
        initializers=[value for value in graph.initializers.values() if stored or value not in weights],
        name=graph.name,
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
        metadata_props=graph.metadata_props,
    )
    return view


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return identity_of(a) == identity_of(b) or torch.equal(a.cpu(), b.cpu())
