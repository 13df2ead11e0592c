"""Runs an `fx.GraphModule` under the tracer, keeping its nodes' source locations."""

import re
from collections.abc import Callable
from typing import Any

from torch import fx

from fx2onnx.capture.environment.locations import FrameKind, frame_kind_of, relative_path
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.errors import Location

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
    """A function that runs the module's graph, node by node, under the active tracer."""

    def run(*args: Any) -> Any:
        interpreter = _Replay(module)
        interpreter.extra_traceback = False
        return interpreter.run(*args)

    return run


def _location_of(node: fx.Node) -> Location | None:
    """The innermost user frame of a node's stack trace, or None if it has no trace."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [f for f in frames if frame_kind_of(f[0]) is FrameKind.USER] or frames
    if not frames:
        return None
    name, kind = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", ""))
    path, line = frames[-1]
    return Location(
        name, getattr(kind, "__name__", kind).rpartition(".")[2], relative_path(path), int(line), path
    )
