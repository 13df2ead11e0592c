"""Sources in Python code: `file.py:name` and `package.module:name`."""

import importlib
import importlib.util
import inspect
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fx2onnx.cli.loading.problems import bad_input, existing_file, failing_as, suggestion
from fx2onnx.cli.loading.source import LoadedSource, SourceRequest, warn_of_random_weights
from fx2onnx.core.signature import Call

_IMPORT_REMEDY = (
    "It must import cleanly here: install what it needs, "
    "and keep a script's own work under `if __name__ == '__main__':`."
)


def load_python(request: SourceRequest) -> LoadedSource:
    """The module that `file.py:name` or `package.module:name` is or builds, with its own example."""
    place, _, name = request.name.rpartition(":")
    module = _import_file(Path(place)) if place.lower().endswith(".py") else _import_module(place)
    found = _look_up(module, name, place)
    model = _build(found, name, request.arguments, getattr(module, "__file__", None))
    if inspect.isclass(found) and not request.has_weights and next(model.parameters(), None) is not None:
        warn_of_random_weights(f"{name} is newly made, unless its constructor loads them")
    # The methods of torch.onnx.ExportableModule, with which a model states its own input.
    if not callable(example_arguments := getattr(model, "example_arguments", None)):
        return LoadedSource.of(model)
    with failing_as(f"{name}.example_arguments() failed", "It must return (args, kwargs)."):
        args, kwargs = example_arguments()
        dynamic_shapes = getattr(model, "dynamic_shapes", lambda: None)()
        return LoadedSource.of(model, Call(tuple(args), dict(kwargs or {})), dynamic_shapes)


def _import_file(path: Path) -> ModuleType:
    """Imports a file as Python would run it: beside its neighbours, and inside its package if any."""
    file = existing_file(path, "source file").resolve()
    root = file.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    _make_importable(Path.cwd(), root, file.parent)
    name = ".".join([*file.parent.relative_to(root).parts, file.stem.replace(".", "_")])
    name = name.removesuffix(".__init__")
    while name in sys.modules:  # the user's tokenize.py must not replace the standard library's
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with failing_as(f"Cannot import {path}", _IMPORT_REMEDY, code_in=str(file)):
        spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        remedy = "Write file.py:name or package.module:name."
        raise bad_input(f"{name!r} is neither a .py file nor the name of a module", remedy)
    _make_importable(Path.cwd())
    with failing_as(f"Cannot import {name}", f"Check its spelling. {_IMPORT_REMEDY}"):
        return importlib.import_module(name)


def _make_importable(*folders: Path) -> None:
    for folder in map(str, folders):
        if folder not in sys.path:
            sys.path.insert(0, folder)


def _look_up(module: ModuleType, name: str, place: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key in dir(found) if _may_be_model(key, getattr(found, key, None), module)]
            remedy = suggestion(part, known) or "Name a module, a class, or a function that returns a module."
            raise bad_input(f"{place} has nothing named {name!r}", remedy)
        found = getattr(found, part)
    return found


def _may_be_model(name: str, value: object, module: ModuleType) -> bool:
    is_own = str(getattr(value, "__module__", "")).startswith(module.__name__)
    return not name.startswith("_") and (isinstance(value, torch.nn.Module) or (callable(value) and is_own))


def _build(found: Any, name: str, arguments: Call, file: str | None) -> torch.nn.Module:
    if isinstance(found, torch.nn.Module):
        if arguments.args or arguments.kwargs:
            raise bad_input(f"{name} is a module that is already built", "Drop --arg, or name its class.")
        return found
    model = found
    if callable(found):
        remedy = f"Give its arguments with --arg, one each: {name}{_parameters_of(found)}"
        with failing_as(f"Cannot build the model with {name}", remedy, code_in=file):
            model = found(*arguments.args, **arguments.kwargs)
    if not isinstance(model, torch.nn.Module):
        what = f"{name} gives a {type(model).__name__}, not a torch.nn.Module"
        raise bad_input(what, "Name a module, its class, or a function that returns one.")
    return model


def _parameters_of(function: Any) -> str:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # built-ins have none
        return "(...)"
    return f"({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})"
