"""Puts together a source, its weights and its inputs."""

import functools
import os
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fx2onnx.cli.loading.calibration import calls_from, normalization_named
from fx2onnx.cli.loading.calls import InputBinder
from fx2onnx.cli.loading.exported_source import load_exported
from fx2onnx.cli.loading.hub_source import load_hub
from fx2onnx.cli.loading.input_specs import InputSpec, parse_input_specs
from fx2onnx.cli.loading.options import SourceOptions
from fx2onnx.cli.loading.problems import bad_input, existing_file
from fx2onnx.cli.loading.python_source import load_python
from fx2onnx.cli.loading.saved_sources import load_pickled, load_torchscript, refuse_weights
from fx2onnx.cli.loading.source import LoadedSource, SourceRequest, call_of_literals
from fx2onnx.cli.loading.tensor_files import Format, format_of
from fx2onnx.cli.loading.vision_sources import load_timm, load_torchvision
from fx2onnx.cli.loading.weights import can_stream, load_weights
from fx2onnx.core.pytree import map_leaves
from fx2onnx.core.signature import Call
from fx2onnx.serialization.checkpoint import Checkpoint
from fx2onnx.serialization.samples import SampleFiles

Loader = Callable[[SourceRequest], LoadedSource]
_LOADER_OF_PREFIX: dict[str, Loader] = {"timm": load_timm, "torchvision": load_torchvision}
_SUFFIXES = (".pt", ".pt2", ".pth", ".bin", ".ckpt", ".safetensors", ".jit", ".torchscript")


@dataclass(frozen=True)
class PreparedModel:
    """A model that is ready to run, with at least one example call."""

    model: Callable[..., Any]
    calls: list[Call]
    dynamic_shapes: Any
    source: LoadedSource
    checkpoint: Checkpoint | None = None  # to stream, if the model stays on the meta device

    def calibration(
        self, settings: Any, files: SampleFiles | None, pixels: str | None
    ) -> Iterable[Any] | None:
        """The calls to fit a quantization with these settings to. They are read as they are needed."""
        if settings is not None and self.source.calibration_calls is not None:
            return self.source.calibration_calls(settings, [files] if files else None)
        normalization = self.source.normalization if pixels is None else normalization_named(pixels)
        bind = InputBinder(self.source.signature).call_from
        return calls_from(files, self.calls[0], bind, normalization) if files else None


def load(
    options: SourceOptions, *, may_stream: bool = False, default_inputs: Sequence[str] = ()
) -> PreparedModel:
    """The model and the example calls that the options describe.

    With `may_stream`, a model that is built on the meta device stays there if its weights allow.
    `default_inputs` are written like `--input`, and serve if neither the options nor the source have any.
    """
    torch.manual_seed(0)  # so that the same command writes the same bytes
    specs = parse_input_specs(options.input_specs or [])
    source = load_hub(options, may_stream) if options.is_from_hub else _load_local_or_vision(options)

    if source.example is not None and not specs and not options.input_files:
        calls, dynamic_shapes = [source.example], source.dynamic_shapes
    else:
        if not specs and not options.input_files:
            specs = _named_as(source, parse_input_specs(list(default_inputs)))
        calls, dynamic_shapes = InputBinder(source.signature, options.allow_pickle).bind(
            specs, options.input_files or []
        )
    checkpoint = source.checkpoint if options.is_from_hub else _prepare(source.model, options, may_stream)
    if options.dtype:
        calls = [_converted(call, getattr(torch, options.dtype)) for call in calls]
    return PreparedModel(source.model, calls, dynamic_shapes, source, checkpoint)


def _named_as(source: LoadedSource, specs: list[InputSpec]) -> list[InputSpec]:
    """The specs, bound by position unless all are named after parameters: a graph may rename inputs."""
    are_parameters = all(spec.name in source.signature.parameters for spec in specs)
    return specs if are_parameters else [replace(spec, name=None) for spec in specs]


def _load_local_or_vision(options: SourceOptions) -> LoadedSource:
    for name in ("task", "revision", "part", "last_token_logits", "trust_remote_code"):
        if getattr(options, name):
            raise bad_input(f"--{name.replace('_', '-')} is for hf: sources only", "Leave it out.")
    loader, name = _loader_of(options.source)
    arguments = call_of_literals(options.arguments or [])
    has_weights = options.weights is not None
    if options.weights_key and not has_weights and loader is not load_pickled:
        raise bad_input(
            "--weights-key names a part of a checkpoint, but none is given", "Add --weights FILE."
        )
    return loader(SourceRequest(name, arguments, has_weights, options.weights_key, options.allow_pickle))


def _loader_of(source: str) -> tuple[Loader, str]:
    prefix, colon, name = source.partition(":")
    suffix = Path(source).suffix.lower()
    if colon and prefix in _LOADER_OF_PREFIX:
        return _LOADER_OF_PREFIX[prefix], name
    if suffix == ".py":
        raise bad_input(f"{source} does not say which model to take", f"Add its name: {source}:MyModel.")
    if os.path.isfile(os.path.expanduser(source)) or suffix in _SUFFIXES:
        return _loader_of_file(existing_file(Path(source), "source file")), source
    file, _, member = os.path.expanduser(source).rpartition(":")
    if zipfile.is_zipfile(file) and format_of(Path(file), "source file") is Format.TORCHSCRIPT:
        return functools.partial(load_torchscript, Path(file), member), source
    if not colon:
        kinds = [
            "model.pt",
            "model.pt2",
            "file.py:name",
            "package.module:name",
            "hf:ID",
            *(f"{p}:NAME" for p in _LOADER_OF_PREFIX),
        ]
        raise bad_input(f"{source!r} is not a source", f"Write one of {', '.join(kinds)}.")
    return load_python, source


def _loader_of_file(path: Path) -> Loader:
    """The loader for a file's content."""
    is_named_pt2 = path.suffix.lower() == ".pt2"
    if is_named_pt2 and not zipfile.is_zipfile(path):
        return load_exported  # which knows the remedy
    found = format_of(path, "source file")
    if found is Format.TORCHSCRIPT:
        return functools.partial(load_torchscript, path, "")
    if found is Format.EXPORTED_PROGRAM or is_named_pt2:
        return load_exported
    return load_pickled if found is Format.PICKLE else refuse_weights


def _prepare(model: Any, options: SourceOptions, may_stream: bool) -> Path | None:
    """Sets the mode, dtype and weights. Returns the checkpoint if it is left to be streamed."""
    if isinstance(model, torch.export.ExportedProgram):
        if options.train or options.dtype:
            what = f"{options.source} has its mode and dtypes built in, so --train and --dtype cannot apply"
            raise bad_input(what, "Set them before torch.export.export, or name the model's code instead.")
        model = model.module()  # which shares the program's weights
    else:
        model = getattr(model, "__self__", model)
        model.train(options.train)
        if options.dtype:  # before loading, so that wide weights are not rounded on their way in
            _convert_weights(model, getattr(torch, options.dtype))
    if options.weights and may_stream and not options.weights_key and can_stream(model, options.weights):
        return options.weights
    if options.weights:
        load_weights(model, options.weights, options.weights_key, options.allow_pickle)
    return None


def _convert_weights(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Converts floating-point weights. Unlike `model.to(dtype)`, it leaves complex ones complex."""
    methods = {torch.float16: model.half, torch.bfloat16: model.bfloat16, torch.float64: model.double}
    methods.get(dtype, model.float)()


def _converted(call: Call, dtype: torch.dtype) -> Call:
    def convert(_: object, leaf: Any) -> Any:
        return leaf.to(dtype) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf

    return map_leaves(convert, call)
