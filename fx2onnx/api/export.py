"""`export`: capture, interpret, optimise."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO

from fx2onnx.api.default_check import check_by_default
from fx2onnx.api.program import Program
from fx2onnx.capture.environment import interrupts
from fx2onnx.core.warning import warn
from fx2onnx.extensions import registered
from fx2onnx.passes.quantization.settings import Quantization, quantization_of
from fx2onnx.pipeline.options import Options
from fx2onnx.pipeline.preparation import prepare, weights_to_stream
from fx2onnx.pipeline.quantization.calls import check_calibration
from fx2onnx.pipeline.quantizing import quantized_export
from fx2onnx.pipeline.stages import Converted, convert
from fx2onnx.serialization import check_destination
from fx2onnx.serialization.checkpoint import Checkpoint
from fx2onnx.targets import target_named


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
    verify: bool | None = None,
    custom_translation_table: Mapping[Any, Callable[..., Any]] | None = None,
    state_as_inputs: bool = False,
    native_dtypes: bool = False,
    weights: Checkpoint | None = None,
    intermediates: Sequence[str] | Mapping[str, str] = (),
    quantize: str | Quantization | None = None,
    calibration: Iterable[Any] | None = None,
) -> Program:
    """Exports a model to ONNX. The model and the arguments are left as they were.

    Args:
        model: An `nn.Module`, a function, an `fx.GraphModule`, an `ExportedProgram`, or TorchScript.
        args: The positional arguments of an example call.
        f: Where to save the result, if anywhere.
        kwargs: The keyword arguments of that call.
        examples: Further calls, each a tuple like `args`, or a dict by parameter name.
            Whatever differs between the calls stays variable in the graph.
        dynamic_shapes: The dynamic sizes, as `torch.onnx.export` takes them, or "auto" for all that can be.
        dynamic_axes: The older way to declare them, by input and output name.
        input_names: Names for the first graph inputs. The others are named after the parameters.
        output_names: Names for the first graph outputs.
        opset_version: From 11 to 23.
        target: "portable" for standard operators only, "onnxruntime" for whatever is fastest there, or
            "openvino", "tensorrt", "web" or "tract" for the standard operators which that runtime has.
        optimize: Whether to run the optimising passes.
        external_data: Whether weights go in a data file. By default only if one file would exceed 2 GB.
        verify: Whether to compare the graph with eager PyTorch before saving. By default it is compared
            briefly if the export rewrote the model's Python or merged paths through it, or if
            the target is OpenVINO or tract and that is installed. The graph then runs there too.
        custom_translation_table: ONNX Script functions to use for some operators.
        state_as_inputs: Whether the buffers that `forward` updates are inputs as well as outputs.
        native_dtypes: Whether to keep dtypes that ONNX Runtime's CPU provider has no kernel for.
        weights: For a model on the meta device: a safetensors file, index or folder to stream them from.
        intermediates: Inner values to add as the last outputs, as `explain` names them: a module ("layer1.0")
            or a step ("bn1:rsqrt"). A dict gives each a name: {"inverse_deviation": "bn1:rsqrt"}.
        quantize: "int8", "int4", "float16" or a `Quantization`. Unless `verify` is False, the result must
            stay within a budget of error. `program.quantization` says what was done.
        calibration: Calls like those of `examples`, on real data, to fit the quantization to.

    Raises:
        ExportError: Naming each problem, its place in the model, and a remedy.
    """
    options = Options(
        input_names=input_names or (),
        output_names=output_names or (),
        dynamic_shapes=dynamic_shapes,
        dynamic_axes=dynamic_axes or {},
        opset_version=opset_version,
        target=target_named(target, native_dtypes),
        optimize=optimize,
        extensions=registered(custom_translation_table),
        state_as_inputs=state_as_inputs,
        intermediates=intermediates,
        quantize=quantization_of(quantize),
    )
    check_calibration(calibration, options.quantize is not None)
    source, options = prepare(model, args, kwargs, examples, options)
    streamed = {} if weights is None else weights_to_stream(source, weights, bool(verify))
    if isinstance(f, str | bytes | os.PathLike):
        check_destination(f)

    with interrupts.guarded():
        program = Program(*convert(source, options, streamed))
        for problem in program.conversion.warnings:
            warn(problem, stacklevel=2)
        if verify:
            program.verify()
        elif verify is None and (unverified := check_by_default(program)):
            program.conversion.warnings.add(unverified)
            warn(unverified, stacklevel=2)
        if options.quantize:
            program = _quantized(program, calibration, is_checked=verify is None or bool(verify))
        if f is not None:
            interrupts.deliver()
            program._write(program.model, f, external_data=external_data)
    return program


def _quantized(program: Program, calibration: Any, *, is_checked: bool) -> Program:
    """The float program quantized, with any further warnings issued."""
    issued = set(program.conversion.warnings)
    converted = quantized_export(
        Converted(program.model, program.conversion), calibration, measures=is_checked
    )
    result = Program(*converted)
    for problem in result.conversion.warnings:
        if problem not in issued:
            warn(problem, stacklevel=3)
    if is_checked:
        result._check_quantization()
    return result
