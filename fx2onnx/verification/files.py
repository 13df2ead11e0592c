"""Verifies a file against a model, whichever exporter wrote it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from fx2onnx.capture.inputs.source import Source
from fx2onnx.core.errors import CaptureError, InputError, Problem, UnsupportedError, brief
from fx2onnx.core.signature import Call, Dimension, Input
from fx2onnx.pipeline.options import Options
from fx2onnx.pipeline.preparation import prepare
from fx2onnx.pipeline.quantization.quantizer import PRECISION_KEY
from fx2onnx.pipeline.stages import Converted, convert
from fx2onnx.targets import target_of
from fx2onnx.verification.calls.values import Variant
from fx2onnx.verification.checker import Checker, ScriptPath
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.compare.reference import ReferenceModel
from fx2onnx.verification.compare.trial import Strictness
from fx2onnx.verification.quantized import check_quantized_file
from fx2onnx.verification.report import Report
from fx2onnx.verification.verifier import Verifier, checks_in, run_example, verify, verify_generation

_REMEDY = "Check that the file was exported from this model, with these inputs."


def load_graph(path: str | os.PathLike[str]) -> ir.Model:
    """Reads an ONNX file. Raises InputError if the file is unreadable or lacks its external data."""
    try:
        model = ir.load(path, format="protobuf")
    except OSError as error:
        raise _bad_file(f"Cannot read {path}: {error.strerror}", "Check the path.") from error
    except Exception as error:  # protobuf's errors share no narrower base
        raise _bad_file(f"{path} is not an ONNX file: {error}", "Export it again.") from error
    if not model.graph.outputs:
        raise _bad_file(f"{path} holds no graph", "Export it again.")
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and not os.path.isfile(tensor.path):
            raise _bad_file(
                f"The weights of {path} are in {tensor.location}, which is missing", "Put it there."
            )
    return model


def verify_file(
    graph: ir.Model,
    model: Any,
    calls: Sequence[Call],
    rtol: float | None = None,
    atol: float | None = None,
    reproducer: ScriptPath = None,
) -> Report:
    """Raises VerificationError unless a graph from any exporter computes what the model computes.

    Sizes vary as far as the graph declares them dynamic. A file that we quantized is held to its budget.
    """
    source, options = prepare(model, *calls[0], calls[1:], Options())
    entries = source.signature(None, {}, ()).inputs
    inputs = _paired_inputs(graph, entries)
    options = _options_like(graph, entries, inputs, options)

    program = _exported(source, options)
    if program is not None and PRECISION_KEY in graph.metadata_props:
        report = verify(*program, rtol=rtol, atol=atol, reproducer=reproducer)
        return replace(report, quantized=check_quantized_file(graph, program))
    if program is None:
        reference_model = ReferenceModel(source, source.signature(None, options.dynamic_axes, ()))
    else:
        reference_model = ReferenceModel.of(program.conversion)
    inputs |= _paired_state(graph, inputs, reference_model)
    tested = GraphUnderTest(graph, inputs, _paired_outputs(graph, reference_model))
    tested = reference_model.symbolics.runnable_part(tested)
    if misfit := tested.fixed_otherwise(reference_model.signature.feeds(calls[0])):
        what = f"The file takes {misfit.name} of the shape {misfit.shape}, and the example has another"
        raise _bad_file(what, "Give an example of that shape.")

    verifier = Verifier(
        reference_model,
        Checker(tested, Strictness(rtol, atol), reproducer, is_file=True),
        expected_failures=checks_in(*program) if program else (),
        # A file that was traced on one path lacks the model's other branches.
        own_export=GraphUnderTest.of(program.model) if program else None,
    )
    return replace(verifier.run(), tokens_checked=verify_generation(graph, reference_model))


def _exported(source: Source, options: Options) -> Converted | None:
    """Our own export of the model, which tells which sizes are worth trying and where a fault lies."""
    with suppress(CaptureError, UnsupportedError):
        return convert(source, options)
    return None


def _options_like(
    graph: ir.Model, entries: Sequence[Input], inputs: dict[str, ir.Value], options: Options
) -> Options:
    """The options under which our export has the file's opset, target and dynamic axes."""
    opset, target = graph.opset_imports.get(""), target_of(graph)
    return replace(
        options,
        dynamic_axes={e.name: _dynamic_axes(inputs[e.name], e) for e in entries if e.name in inputs},
        opset_version=opset if opset in target.opsets else None,
        target=target,
        state_as_inputs=len(_fed_by_the_caller(graph)) > len(inputs),
    )


