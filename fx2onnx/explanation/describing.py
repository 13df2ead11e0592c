"""Turns the traced operations into records."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from fx2onnx.capture.provenance.aten_kernels import Dispatch, dispatches_of, python_decomposition
from fx2onnx.capture.provenance.call_log import CallLog
from fx2onnx.capture.provenance.elementary import Elementary, tensors_of
from fx2onnx.capture.provenance.example_sizes import ExampleSizes, Unknown
from fx2onnx.capture.provenance.operations import TracedOperation, operations_of
from fx2onnx.capture.state import Update
from fx2onnx.core.errors import Location
from fx2onnx.core.op_schemas import PLACEMENT, arguments_of, name_of
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.pytree import flattened, map_nested
from fx2onnx.core.symbolic import Symbolic
from fx2onnx.core.types import SequenceType, TensorType
from fx2onnx.explanation.convolution import CONVOLUTIONS, equivalent_of
from fx2onnx.explanation.costs import CostCounter
from fx2onnx.explanation.places import (
    kernel_of,
    operator_name,
    place_of_function,
    place_of_line,
    place_of_lowering,
)
from fx2onnx.explanation.records import Operation, Outcome, Place, Step, enclosing_modules, is_readable
from fx2onnx.lowering import LOWERINGS, Lowering


class Describer:
    """Describes the operations in a call log, which holds only part of the model if the trace failed."""

    def __init__(
        self, call_log: CallLog, custom_lowerings: Mapping[Any, Lowering], updates: Sequence[Update]
    ) -> None:
        self._call_log, self._lowerings = call_log, {**LOWERINGS, **custom_lowerings}
        self._updated = {update.after: update.name for update in updates}
        elementary = Elementary(call_log.tracer)
        self._example = ExampleSizes(call_log.tracer.shape_env)
        self._counter = CostCounter(self._example, elementary)
        self._classes = {name: type(module) for module, name in call_log.module_state.modules.items()}
        devices = (tensor.device for tensor in call_log.module_state.tensors.values() if not tensor.is_meta)
        self._device = next(devices, torch.device("cpu"))
        self._dispatches: dict[Any, list[Dispatch]] = {}
        self.operations = operations_of(call_log, elementary)

    def describe(self, operation: TracedOperation, outcome: Outcome) -> Operation:
        """The full record of one traced operation."""
        count = self._counter.count(operation.own_nodes, operation.enclosures)
        arguments = self._at_the_example(operation)
        name, dispatches = name_of(operation.target), self._dispatches_of(operation.target, arguments)
        has_equivalent = name in CONVOLUTIONS and arguments is not None
        definitions = (
            map(python_decomposition, (operation.target, *(d.op for d in dispatches))) if name else ()
        )
        parameters, buffers = self._weights_of(operation)
        return replace(
            self.at(operation.location, operation.full_name, operator_name(operation.target), outcome),
            arguments={key: self._shown(arg) for key, arg in _given(operation).items()},
            results=tuple(self._shown(result) for result in operation.results if result is not None),
            inside=tuple(self._enclosure(*enclosure) for enclosure in operation.enclosures),
            steps=tuple(self._steps(operation)),
            equivalent=equivalent_of(name, arguments) if has_equivalent else "",  # type: ignore[arg-type]
            decomposition=next(map(place_of_function, filter(None, definitions)), None),
            lowerings=tuple(dict.fromkeys(filter(None, self._lowerings_of(operation)))),
            kernels=tuple(map(kernel_of, dispatches)),
            multiply_adds=count.multiply_adds,
            caveat=count.caveat,
            parameters=parameters,
            buffers=buffers,
        )

    def at(self, location: Location, name: str, operator: str, outcome: Outcome) -> Operation:
        """An operation of which only the place is known."""
        source = replace(place_of_line(location.path, location.line), file=location.file)
        owner = location.module
        if not location.file.startswith("torch/"):
            enclosing = reversed(enclosing_modules(location.module))
            owner = next((module for module in enclosing if not self._is_torchs(module, location)), "")
        return Operation(name, operator, location.module, source, owner, onnx=outcome)

    def module_types(self) -> dict[str, str]:
        """The class name of each module. For an ExportedProgram or TorchScript, these come from its nodes."""
        known = {name: kind for name, kind in self._classes.items() if not _hides_the_class(kind)}
        real = {name: kind.__name__ for name, kind in known.items()}
        return {o.location.module: o.location.module_type for o in self.operations} | real

    def _is_torchs(self, module: str, location: Location) -> bool:
        kind = self._classes.get(module, nn.Module)
        if _hides_the_class(kind):
            return module == location.module and hasattr(nn, location.module_type)
        return kind.__module__.startswith("torch.")

    def _at_the_example(self, operation: TracedOperation) -> dict[str, Any] | None:
        with suppress(Unknown):
            return {key: self._example(arg) for key, arg in operation.arguments.items()}
        return None

    def _dispatches_of(self, target: Any, arguments: dict[str, Any] | None) -> list[Dispatch]:
        if name_of(target) is None:
            return []
        key = target, *(arguments or {}).values()
        if key not in self._dispatches:
            self._dispatches[key] = dispatches_of(target, arguments, self._device)
        return self._dispatches[key]

    def _lowerings_of(self, operation: TracedOperation) -> Iterator[Place | None]:
        if operation.our_decomposition is not None:
            yield place_of_function(operation.our_decomposition)
            return
        for node in operation.calls:
            if lowering := self._lowerings.get(node.target) or self._lowerings.get(name_of(node.target)):
                yield place_of_lowering(lowering, node.target)

    def _weights_of(self, operation: TracedOperation) -> tuple[dict[str, int], dict[str, int]]:
        parameters, buffers = dict[str, int](), dict[str, int]()
        for source in (source for node in operation.own_nodes for source in node.all_input_nodes):
            if (weight := source.meta.get("weight")) is not None and weight.name:
                tensor = self._call_log.module_state.tensors.get(weight.name, weight.tensor)
                (parameters if isinstance(tensor, nn.Parameter) else buffers)[weight.name] = tensor.nbytes
        return parameters, buffers

    def _steps(self, operation: TracedOperation) -> Iterator[Step]:
        names = dict(operation.steps)
        for key, arg in reversed(operation.arguments.items()):
            items = {f"{key}[{i}]": item for i, item in enumerate(arg)} if type(arg) is tuple else {key: arg}
            names |= {item: label for label, item in items.items() if isinstance(item, fx.Node)}
        if operation.decomposition is not None:
            inputs = operation.decomposition.graph.find_nodes(op="placeholder")
            names |= {inner: names.get(x, x.name) for inner, x in zip(inputs, tensors_of(operation.calls[0]))}

        graph = operation.decomposition.graph.nodes if operation.decomposition else operation.nodes
        for node in graph if operation.steps else ():
            if node.op != "call_function" or node.target is operator.getitem:
                continue
            call = self._call(node, names)
            if node in operation.steps:
                source = place_of_line(*node.meta["defined_at"]) if "defined_at" in node.meta else None
                yield Step(names[node], call, self._shown(node), source, self._updated.get(node, ""))
            else:
                names[node] = call

    def _call(self, node: fx.Node, names: Mapping[fx.Node, str]) -> str:
        positional = [self._shown(arg, names) for arg in node.args if not isinstance(arg, fx.Graph)]
        named = [
            f"{key}={self._shown(arg, names)}" for key, arg in node.kwargs.items() if key not in PLACEMENT
        ]
        function = (name_of(node.target) or str(node.target)).rpartition(":")[2]
        return f"{function}({', '.join(positional + named)})"

    def _enclosure(self, node: fx.Node, body: fx.Graph) -> str:
        place = node.meta["location"].source
        if node.target is Primitive.LOOP:
            return f"the loop at {place}"
        return f"the {'true' if body is node.args[1] else 'false'} branch at {place}"

    def _shown(self, value: Any, names: Mapping[fx.Node, str] | None = None) -> str:
        """A value as text: a tensor by its name or type, and a complex size by its value at the example."""
        if isinstance(value, fx.Node):
            return (names or {}).get(value) or self._shown(value.meta["type"])
        if isinstance(value, (tuple, list)):
            return f"[{', '.join(self._shown(item, names) for item in value)}]"
        if isinstance(value, (TensorType, SequenceType)):
            tensor = self._shown(value.dtype) + self._shown(value.shape)
            return tensor if isinstance(value, TensorType) else f"list of {tensor}"
        text = repr(self._call_log.sizes.resolved(value)).removeprefix("torch.")
        if isinstance(value, Symbolic) and not is_readable(text):
            with suppress(Unknown):
                return f"~{self._example(value)}"
            return "?"
        return text


def _given(operation: TracedOperation) -> dict[str, Any]:
    """The operation's arguments, except those that are None or at their default."""
    known = arguments_of(operation.target) if name_of(operation.target) else ()
    defaults = {argument.name: map_nested(lambda item: item, argument.default) for argument in known}
    return {
        key: arg
        for key, arg in operation.arguments.items()
        if any(item is not None for item in flattened(arg))
        and arg != defaults.get(key)
        and key not in PLACEMENT
    }


def _hides_the_class(kind: type) -> bool:
    """Whether modules of this class stand for others, whose class only the trace tells."""
    return kind is nn.Module or issubclass(kind, torch.jit.ScriptModule)
