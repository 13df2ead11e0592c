"""One call of `torch.onnx.export`, done by fx2onnx."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
from torch import nn
from torch.onnx import TrainingMode

from fx2onnx.api.export import export
from fx2onnx.api.program import Program
from fx2onnx.core.errors import InputError, WarningKind
from fx2onnx.core.warning import expecting
from fx2onnx.integrations.torch_onnx.arguments import Arguments
from fx2onnx.integrations.torch_onnx.artifacts import Artifacts
from fx2onnx.integrations.torch_onnx.conventions import (
    drop_state_outputs,
    drop_unused_inputs,
    write_out_shared_literals,
)
from fx2onnx.serialization import check_destination


def export_for_torch(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Program | None:
    """Does one call of `torch.onnx.export`, with the `given` arguments over the backend's `defaults`."""
    arguments = Arguments.of(given)
    arguments.require_supported(defaults)
    if isinstance(arguments.f, (str, os.PathLike)):
        check_destination(arguments.f)
    call = arguments.call()
    options = arguments.options(call, defaults)
    if labels := arguments.axis_labels(call, options):
        options["dynamic_axes"] = labels.of_inputs()

    with _in_mode(arguments), Artifacts(arguments).recording() as artifacts:
        program = export(arguments.model, call.args, kwargs=call.kwargs, **options)
        drop_state_outputs(program)
        write_out_shared_literals(program)
        if labels:
            labels.label_outputs(program.model.graph)
        _set_custom_opsets(program.model, arguments.custom_opsets or {})
        artifacts.add(program)
    if arguments.f is None:
        return program
    model = _model_to_save(program, arguments, arguments.weight_names(call))
    if arguments.is_legacy:
        drop_unused_inputs(model.graph)
        if labels:
            labels.label_inputs(model.graph)
    program._write(model, arguments.f, external_data=_wants_external_data(arguments, defaults))
    return None if arguments.is_legacy else program


@contextmanager
def _in_mode(arguments: Arguments) -> Iterator[None]:
    """Sets the model's mode as torch would: eval by default for the TorchScript exporter, else as found."""
    if not arguments.is_legacy:
        yield
        return
    model, mode = arguments.model, arguments.training
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = {module: module.training for module in modules if hasattr(module, "training")}  # unless frozen
    try:
        if found and mode != TrainingMode.PRESERVE:
            model.train(mode == TrainingMode.TRAINING)
        with expecting(WarningKind.TRAINING):
            yield
    finally:
        for module, was_training in found.items():
            module.training = was_training


def _set_custom_opsets(model: ir.Model, versions: Mapping[str, int]) -> None:
    if standard := [domain for domain in versions if domain in ("", "ai.onnx")]:
        raise InputError(f"custom_opsets cannot set the standard domain {standard[0]!r}. Use opset_version.")
    model.opset_imports.update({d: version for d, version in versions.items() if d in model.opset_imports})


def _wants_external_data(arguments: Arguments, defaults: Mapping[str, Any]) -> bool | None:
    """`external_data` for saving. In torch, False means "if needed", and dynamo defaults to True."""
    if arguments.external_data is not None:
        return arguments.external_data or None
    is_default = not arguments.is_legacy and isinstance(arguments.f, (str, os.PathLike))
    return defaults.get("external_data", (is_default and os.fspath(arguments.f) != os.devnull) or None)


def _model_to_save(program: Program, arguments: Arguments, names: Mapping[str, str]) -> ir.Model:
    stored = bool(arguments.export_params)
    # In files of the TorchScript exporter, weights that are left out are always inputs.
    as_inputs = bool(arguments.keep_initializers_as_inputs) or (arguments.is_legacy and not stored)
    model = program._model_to_save(stored, as_inputs)
    weights = {value.name: value for value in (*model.graph.inputs, *model.graph.initializers.values())}
    for old, new in names.items():
        if old in weights:
            weights[old].name = new
    return model
