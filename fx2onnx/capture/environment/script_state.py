"""The state of a `ScriptModule`, which lies in its C++ object, where no Python snapshot sees it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from fx2onnx.core.equality import same_value

# The attributes that lead from a module to a value, each with its TorchScript type.
_Path = tuple[tuple[str, Any], ...]

_NATIVE_CLASSES = "__torch__.torch.classes."


class ScriptInstance(SimpleNamespace):
    """An instance of a TorchScript class, without its methods. An archive has no Python class for it."""

    is_model_state = True  # see `reachability.kind_of_class`


def is_scripted(module: nn.Module) -> bool:
    """Whether the module's state and methods are TorchScript's. While it is traced, they are Python's."""
    return isinstance(module, torch.jit.ScriptModule) and not vars(module).get("_initializing")


def is_in_training_mode(module: nn.Module) -> bool:
    """As `module.training`, which freezing removes."""
    return getattr(module, "training", False)


def class_name_of(module: Any) -> str:
    """The name of a module's class, as it was before any scripting or tracing."""
    if isinstance(module, torch.jit.ScriptModule):
        return module._c.qualified_name.rpartition(".")[2]
    return type(module).__name__


def is_native_object(kind: Any) -> bool:
    """Whether a TorchScript type is that of a C++ class, such as the packed weights of a quantized layer."""
    return kind.kind() == "ClassType" and kind.qualified_name().startswith(_NATIVE_CLASSES)


def attributes_of(module: Any) -> dict[str, Any]:
    """A ScriptModule's attributes, but for submodules, parameters and buffers. Containers are copies."""
    found: dict[str, Any] = {}
    for path, value in _readable(module):
        table = found
        for name, _ in path[:-1]:
            table = vars(table.setdefault(name, ScriptInstance()))
        if len(path) > 1 or not (path[0][0] in module._parameters or path[0][0] in module._buffers):
            table[path[-1][0]] = value
    for name, kind in _attribute_types(module).items():
        if _is_script_class(kind):
            found.setdefault(name, ScriptInstance())
    return found


@contextmanager
def restoring_attributes(modules: Iterable[Any]) -> Iterator[None]:
    """Undoes what the block assigns to the attributes of these ScriptModules."""
    saved = [(module, list(_readable(module))) for module in modules]
    try:
        # The optimizer would otherwise specialize the model to our calls.
        with torch.jit.optimized_execution(False):
            yield
    finally:
        for module, values in saved:
            for path, value in values:
                if not _are_same(_read(module, path), value):
                    _write(module, path, value)


def _attribute_types(module: Any) -> dict[str, Any]:
    attributes = torch._C.ConcreteModuleType.from_jit_type(module._c._type()).get_attributes()  # type: ignore[attr-defined]
    return {name: kind for name, (kind, _) in attributes.items()}


def _is_script_class(kind: Any) -> bool:
    return kind.kind() == "ClassType" and not is_native_object(kind)


def _readable(module: Any) -> Iterator[tuple[_Path, Any]]:
    for path in _paths(module):
        try:
            yield path, _read(module, path)
        except RuntimeError:  # a container of instances whose class Python lacks; using it fails the trace
            continue


def _paths(module: Any) -> Iterator[_Path]:
    """The paths to the module's attributes, and to those fields of its instances that its code uses."""
    types = _attribute_types(module)
    fields = _fields_used_by(module) if any(map(_is_script_class, types.values())) else {}
    waiting: list[_Path] = [(step,) for step in types.items()]
    for path in waiting:
        kind = path[-1][1]
        if _is_script_class(kind):
            waiting += [(*path, step) for step in fields.get(kind.qualified_name(), {}).items()]
        else:
            yield path


def _fields_used_by(module: Any) -> dict[str, dict[str, Any]]:
    """The names and types of fields, by class. Python cannot ask a class type for them."""
    fields: dict[str, dict[str, Any]] = {}
    for method in module._c._method_names():
        graph = module._c._get_method(method).inlined_graph
        for node in (*graph.findAllNodes("prim::SetAttr"), *graph.findAllNodes("prim::GetAttr")):
            value = node.output() if node.outputsSize() else node.inputsAt(1)
            fields.setdefault(node.inputsAt(0).type().qualified_name(), {})[node.s("name")] = value.type()
    return fields


def _read(module: Any, path: _Path) -> Any:
    if len(path) == 1:
        return module._c.getattr(path[0][0])
    graph, value = _graph_reading(module, path)
    graph.registerOutput(value)
    return _as_function(graph)(module._c)


def _write(module: Any, path: _Path, value: Any) -> None:
    name, kind = path[-1]
    if len(path) == 1:
        module._c.setattr(name, value)
        return
    graph, owner = _graph_reading(module, path[:-1])
    graph.appendNode(graph.create("prim::SetAttr", [owner, graph.addInput().setType(kind)], 0)).s_(
        "name", name
    )
    graph.registerOutput(graph.insertConstant(0))
    _as_function(graph)(module._c, value)


def _graph_reading(module: Any, path: Sequence[tuple[str, Any]]) -> tuple[Any, Any]:
    """A graph that takes the module, and its value at the end of the path."""
    graph: Any = torch._C.Graph()
    value = graph.addInput().setType(module._c._type())
    for name, kind in path:
        value = graph.appendNode(graph.create("prim::GetAttr", [value], 1)).s_("name", name).output()
        value.setType(kind)
    return graph, value


def _as_function(graph: Any) -> Callable[..., Any]:
    return torch._C._create_function_from_graph("access", graph)


def _are_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.ScriptObject):  # wrapped anew for each read
        return True
    (first, structure), (second, other) = pytree.tree_flatten(a), pytree.tree_flatten(b)
    return structure == other and all(map(same_value, first, second))
