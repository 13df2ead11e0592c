"""How torch's exporters read `dynamic_axes`, and what they put into a file."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from fx2onnx.api.program import Program
from fx2onnx.api.weights import write_out_constants
from fx2onnx.builder.metadata import WEIGHT_NAME
from fx2onnx.core.errors import InputError, Problem, WarningKind, brief
from fx2onnx.core.signature import Dimension, Input
from fx2onnx.core.warning import warn
from fx2onnx.passes import remove_dead_code
from fx2onnx.passes.legalize.naming import UniqueNames
from fx2onnx.pipeline.naming import name_axes


class AxisLabels:
    """`dynamic_axes` as torch reads it: a name is only a label, and claims nothing about the model.

    So it may name an absent input, an axis that the model fixes, or two different sizes.
    """

    def __init__(self, dynamic_axes: Mapping[str, Any], inputs: Sequence[Input], is_legacy: bool) -> None:
        if not isinstance(dynamic_axes, Mapping):
            raise InputError('dynamic_axes must be a dict such as {"x": {0: "batch"}}.')
        self._given, self._is_legacy = dynamic_axes, is_legacy
        self._examples = {
            entry.name: entry.example
            for entry in inputs
            if dynamic_axes.get(entry.name) is not None and isinstance(entry.example, torch.Tensor)
        }

    def of_inputs(self) -> dict[str, dict[Any, Any]]:
        """The `dynamic_axes` to export with.

        Axes with one label are one dimension only if the example agrees. For the TorchScript exporter, whose
        files take any sizes, they are one only where the model needs that.
        """
        labelled = self._labelled()
        unique, names = UniqueNames([label for _, _, label, _ in labelled]), dict[Any, str]()
        declared = {name: dict(self._axes_of(name)) for name in self._examples}
        for name, axis, label, size in labelled:
            key = (label, name, axis) if self._is_legacy else (label, size)
            if label and key not in names:
                names[key] = unique.claim(label) if label in names.values() else label
            declared[name][axis] = Dimension(names.get(key, ""), declared=bool(label), may_be_fixed=True)
        return declared

    def label_outputs(self, graph: ir.Graph) -> None:
        """Labels the outputs' dynamic axes. Warns of the names that no input or output has."""
        for value in graph.outputs:
            name_axes(value, self._given.get(value.name or ""))
        known = {value.name for value in (*graph.inputs, *graph.outputs)}
        if unknown := [name for name in self._given if name not in known]:
            message = f"dynamic_axes names {brief(unknown)}, which no input or output is called. Skipped."
            warn(Problem(message, None, "", WarningKind.OMITTED), stacklevel=4)

    def label_inputs(self, graph: ir.Graph) -> None:
        """Gives the inputs' axes their labels back, except a label that the example shows to be ambiguous."""
        labelled = self._labelled()
        meanings = Counter(label for label, _ in {(label, size) for _, _, label, size in labelled})
        for value in graph.inputs:
            own = ((axis, label) for name, axis, label, _ in labelled if name == value.name)
            name_axes(value, {axis: label for axis, label in own if label and meanings[label] == 1})

    def _axes_of(self, name: str) -> Mapping[Any, Any]:
        axes = self._given[name]
        if not isinstance(axes, (Mapping, list, tuple, set, range)):
            raise InputError(f'dynamic_axes[{name!r}] cannot be {brief(repr(axes))}. Write {{0: "batch"}}.')
        return axes if isinstance(axes, Mapping) else dict.fromkeys(axes, "")

    def _labelled(self) -> list[tuple[str, int, str, int]]:
        """Each input, axis, label and size in the example. `export` deals with any other kind of entry."""
        return [
            (name, axis, label, example.shape[axis])
            for name, example in self._examples.items()
            for axis, label in self._axes_of(name).items()
            if isinstance(label, str) and axis in range(-example.ndim, example.ndim)
        ]


def drop_state_outputs(program: Program) -> None:
    """Removes the outputs for updated buffers, unless the user asked for them."""
    signature, options = program.conversion.signature, program.conversion.options
    count = max(len(signature.outputs), len(options.output_names))
    if not signature.state or not count or options.state_as_inputs or signature.intermediates:
        return

    def drop(model: ir.Model) -> None:
        graph = model.graph
        while len(graph.outputs) > count:
            graph.outputs.pop()
        remove_dead_code(model)
        for name in [name for name, value in graph.initializers.items() if not value.uses()]:
            del graph.initializers[name]

    _edit(program, drop)


def write_out_shared_literals(program: Program) -> None:
    """Makes Constant nodes of the literals that branches and loops read.

    Scripts pass the file on to `onnx.compose`, which loses track of initializers within subgraphs.
    """

    def shared(graph: ir.Graph) -> set[ir.Value]:
        literals = (value for value in graph.initializers.values() if WEIGHT_NAME not in value.meta)
        return {value for value in literals if any(node.graph is not graph for node in value.consumers())}

    def write_out(model: ir.Model) -> None:
        write_out_constants(model.graph, literals := shared(model.graph))
        for value in literals:
            del model.graph.initializers[value.name or ""]

    if shared(program.model.graph):
        _edit(program, write_out)


def drop_unused_inputs(graph: ir.Graph) -> None:
    """Removes the inputs that nothing reads, as the TorchScript exporter does once it has named them."""
    for value in [value for value in graph.inputs if not value.uses() and not value.is_graph_output()]:
        graph.inputs.remove(value)


def _edit(program: Program, edit: Callable[[ir.Model], None]) -> None:
    """Edits the model now, and again whenever the program builds it anew."""
    edit(program.model)
    program.conversion.options.extensions.passes.append(edit)
