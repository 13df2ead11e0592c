"""Models that are graphs already: `fx.GraphModule` and `ExportedProgram`."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from fx2onnx.capture.environment.locations import FrameKind, frame_kind_of, relative_path
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.errors import InputError, Location
from fx2onnx.core.signature import Call, Dimension

_FRAME = re.compile(r'File "(.+?)", line (\d+)')


class _Replay(fx.Interpreter):
    """Runs a graph under the tracer, crediting each node to the line that it was first traced from."""

    def run_node(self, n: fx.Node) -> Any:
        locator = active_tracer().locator
        outer, locator.stated = locator.stated, _location_of(n) or locator.stated
        result = super().run_node(n)
        locator.stated = outer  # not on failure, where it is the place to report
        return result


def replay(module: fx.GraphModule) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        interpreter = _Replay(module)
        interpreter.extra_traceback = False
        return interpreter.run(*args)

    return run


def _location_of(node: fx.Node) -> Location | None:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [f for f in frames if frame_kind_of(f[0]) is FrameKind.USER] or frames
    if not frames:
        return None
    name, kind = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", ""))
    path, line = frames[-1]
    return Location(
        name, getattr(kind, "__name__", kind).rpartition(".")[2], relative_path(path), int(line), path
    )


def example_of(program: ExportedProgram) -> Call:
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
