"""The names of a graph's outputs, of its state, and of the outputs' dynamic axes."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch

from fx2onnx.builder import Builder, outputs_of
from fx2onnx.capture.driver import Captured
from fx2onnx.core.errors import InputError, brief
from fx2onnx.core.signature import Output, Signature, State, default_name
from fx2onnx.core.symbolic import Size, dimension_name, symbols_of
from fx2onnx.passes.legalize.naming import UniqueNames, name_everything
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.pipeline.options import Options

_LONGEST_SIZE_NAME = 500


def complete_signature(
    signature: Signature, captured: Captured, options: Options, initial_state: Mapping[str, torch.Tensor]
) -> None:
    """Adds to the signature what only the trace can tell: the inputs' final sizes, outputs and state."""
    for entry in signature.inputs:
        captured.sizes.update(entry)
    state_names, names = _claim_names(signature, captured, options)
    results: Any = captured.graph.output_node().args[0]
    outputs = [Output(name, node.meta["type"].dtype.is_complex) for name, node in zip(names, results)]
    count = len(captured.result_paths)
    signature.outputs = outputs[:count]
    signature.state = [
        State(name, initial_state[update.name], output, options.state_as_inputs)
        for name, update, output in zip(state_names, captured.updates, outputs[count:])
    ]
    signature.intermediates = outputs[count + len(captured.updates) :]


def name_values(conversion: Conversion, g: Builder) -> None:
    """The pass that gives every value, node and output axis its final name."""
    name_everything(g.model, [output.name for output in conversion.signature.graph_outputs])
    for value in outputs_of(g.model.graph):
        if g.sizes.definitions and not value.typed.container:
            value.shape = ir.Shape([_in_input_sizes(g, dim) for dim in value.dims])
        name_axes(value, conversion.options.dynamic_axes.get(value.name or ""))


def _in_input_sizes(g: Builder, dim: Size) -> int | str:
    """A size's name with its abbreviations written out, if it then follows from the inputs and is short."""
    if isinstance(dim, int):
        return dim
    name, symbols = dimension_name(dim.expr), symbols_of(dim.expr)
    while defined := {s.name: g.sizes.definitions[s] for s in symbols if s in g.sizes.definitions}:
        written = {short: dimension_name(expr) for short, expr in defined.items()}
        name = written.get(name) or " ".join(
            f"( {written[t]} )" if t in written else t for t in name.split(" ")
        )
        symbols = frozenset(s for s in symbols if s.name not in defined).union(
            *map(symbols_of, defined.values())
        )
        if len(name) > _LONGEST_SIZE_NAME:
            return dimension_name(dim.expr)
    return name if symbols <= g.sizes.input_axes.keys() else dimension_name(dim.expr)


def _claim_names(signature: Signature, captured: Captured, options: Options) -> tuple[list[str], list[str]]:
    """The names of the state's inputs, and of all outputs. The user's go first, and ours avoid them."""
    given = options.output_names
    wanted = [
        *map(default_name, captured.result_paths),
        *(f"{update.name}.next" for update in captured.updates),
    ]
    if len(given) > len(wanted):
        raise InputError(
            f"There are {len(given)} output_names for {len(wanted)} outputs. Give at most one each."
        )
    input_names = [entry.name for entry in signature.inputs]
    inner = [intermediate.name for intermediate in captured.intermediates]
    chosen = inner if isinstance(options.intermediates, Mapping) else []
    if clash := next((name for name in (*given, *chosen) if name in input_names), None):
        raise InputError(f"An input is called {clash!r} already. Give the output another name.")
    unique = UniqueNames([*input_names, *given, *chosen])
    state_names = [unique.claim(update.name) for update in captured.updates]
    names = [*given, *map(unique.claim, wanted[len(given) :]), *(chosen or map(unique.claim, inner))]
    if unknown := [name for name in options.dynamic_axes if name not in (*input_names, *names)]:
        raise InputError(
            f"dynamic_axes names {unknown[0]!r}, which is no input or output. "
            f"Use one of {brief([*input_names, *names])}, or set input_names and output_names."
        )
    return state_names, names


def name_axes(value: ir.Value, axes: object) -> None:
    """Gives a value's dynamic axes the names that `dynamic_axes` asks for. A static size stays as it is."""
    if isinstance(axes, Mapping) and value.shape is not None:
        rank = len(value.shape)
        names = {axis % rank: name for axis, name in axes.items() if axis in range(-rank, rank)}
        value.shape = ir.Shape(
            [d if isinstance(d, int) else names.get(a, d) for a, d in enumerate(value.shape)]
        )
