"""From what the user passed to what is traced: the model, its example calls, and weights to stream."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.onnx import ExportableModule

from fx2onnx.capture.environment.module_state import ModuleState
from fx2onnx.capture.inputs.source import Source
from fx2onnx.core.errors import InputError
from fx2onnx.core.plugins import load_plugins
from fx2onnx.interpreter.weights import Replacements
from fx2onnx.pipeline.options import Options
from fx2onnx.serialization.checkpoint import (
    Checkpoint,
    ConvertedCheckpoint,
    converted_weights,
    read_checkpoint,
    streamed_weights,
)


def prepare(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, examples: Sequence[Any], options: Options
) -> tuple[Source, Options]:
    """The source to trace. An `ExportableModule` that is given no call brings its own, and its options."""
    load_plugins()
    if isinstance(model, ExportableModule) and isinstance(args, tuple) and not args and not kwargs:
        args, kwargs = model.example_arguments()
        shapes = options.dynamic_shapes
        options = replace(
            options,
            input_names=options.input_names or model.input_names() or (),
            output_names=options.output_names or model.output_names() or (),
            dynamic_shapes=model.dynamic_shapes() if shapes is None else shapes,
        )
    return Source(model, args, kwargs, examples), options


def weights_to_stream(source: Source, checkpoint: Checkpoint, verify: bool) -> Replacements:
    """The checkpoint's tensors for a model on the meta device, each read only when it is written."""
    module_state = ModuleState(source.model)
    if not any(tensor.is_meta for tensor in module_state.tensors.values()):
        raise InputError("`weights` is for a model on the meta device. Load them into this one instead.")
    if verify:
        raise InputError("PyTorch cannot run a model on the meta device to verify it. Leave verify off.")
    if isinstance(checkpoint, ConvertedCheckpoint):
        return converted_weights(module_state.tensors, checkpoint)
    if not (stored := streamed_weights(module_state.tensors, read_checkpoint(checkpoint))):
        raise InputError(f"{checkpoint} holds none of the model's tensors. Use the names of its state dict.")
    for plugin in load_plugins():
        stored |= plugin.computed_buffers(module_state.modules)
    return stored
