"""From a call of a program to the inputs of its graph."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from fx2onnx.capture.inputs.source import in_parameter_order
from fx2onnx.core.errors import InputError
from fx2onnx.core.pytree import leaves, map_leaves
from fx2onnx.core.signature import Call, Signature


def feeds_of(model: ir.Model, signature: Signature, example: Call, call: Call) -> dict[str, Any]:
    """The value of each input of the model, by the name that it has now."""
    names = [value.name or "" for value in model.graph.inputs]
    original = [entry.name for entry in signature.inputs] + [s.name for s in signature.state if s.is_input]
    if names != original and not call.args and call.kwargs.keys() == set(names):
        return call.kwargs
    try:
        feeds = signature.feeds(call)
    except InputError:
        if call.kwargs or (nested := _nested(signature, example, call.args)) is None:
            raise
        feeds = signature.feeds(nested)
    if len(names) == len(original) and set(names) != set(original):
        return {name: feeds[old] for name, old in zip(names, original)}
    return {name: feeds[name] for name in names if name in feeds}


def _nested(signature: Signature, example: Call, flat: Sequence[Any]) -> Call | None:
    """torch.onnx's tools pass a program the leaves of a call, with or without those that are None."""
    parameters = signature.parameters
    ordered = parameters.bind(in_parameter_order(parameters, parameters.unbind(signature.arguments, example)))
    paths = [path for path, leaf in leaves(ordered) if leaf is not None]
    given = [leaf for leaf in flat if leaf is not None]
    if len(given) != len(paths) or any(path != () for leaf in given for path, _ in leaves(leaf)):
        return None
    arguments = map_leaves(dict(zip(paths, given)).get, signature.arguments)
    return parameters.unbind(arguments, example)
