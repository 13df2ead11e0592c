"""Follows the model's Python through a trace, and rewrites the functions that ask about symbols."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx.experimental import sym_node, symbolic_shapes
from torch.nn.modules import container

from fx2onnx.capture.autograph import operators
from fx2onnx.capture.autograph.paths import exceptions
from fx2onnx.capture.autograph.paths.fallbacks import Sites
from fx2onnx.capture.autograph.paths.growing import retrace_if_a_list_was_shared
from fx2onnx.capture.autograph.paths.handlers import Handlers
from fx2onnx.capture.autograph.paths.paths import Paths, active_paths
from fx2onnx.capture.autograph.recompiling import rewrite
from fx2onnx.capture.autograph.shims.type_checks import Disguises
from fx2onnx.capture.autograph.shims.unguarded import BlindSpots
from fx2onnx.capture.autograph.source import syntax
from fx2onnx.capture.autograph.source.patching import Patches
from fx2onnx.capture.autograph.source.syntax import NotRewritable
from fx2onnx.capture.environment.locations import is_ours, is_users, lines_of
from fx2onnx.capture.environment.monitoring import reporting_to, suspended
from fx2onnx.capture.environment.signals import Abort, Restart, rethrowing
from fx2onnx.capture.tracer.tracer import Tracer

if TYPE_CHECKING:
    from fx2onnx.capture.autograph.guards import UserGuardHandler
    from fx2onnx.capture.python_state import PythonState

_TORCH = os.path.dirname(torch.__file__)
_PASS_QUESTIONS_ON = {
    *(module.__file__ for module in (torch, sym_node, symbolic_shapes, torch.overrides)),
    os.path.join(_TORCH, "_tensor.py"),
    os.path.join(_TORCH, "_ops.py"),
}
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class Autograph:
    """Lasts for one export, over all its traces."""

    paths: Paths  # of the latest trace

    def __init__(self) -> None:
        self._patches, self._sites = Patches(), Sites()
        self._syntax: dict[CodeType, list[ast.AST]] = {}
        self._obstacles: dict[CodeType, str] = {}

    @property
    def has_converted_python(self) -> bool:
        return bool(self._syntax) or self.paths.has_forked

    @contextmanager
    def following(self, tracer: Tracer, guards: "UserGuardHandler", state: "PythonState") -> Iterator[None]:
        """Runs the model within. A failure becomes `Restart` if another trace may not meet it."""
        paths = self.paths = Paths(
            tracer, guards, self, self._sites, state.snapshot, Handlers(tracer.locator)
        )
        tracer.shape_env.may_raise = paths.raise_if
        with_tails = {site.file for site, names in self._sites.tails.items() if names}
        for code, nodes in self._syntax.items():
            if code.co_filename in with_tails:
                self._patches.add(code, rewrite(code, nodes, operators, self._sites))
        disguises, blind_spots = Disguises(), BlindSpots(paths, _asking_frame)
        try:
            with ExitStack() as stack:
                stack.callback(active_paths.reset, active_paths.set(paths))
                for manager in (
                    self._patches.applied(),
                    paths.cleanup,
                    disguises.worn(),
                    blind_spots.watched(),
                    paths.widened.followed(),
                ):
                    stack.enter_context(manager)
                for listener in (state, state.snapshot, paths, paths.handlers, disguises, blind_spots):
                    stack.enter_context(reporting_to(listener))
                with rethrowing():
                    yield
        except (Exception, Abort) as error:
            self._review(blind_spots)
            paths.recover(error)
            raise
        self._review(blind_spots)

    def answer_without_raising(self, condition: Boolean) -> bool | None:
        """The answer, if the question comes from an assertion or its like. Those need no rewriting."""
        frame = _asking_frame()
        if self._patches.covers(frame.f_code):
            return None
        nodes = syntax.enclosing_nodes(frame)
        statement: Any = next((n for n in reversed(nodes) if isinstance(n, (ast.stmt, ast.Lambda))), None)
        if (raising := syntax.raising_side(statement)) is None:
            return None
        if is_users(frame) and not syntax.compiles_to(nodes, self._patches.original_of(frame.f_code)):
            return None
        side, raised = raising[0], syntax.exception_class(raising[1], frame)
        answer = syntax.forced_truth(statement.test, not side)
        if answer is not None and syntax.is_testing_truth(
            frame, nodes[-1], answer, isinstance(condition, sympy.Eq)
        ):
            failure, is_checked = ~condition if answer else condition, None if is_users(frame) else False
            return answer if self.paths.rule_out(failure, raised, is_checked) else None
        if is_users(frame) or self.paths.handlers.would_catch(raised):
            return None
        # Torch validates an argument. Every way through the test that does not raise ends alike.
        return bool(self.paths.tracer.shape_env.guess(condition))

    def retrace_if_rewritable(self) -> str:
        """Rewrites the function that is asking and starts again, or returns why that would not help."""
        return self._retrace_rewriting(list(self.paths.tracer.locator.frames()))

    def rewrite_innermost(self, frames: Iterable[FrameType]) -> None:
        """Starts again if one of these frames of the user's can be rewritten."""
        stack = list(frames)
        for frame in filter(is_users, stack):
            if self._rewrite(frame, stack):
                raise Restart(f"rewrote {frame.f_code.co_qualname}, so that paths can fork in it")

    def rewrite_after(self, error: BaseException) -> None:
        """Starts again if a function turned down a proxy without asking, and its caller can be rewritten."""
        if exceptions.rejects_a_proxy(error):
            self._retrace_rewriting([frame for frame, _ in lines_of(error)])

    def _review(self, blind_spots: BlindSpots) -> None:
        """Starts again if the trace was misled in a way that shows only once it is over."""
        retrace_if_a_list_was_shared(self.paths)
        frames = blind_spots.misled_frames()
        if names := [frame.f_code.co_qualname for frame in frames if self._rewrite(frame, frames)]:
            raise Restart(f"rewrote {', '.join(names)}, for an unguarded use of a proxy")
        for frame in frames:
            if not self._patches.covers(frame.f_code):
                blind_spots.keep_proxies_from(frame)

    def _retrace_rewriting(self, stack: list[FrameType]) -> str:
        frame = next((frame for frame in stack if not _asks_for_its_caller(frame.f_code)), None)
        if frame is not None and self._rewrite(frame, stack):
            raise Restart(f"rewrote {frame.f_code.co_qualname}, which needs the value of a symbol")
        return (frame and self._obstacles.get(frame.f_code)) or "Python needs a plain value here"

    def _rewrite(self, frame: FrameType, stack: list[FrameType]) -> bool:
        """Whether the frame's function has been rewritten just now."""
        code = self._patches.original_of(frame.f_code)
        if self._patches.covers(code) or frame.f_code in self._obstacles:
            return False
        try:
            with suspended():
                nodes = syntax.definition_of(code, frame.f_globals)
                self._patches.add(code, rewrite(code, nodes, operators, self._sites), stack)
        except NotRewritable as reason:
            self._obstacles[frame.f_code] = str(reason)
            return False
        self._syntax[code] = nodes
        return True


def _asking_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and (
        is_ours(frame.f_code.co_filename) or frame.f_code.co_filename in _PASS_QUESTIONS_ON
    ):
        frame = frame.f_back
    return frame


def _asks_for_its_caller(code: CodeType) -> bool:
    is_indexing = code.co_filename == container.__file__ and code.co_name != "forward"
    return is_indexing or code.co_name in _COMPREHENSIONS
