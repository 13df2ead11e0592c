"""Reads the example call and the dynamic dimensions that an `ExportedProgram` was saved with."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fx2onnx.core.errors import InputError
from fx2onnx.core.signature import Call, Dimension


def example_of(program: ExportedProgram) -> Call:
    """The example call that the program was exported with."""
    if program.example_inputs is None:
        raise InputError("The ExportedProgram was saved without example inputs. Pass `args`.")
    return Call(*program.example_inputs)


def dimensions_of(program: ExportedProgram) -> list[dict[int, Dimension] | None]:
    """For each leaf of the call its dynamic axes; None for a number that is not variable."""
    kinds = (spec.kind for spec in program.graph_signature.input_specs)
    placeholders = zip(program.graph.find_nodes(op="placeholder"), kinds)
    values = [node.meta.get("val") for node, kind in placeholders if kind == InputKind.USER_INPUT]

    def dimension(size: Any) -> Dimension:
        bounds = program.range_constraints.get(size.node.expr)
        # A lower bound of 2 only reflects how torch traces.
        least = int(bounds.lower) if bounds is not None and bounds.lower > 2 else 0
        most = int(bounds.upper) if bounds is not None and bounds.upper < 2**62 else None
        return Dimension(str(size.node.expr), required=False, least=least, most=most)

    def axes(value: Any) -> dict[int, Dimension] | None:
        if not isinstance(value, torch.Tensor):
            return {} if isinstance(value, (torch.SymInt, torch.SymFloat)) else None
        sizes = enumerate(value.shape)
        return {a: dimension(n) for a, n in sizes if isinstance(n, torch.SymInt) and n.node.expr.free_symbols}

    return [axes(value) for value in values]