def _dynamic_axes(value: ir.Value, entry: Input) -> dict[int, Dimension]:
    if entry.kind == "number" or value.shape is None:
        return {}
    if len(value.shape) - entry.example.is_complex() != entry.example.ndim:
        what = f"The file takes {value.name} of the shape {value.shape}, not {list(entry.example.shape)}"
        raise _bad_file(what, "Give an example of that shape.")
    names = {axis: size.value for axis, size in enumerate(value.shape) if not isinstance(size, int)}
    return {axis: Dimension(name or "", required=False, declared=bool(name)) for axis, name in names.items()}


def _fed_by_the_caller(graph: ir.Model) -> list[ir.Value]:
    return [value for value in graph.graph.inputs if value.name not in graph.graph.initializers]


def _paired_inputs(graph: ir.Model, entries: Sequence[Input]) -> dict[str, ir.Value]:
    """The file's inputs under our names: matched by name if possible, otherwise in order.

    Names come first because other exporters drop unused inputs.
    """
    values, names = _fed_by_the_caller(graph), [entry.name for entry in entries]
    by_name = {value.name: value for value in values if value.name and value.name in names}
    if len(by_name) in (len(values), len(names)):
        return by_name
    if len(values) < len(names):
        raise _misfit("inputs", values, names)
    return dict(zip(names, values))


def _paired_state(
    graph: ir.Model, inputs: dict[str, ir.Value], reference_model: ReferenceModel
) -> dict[str, ir.Value]:
    """The file's remaining inputs, under the names of the model's state."""
    rest = [value for value in _fed_by_the_caller(graph) if value not in inputs.values()]
    state = [entry.name for entry in reference_model.signature.state if entry.is_input]
    if len(rest) != len(state):
        names = [entry.name for entry in reference_model.signature.inputs]
        raise _misfit("inputs", _fed_by_the_caller(graph), names + state)
    return dict(zip(state, rest))


def _paired_outputs(graph: ir.Model, reference_model: ReferenceModel) -> dict[int, ir.Value]:
    """The file's outputs, by the position that our export gives them.

    Outputs past the model's results and its state are intermediates, which eager does not show.
    """
    values, signature = list(graph.graph.outputs), reference_model.signature
    if reference_model.conversion is None:
        results = names = run_example(
            reference_model, Variant("the example", reference_model.source.calls[0])
        ).reference.names
    else:
        results, names = ([o.name for o in part] for part in (signature.outputs, signature.graph_outputs))
    by_name = {names.index(value.name): value for value in values if value.name in names}
    if len(by_name) in (len(values), len(names)) and by_name.keys() >= set(range(len(results))):
        return dict(sorted(by_name.items()))
    if len(values) < len(results):
        raise _misfit("outputs", values, results)
    return dict(enumerate(values[: len(names) if len(values) >= len(names) else len(results)]))


def _misfit(kind: str, values: Sequence[ir.Value], names: Sequence[str]) -> InputError:
    theirs, ours = (brief(", ".join(map(str, part)) or "none") for part in ([v.name for v in values], names))
    return _bad_file(f"The file's {kind} ({theirs}) do not fit the model's ({ours})", _REMEDY)


def _bad_file(what: str, remedy: str) -> InputError:
    return InputError.of(Problem(what, None, remedy))
