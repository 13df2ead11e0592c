"""The model as `torch.export` captures it. fx2onnx has no use for this, but tools built on torch.onnx do."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx, nn
from torch._ops import OpOverload
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.onnx._internal.exporter import _flags as onnx_flags
from torch.utils import _pytree as pytree

from fx2onnx.capture.environment.eager import copied, preserving_state
from fx2onnx.capture.environment.patches import patched
from fx2onnx.capture.inputs.source import Source, in_parameter_order
from fx2onnx.core.errors import brief
from fx2onnx.core.pytree import leaves, map_leaves
from fx2onnx.core.signature import Call, Signature


class ValueNames(NamedTuple):
    """The ONNX values of the traced steps. torch.onnx's verifier pairs nodes with values by name."""

    steps: Mapping[
        str, Sequence[str | None]
    ]  # by `operator_family`, the value of each call, where it is known
    results: Sequence[str]
    taken: Collection[str]


def operator_family(node: fx.Node) -> str | None:
    """The name that an operator shares with its overloads and its in-place variant."""
    return node.target._schema.name.removesuffix("_") if isinstance(node.target, OpOverload) else None


def export_with_torch(source: Source, signature: Signature, names: ValueNames) -> ExportedProgram:
    """A program that takes the graph's call, and whose nodes are named after the graph's values."""
    program = source.exported_program
    if program is None:
        try:
            program = _exported(source, signature)
        except Exception as error:
            return _EagerProgram(source, f"{type(error).__name__}: {brief(error)}")
    elif not _is_misleading(program.graph, names):
        return program
    named = copy.copy(program)
    named.module = functools.partial(_renamed_module, program, names)  # type: ignore[method-assign]
    return named


class _Calling(nn.Module):
    """Takes any call, and returns the graph's outputs. torch.export knows fewer containers than fx2onnx."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> list[Any]:
        results = (leaf for _, leaf in leaves(self.model(*args, **kwargs)))
        return [leaf for leaf in results if isinstance(leaf, (torch.Tensor, int, float, torch.SymInt))]


def _exported(source: Source, signature: Signature) -> ExportedProgram:
    dynamic, shapes = {entry.path: entry.dimensions for entry in signature.inputs}, ShapesCollection()

    def declared(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().clone()
            shapes[leaf] = dict.fromkeys(dynamic.get(path, ()), Dim.AUTO)
        return leaf

    arguments = map_leaves(declared, signature.arguments)
    args, kwargs = in_parameter_order(source.parameters, source.parameters.unbind(arguments, source.calls[0]))
    with preserving_state(source.model), patched(onnx_flags, "_is_onnx_exporting", True):
        if isinstance(source.model, nn.Module):
            program = torch.export.export(source.model, args, kwargs, dynamic_shapes=shapes)
            if None not in program.graph.output_node().args[0]:
                return program
        return torch.export.export(_Calling(source.model), args, kwargs, dynamic_shapes=shapes)


def _true_names(graph: fx.Graph, names: ValueNames) -> dict[fx.Node, str]:
    calls = defaultdict(list)
    for node in graph.nodes:
        calls[operator_family(node)].append(node)
    found = {
        node: name
        for kind, ours in names.steps.items()
        if len(calls[kind]) == len(ours)
        for node, name in zip(calls[kind], ours)
        if name
    }
    results = [node for node in pytree.tree_leaves(graph.output_node().args) if node is not None]
    if len(results) == len(names.results):
        found |= {node: name for node, name in zip(results, names.results) if isinstance(node, fx.Node)}
    return found


def _is_misleading(graph: fx.Graph, names: ValueNames) -> bool:
    true = _true_names(graph, names)
    calls = (node for node in graph.nodes if node.op == "call_function")
    return any(node.name in names.taken and node.name != true.get(node) for node in calls)


def _renamed_module(program: ExportedProgram, names: ValueNames, **options: Any) -> fx.GraphModule:
    module = program.module(**options)
    true = _true_names(module.graph, names)
    taken = {*names.taken, *(node.name for node in module.graph.nodes)}
    others = {node.name for node in module.graph.nodes if node.op != "call_function"}
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        if (name := true.get(node, "")).isidentifier() and name not in others:
            node.name = name
        elif node.name in names.taken:
            while name in taken or not name.isidentifier():
                name = f"{name if name.isidentifier() else node.name}_eager"
            taken.add(name)
            node.name = name
    module.recompile()
    return module


class _EagerProgram(ExportedProgram):
    """For a model that torch.export cannot capture: what the verifier needs, done by the model itself."""

    def __init__(self, source: Source, obstacle: str) -> None:
        self._source, self._obstacle = source, obstacle
        self._example_inputs = in_parameter_order(source.parameters, source.calls[0])

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"There is no {name}, since torch.export fails on the model. {self._obstacle}")

    def __str__(self) -> str:
        return f"The eager model, since torch.export fails on it. {self._obstacle}"

    def module(self, check_guards: bool = True) -> Any:
        return _EagerModule(self._source)

    def _get_flat_args_with_check(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], None]:
        call = in_parameter_order(self._source.parameters, Call(args, kwargs))
        return tuple(leaf for _, leaf in leaves(call)), None


class _EagerModule(nn.Module):
    """Its graph is empty, so the verifier finds no inner value to compare."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.graph, self._source = fx.Graph(), source

    def forward(self, *args: Any, **kwargs: Any) -> list[Any]:
        args, kwargs = copied((args, kwargs))
        with preserving_state(self._source.model), torch.no_grad():
            return _Calling(self._source.model)(*args, **kwargs)
