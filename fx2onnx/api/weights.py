"""A finished model's weights: swapping them, and leaving them for the caller to supply."""

from collections.abc import Callable, Collection, Mapping

import onnx_ir as ir
import torch

from fx2onnx.api.rebuilding import has_folded_weights
from fx2onnx.capture.environment.module_state import ModuleState, Weight
from fx2onnx.core.errors import ExportWarning, InputError, Problem, WarningKind, brief
from fx2onnx.core.tensors import identity_of
from fx2onnx.core.warning import warn
from fx2onnx.interpreter.weights import stored_form
from fx2onnx.pipeline.conversion import Conversion


class _SkippedWeights(ExportWarning, torch.onnx.errors.OnnxExporterWarning):
    """Filters written for torch.onnx's warning catch this one too."""


def traced_weights(conversion: Conversion) -> dict[str, Weight]:
    """The tensors of the model that the trace read, by name."""
    nodes = conversion.captured.graph.find_nodes(op="get_attr", sort=False)
    return {weight.name: weight for node in nodes if (weight := node.meta["weight"]).name}


def replacements_from(
    state_dict: Mapping[str, torch.Tensor], conversion: Conversion
) -> dict[str, torch.Tensor]:
    """The entries that the graph needs, under the one name that it has for tensors that are tied."""
    if not isinstance(state_dict, Mapping):
        raise InputError(f"apply_weights takes a state dict, not a {type(state_dict).__name__}.")
    module_state, traced = ModuleState(conversion.source.model), traced_weights(conversion)
    names = {identity_of(weight.tensor): name for name, weight in traced.items()}
    aliases = {
        key: names.get(identity_of(tensor)) if tensor.layout == torch.strided else None
        for key, tensor in module_state.tensors.items()
    } | {name: name for name in traced}

    found: dict[str, torch.Tensor] = {}
    for key, tensor in state_dict.items():
        if (name := aliases.get(key)) is None:
            continue
        old = traced[name].tensor
        if not isinstance(tensor, torch.Tensor) or (tensor.dtype, tensor.shape) != (old.dtype, old.shape):
            raise InputError(f"{key} must be a {old.dtype} tensor of shape {list(old.shape)}, as at export.")
        if tensor.is_meta:
            raise InputError(f"{key} is on the meta device, so it has no value to apply.")
        if name in found and not _same(found[name], tensor):
            raise InputError(
                f"{key} is tied to {name}, but they are given different values. Give one of them."
            )
        if not (traced[name].is_baked_in and _same(old, tensor)):
            found[name] = tensor
    if unknown := [key for key in state_dict if key not in aliases]:
        message = f"The model has no tensor called {brief(', '.join(map(str, unknown)))}. Those are skipped."
        warn(Problem(message, None, "", WarningKind.OMITTED), stacklevel=3, category=_SkippedWeights)
    return found


def with_open_weights(
    model: ir.Model,
    conversion: Conversion,
    rebuild: Callable[[Conversion], ir.Model],
    *,
    stored: bool,
    as_inputs: bool,
) -> ir.Model:
    """A copy of the model whose initializers, if any, are just the weights that can be replaced."""
    tensors = {name: w.tensor for name, w in traced_weights(conversion).items() if not w.is_baked_in}
    if has_folded_weights(model):
        opened = rebuild(conversion.with_weights(dict.fromkeys(tensors)))
        graph = opened.graph
        weights = [value for value in graph.inputs if "name" in value.meta and value.uses()]
        own_inputs = [value for value in graph.inputs if "name" not in value.meta]
        for value in weights if stored else ():
            content = conversion.replacements.get(value.meta["name"], tensors[value.meta["name"]])
            value.const_value = stored_form(content) if isinstance(content, torch.Tensor) else content
    else:
        opened = model.clone()
        graph, own_inputs = opened.graph, list(opened.graph.inputs)
        weights = [value for value in graph.initializers.values() if value.meta.get("name") in tensors]

    write_out_constants(graph, set(graph.initializers.values()) - set(weights))
    graph.initializers.clear()
    graph.inputs.clear()
    graph.inputs.extend([*own_inputs, *(weights if as_inputs else ())])
    for value in weights if stored else ():
        graph.register_initializer(value)
    return opened


def write_out_constants(graph: ir.Graph, constants: Collection[ir.Value]) -> None:
    """As Constant nodes, they are in the file whatever becomes of its initializers."""
    for old in [value for value in graph.initializers.values() if value in constants]:
        new = ir.Value(name=old.name, shape=old.shape, type=old.type)
        graph.insert_before(graph[0], ir.node("Constant", [], {"value": old.const_value}, outputs=[new]))
        old.replace_all_uses_with(new)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return identity_of(a) == identity_of(b) or torch.equal(a.cpu(), b.cpu())
