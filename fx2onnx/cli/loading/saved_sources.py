"""Sources in files: TorchScript archives and pickled models."""

import importlib
import zipfile
from pathlib import Path
from typing import NoReturn

import torch

from fx2onnx.capture.torchscript.interception import through_its_module
from fx2onnx.cli.loading.checkpoints import module_in
from fx2onnx.cli.loading.problems import bad_input, failing_as, suggestion
from fx2onnx.cli.loading.source import LoadedSource, SourceRequest, require_no_arguments
from fx2onnx.cli.loading.tensor_files import read_tensors
from fx2onnx.core.signature import signature_of


def load_torchscript(path: Path, member: str, request: SourceRequest) -> LoadedSource:
    """The module in an archive of `torch.jit.save`, or the submodule or method that `member` names."""
    require_no_arguments(request, path)
    remedy = "It must be whole, and need no operators of a library. If it does, load it in a file.py:name."
    with failing_as(f"Cannot load the TorchScript model {path}", remedy):
        _import_operators_for(path)
        found = torch.jit.load(path, map_location="cpu")
    for part in member.split(".") if member else ():
        found = _member_of(found, part, path)
    method = found if isinstance(found, torch.ScriptMethod) else _member_of(found, "forward", path)
    model = through_its_module(method) if found is method else found
    return LoadedSource(model, signature_of(method))


def load_pickled(request: SourceRequest) -> LoadedSource:
    """The model in a file of `torch.save`, which may be a training checkpoint."""
    path = Path(request.name).expanduser()
    content = read_tensors(path, "source file", request.allows_code)
    if (model := module_in(content, path, None if request.has_weights else request.key)) is None:
        refuse_weights(request)
    require_no_arguments(request, path)
    return LoadedSource.of(model)


def refuse_weights(request: SourceRequest) -> NoReturn:
    """Raises for a source that is only weights."""
    remedy = f"Name the model's code and load the file into it: file.py:MyModel --weights {request.name}."
    raise bad_input(f"{request.name} looks like weights, which are not a model by themselves", remedy)


def _member_of(module: torch.jit.ScriptModule, name: str, path: Path) -> torch.jit.ScriptModule:
    known = (
        [*module._c._method_names(), *dict(module.named_children())]
        if isinstance(module, torch.nn.Module)
        else []
    )
    if name not in known:
        remedy = f"Name a method or a submodule, as in {path}:NAME. {suggestion(name, known)}"
        raise bad_input(f"The TorchScript model {path} has no {name}", remedy)
    return getattr(module, name)


def _import_operators_for(path: Path) -> None:
    """Imports torchvision if the archive's code calls its operators, as a detector's does."""
    with zipfile.ZipFile(path) as archive:
        sources = (archive.read(name) for name in archive.namelist() if name.endswith(".py"))
        if any(b"ops.torchvision." in source for source in sources):
            importlib.import_module("torchvision")
