"""`export`: capture, interpret, optimise."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

from torch.onnx import ExportableModule

from fx2onnx.capture.environment import without_garbage_collection
from fx2onnx.capture.source import Source
from fx2onnx.capture.trace import Lessons, capture
from fx2onnx.capture.weights import Members
from fx2onnx.checkpoint import read_checkpoint, streamed_weights
from fx2onnx.conversion import Conversion, SizesMustBeStatic
from fx2onnx.customization import registered
from fx2onnx.errors import ExportWarning, InputError
from fx2onnx.integrations.transformers import recognise_caches, unsaved_buffers
from fx2onnx.interpreter.weights import Replacements
from fx2onnx.options import Options
from fx2onnx.program import Program


def export(
    model: Any,
    args: Any = (),
    f: str | os.PathLike[str] | BinaryIO | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    examples: Sequence[Any] = (),
    dynamic_shapes: Any = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset_version: int | None = None,
    target: str = "portable",
    optimize: bool = True,
    external_data: bool | None = None,
    verify: bool = False,
    custom_translation_table: Mapping[Any, Callable[..., Any]] | None = None,
    state_as_inputs: bool = False,
    native_dtypes: bool = False,
    weights: str | os.PathLike[str] | None = None,
) -> Program:
    """Exports a model to ONNX. The model and the arguments are left as they were.

    Args:
        model: An `nn.Module`, a function, an `fx.GraphModule` or an `ExportedProgram`.
        args: The positional arguments of an example call.
        f: Where to save the result, if anywhere.
        kwargs: The keyword arguments of that call.
        examples: Further calls, each a tuple like `args`, or a dict by parameter name.
            Whatever differs between the calls stays variable in the graph.
        dynamic_shapes: The dynamic sizes, as `torch.onnx.export` takes them, or "auto" for all that can be.
        dynamic_axes: The older way to declare them, by input and output name.
        input_names: Names for the first graph inputs. The others are named after the parameters.
        output_names: Names for the first graph outputs.
        opset_version: From 17 to 23.
        target: "portable" for standard operators only, or "onnxruntime" for whatever is fastest there.
        optimize: Whether to run the optimising passes.
        external_data: Whether weights go in a sidecar file. By default only if one file would exceed 2 GB.
        verify: Whether to compare the graph with eager PyTorch before saving.
        custom_translation_table: ONNX Script functions to use for some operators.
        state_as_inputs: Whether the buffers that `forward` updates are inputs as well as outputs.
        native_dtypes: Whether to keep dtypes that ONNX Runtime's CPU provider has no kernel for.
        weights: For a model on the meta device: a safetensors file, index or folder to stream them from.

    Raises:
        ExportError: Naming each problem, its place in the model, and a remedy.
    """
    if isinstance(model, ExportableModule) and isinstance(args, tuple) and not args and not kwargs:
        args, kwargs = model.example_arguments()
        input_names, output_names = input_names or model.input_names(), output_names or model.output_names()
        dynamic_shapes = model.dynamic_shapes() if dynamic_shapes is None else dynamic_shapes
    options = Options(
        input_names=input_names or (),
        output_names=output_names or (),
        dynamic_axes=dynamic_axes or {},
        opset_version=opset_version,
        target=target,
        optimize=optimize,
        extensions=registered(custom_translation_table),
        state_as_inputs=state_as_inputs,
        native_dtypes=native_dtypes,
    )
    recognise_caches()
    source = Source(model, args, kwargs, examples)
    streamed = {} if weights is None else _streamed(source, weights, verify)
    if source.is_training():
        message = (
            "The model is in training mode, so dropout and batch statistics are exported. Call model.eval()."
        )
        warnings.warn(message, ExportWarning, stacklevel=2)

    with without_garbage_collection():
        program = _trace_and_convert(source, dynamic_shapes, options, streamed)
    for problem in program.conversion.warnings:
        warnings.warn(str(problem), ExportWarning, stacklevel=2)
    if verify:
        program.verify()
    if f is not None:
        program.save(f, external_data=external_data)
    return program


def _streamed(source: Source, checkpoint: str | os.PathLike[str], verify: bool) -> Replacements:
    members = Members(source.model)
    if not any(tensor.is_meta for tensor in members.tensors.values()):
        raise InputError("`weights` is for a model on the meta device. Load them into this one instead.")
    if verify:
        raise InputError("PyTorch cannot run a model on the meta device to verify it. Leave verify off.")
    if not (stored := streamed_weights(members.tensors, read_checkpoint(checkpoint))):
        raise InputError(f"{checkpoint} holds none of the model's tensors. Use the names of its state dict.")
    return {**stored, **unsaved_buffers(members.modules)}


def _trace_and_convert(
    source: Source, dynamic_shapes: Any, options: Options, weights: Replacements
) -> Program:
    lessons = Lessons()
    while True:
        signature = source.signature(dynamic_shapes, options.dynamic_axes, options.input_names)
        captured = capture(
            source, signature, lessons, options.state_as_inputs, options.extensions.operators()
        )
        conversion = Conversion(source, signature, captured, options, weights)
        try:
            return Program(conversion.to_onnx(), conversion)
        except SizesMustBeStatic as needed:
            lessons.static_dimensions |= needed.names
