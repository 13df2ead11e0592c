"""The model as `torch.export` captures it. fx2onnx has no use for this, but tools built on torch.onnx do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.onnx._internal.exporter import _flags as onnx_flags

from fx2onnx.capture.eager import left_as_found
from fx2onnx.capture.environment import replaced
from fx2onnx.capture.source import Source
from fx2onnx.signature import Signature
from fx2onnx.structure import map_leaves


class _Calling(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = lambda *args, **kwargs: function(*args, **kwargs)


def export_with_torch(source: Source, signature: Signature) -> ExportedProgram:
    """Its inputs are in the order of the model's parameters."""
    dynamic, shapes = {entry.path: entry.dimensions for entry in signature.inputs}, ShapesCollection()

    def copied(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().clone()
            shapes[leaf] = dict.fromkeys(dynamic.get(path, ()), Dim.AUTO)
        return leaf

    args, kwargs = source.parameters.unbind(
        map_leaves(copied, signature.ordered_arguments()), source.calls[0]
    )
    module = source.model if isinstance(source.model, nn.Module) else _Calling(source.model)
    with left_as_found(source.model), replaced(onnx_flags, "_is_onnx_exporting", True):
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
