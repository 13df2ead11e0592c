"""Two uses of a symbol that never ask for its value: `flag is True`, and making text of a size."""

import ast
import dis
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from fx2onnx.capture.environment import replaced
from fx2onnx.capture.locations import codes_within
from fx2onnx.capture.python_flow import syntax
from fx2onnx.capture.python_flow.sites import active_sites
from fx2onnx.capture.symbols import SYMBOLIC_TYPES


@contextmanager
def watching(on_new_flag: Callable[[], None], on_text: Callable[[Any, FrameType], None]) -> Iterator[None]:
    def with_report(
        method: Callable[..., Any], report: Callable[[Any, FrameType], None]
    ) -> Callable[..., Any]:
        def reporting(symbol: Any, *args: Any) -> Any:
            if active_sites.get(None) is not None:  # and not in another thread
                report(symbol, sys._getframe(1))
            return method(symbol, *args)

        return reporting

    with ExitStack() as stack:
        make_flag = with_report(torch.SymBool.__init__, lambda *_: on_new_flag())
        stack.enter_context(replaced(torch.SymBool, "__init__", make_flag))
        for kind, name in itertools.product(SYMBOLIC_TYPES, ("__repr__", "__format__")):
            stack.enter_context(replaced(kind, name, with_report(getattr(kind, name), on_text)))
        yield


@functools.lru_cache(maxsize=1024)
def tests_identity_of_bools(code: CodeType) -> bool:
    return any(
        second.opname == "IS_OP" and isinstance(first.argval, bool)
        for inner in codes_within(code)
        for first, second in itertools.pairwise(dis.get_instructions(inner))
    )


def keeps_the_text(frame: FrameType) -> bool:
    """Text that goes straight into a log or an exception cannot change the result."""
    statements = [node for node in syntax.enclosing_nodes(frame) if isinstance(node, ast.stmt)]
    return bool(statements) and not isinstance(statements[-1], (ast.Expr, ast.Raise, ast.Assert))
