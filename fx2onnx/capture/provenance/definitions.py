"""Which line of an operator's definition, ours or PyTorch's, asks for each of its steps."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import PurePath
from types import FrameType
from typing import Any

import torch
from torch._ops import OpOverload

from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.fx_graph import last_node, nodes_after

_FOLDERS = (
    os.path.join(PurePath(__file__).parents[2], "decompositions", ""),
    *(os.path.join(os.path.dirname(torch.__file__), name, "") for name in ("_decomp", "_refs")),
)


def logging_definitions(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a dispatch function so that it leaves a path and a line in `meta["defined_at"]`."""

    def noted(tracer: Tracer, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        graph = tracer.graph
        last = last_node(graph)
        result = dispatch(tracer, op, args, kwargs)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not frame.f_code.co_filename.startswith(_FOLDERS):
            frame = frame.f_back
        if frame is not None:
            for node in nodes_after(last, graph):
                node.meta.setdefault("defined_at", (frame.f_code.co_filename, frame.f_lineno))
        return result

    return noted
