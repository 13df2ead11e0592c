"""Follows the model's Python through a trace, and rewrites the functions that guard on symbols."""

import ast
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx.experimental import sym_node, symbolic_shapes
from torch.nn.modules import container

from fx2onnx.capture.autograph import operators
from fx2onnx.capture.autograph.paths import exceptions
from fx2onnx.capture.autograph.paths.fallbacks import Sites
from fx2onnx.capture.autograph.paths.growing import restart_if_a_list_was_shared
from fx2onnx.capture.autograph.paths.handlers import Handlers
from fx2onnx.capture.autograph.paths.paths import Guards, Paths, active_paths
from fx2onnx.capture.autograph.recompiling import rewrite
from fx2onnx.capture.autograph.scouting import Scout
from fx2onnx.capture.autograph.shims.type_checks import TypeCheckShims
from fx2onnx.capture.autograph.shims.unguarded import UnguardedUses
from fx2onnx.capture.autograph.source import syntax
from fx2onnx.capture.autograph.source.patching import CodePatches
from fx2onnx.capture.autograph.source.syntax import NotRewritable
from fx2onnx.capture.environment.locations import is_ours, is_users, lines_of
from fx2onnx.capture.environment.monitoring import Monitor, reporting_to, suspended
from fx2onnx.capture.environment.signals import Abort, Restart, rethrowing
from fx2onnx.capture.environment.snapshot import Snapshot
from fx2onnx.capture.tracer.tracer import Tracer

_TORCH = os.path.dirname(torch.__file__)
_FORWARD_GUARDS = {
    *(module.__file__ for module in (torch, sym_node, symbolic_shapes, torch.overrides)),
    os.path.join(_TORCH, "_tensor.py"),
    os.path.join(_TORCH, "_ops.py"),
}
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class StateMonitor(Monitor):
    """A monitor that owns the snapshot of the model's Python state from before a trace."""

    snapshot: Snapshot


class Autograph:
    """The source-to-source converter of one export. It keeps its rewritten functions across traces."""

    # Of the latest trace.
    paths: Paths
    scout: Scout

    def __init__(self) -> None:
        self._patches, self._sites = CodePatches(), Sites()
        self._syntax: dict[CodeType, list[ast.AST]] = {}
        self._obstacles: dict[CodeType, str] = {}

    @property
    def has_converted_python(self) -> bool:
        """Whether any function was rewritten, or paths forked in the latest trace."""
        return bool(self._syntax) or self.paths.has_forked

    @contextmanager
    def following(self, tracer: Tracer, guards: Guards, state: StateMonitor) -> Iterator[None]:
        """Applies the rewrites and shims for one trace. Raises `Restart` if another trace may do better."""
        paths = self.paths = Paths(
            tracer, guards, self, self._sites, state.snapshot, Handlers(tracer.locator)
        )
        tracer.shape_env.may_raise = paths.raise_if
        with_tails = {site.file for site, names in self._sites.tails.items() if names}
        for code, nodes in self._syntax.items():
            if code.co_filename in with_tails:
                self._patches.add(code, rewrite(code, nodes, operators, self._sites))
        self.scout = Scout(tracer, self._sites)
        with self.scout.restarting(), self._patched(paths, state):
            yield

    @contextmanager
    def _patched(self, paths: Paths, state: StateMonitor) -> Iterator[None]:
        type_checks, unguarded = TypeCheckShims(), UnguardedUses(paths, _guarding_frame)
        try:
            with ExitStack() as stack:
                stack.callback(active_paths.reset, active_paths.set(paths))
                for manager in (
                    self._patches.applied(),
                    paths.cleanup,
                    type_checks.installed(),
                    unguarded.installed(),
                    paths.promotions.installed(),
                ):
                    stack.enter_context(manager)
                for monitor in (state, state.snapshot, paths, paths.handlers, type_checks, unguarded):
                    stack.enter_context(reporting_to(monitor))
                with rethrowing():
                    yield
        except (Exception, Abort) as error:
            self._review(unguarded)
            paths.recover(error)
            raise
        except Restart:
            self._rewrite_each(unguarded.misled_frames())  # or the next trace would end by asking for that
            raise
        self._review(unguarded)

    def non_raising_value(self, condition: Boolean) -> bool | None:
        """The guard's value on the path that does not raise, or None if it is not an assertion's.

        An `assert`, or an `if` that only raises, needs no rewriting.
        """
        frame = _guarding_frame()
        if self._patches.covers(frame.f_code):
            return None
        nodes = syntax.enclosing_nodes(frame)
        statement: Any = next((n for n in reversed(nodes) if isinstance(n, (ast.stmt, ast.Lambda))), None)
        if (raising := syntax.raising_side(statement)) is None:
            return None
        if is_users(frame) and not syntax.compiles_to(nodes, self._patches.original_of(frame.f_code)):
            return None
        side, raised = raising[0], syntax.exception_class(raising[1], frame)
        truth_value = syntax.forced_truth(statement.test, not side)
        if truth_value is not None and syntax.is_testing_truth(
            frame, nodes[-1], truth_value, isinstance(condition, sympy.Eq)
        ):
            failure, is_checked = ~condition if truth_value else condition, None if is_users(frame) else False
            return truth_value if self.paths.assume_false(failure, raised, is_checked) else None
        if is_users(frame) or self.paths.handlers.would_catch(raised):
            return None
        # Torch is validating an argument, so all paths through the test that do not raise are equivalent.
        return bool(self.paths.tracer.shape_env.guess(condition))

    def scouts_on(self) -> bool:
        """Rewrites the function that raised the guard, if it can. Returns whether a restart is now due."""
        self._rewrite_guarding(list(self.paths.tracer.locator.frames()))
        self.scout.step()
        return self.scout.is_out

    def restart_if_rewritable(self) -> str:
        """Rewrites the function that raised the guard and restarts, or returns why that would not help."""
        return self._restart_rewriting(list(self.paths.tracer.locator.frames()))

    def rewrite_innermost(self, frames: Iterable[FrameType]) -> None:
        """Rewrites the first of the user's frames that can be rewritten, if any, and restarts."""
        stack = list(frames)
        for frame in filter(is_users, stack):
            if self._rewrite(frame, stack):
                raise Restart(f"rewrote {frame.f_code.co_qualname}, so that paths can fork in it")

    def rewrite_after(self, error: BaseException) -> None:
        """Restarts if the error is a function's rejection of a proxy, and the caller can be rewritten."""
        if exceptions.rejects_a_proxy(error):
            self._restart_rewriting([frame for frame, _ in lines_of(error)])

    def rewrite_at_next_operator(self, frame: FrameType) -> None:
        """Rewrites the frame's function if it can, for a caller that may not raise. The restart follows."""
        if self._rewrite(frame, [frame]):
            self.scout.note_rewrite(frame.f_code.co_qualname, goes_on=False)

    def _review(self, unguarded: UnguardedUses) -> None:
        """Restarts if the finished trace relied on a shared list or an unguarded use of a proxy."""
        restart_if_a_list_was_shared(self.paths)
        frames = unguarded.misled_frames()
        if names := self._rewrite_each(frames):
            raise Restart(f"rewrote {', '.join(names)}, for an unguarded use of a proxy")
        for frame in frames:
            if not self._patches.covers(frame.f_code):
                unguarded.keep_proxies_from(frame)

    def _rewrite_each(self, frames: list[FrameType]) -> list[str]:
        """Rewrites the functions of these frames where it can, and returns their names."""
        return [frame.f_code.co_qualname for frame in frames if self._rewrite(frame, frames)]

    def _restart_rewriting(self, stack: list[FrameType]) -> str:
        obstacle = self._rewrite_guarding(stack)
        if self.scout.is_out:
            raise self.scout.restart()
        return obstacle or "Python needs a plain value here"

    def _rewrite_guarding(self, stack: list[FrameType]) -> str | None:
        """Rewrites the function that a guard in this stack is raised for. Returns why it cannot be."""
        frame = next((frame for frame in stack if not _guards_for_its_caller(frame.f_code)), None)
        if frame is not None and self._rewrite(frame, stack):
            self.scout.note_rewrite(frame.f_code.co_qualname)
        return None if frame is None else self._obstacles.get(frame.f_code)

    def _rewrite(self, frame: FrameType, stack: list[FrameType]) -> bool:
        """Rewrites the frame's function. Returns False if that is done already or impossible."""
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


def _guarding_frame() -> FrameType:
    """The innermost frame outside fx2onnx and the torch files that only forward a guard."""
    frame = sys._getframe(1)
    while frame.f_back and (is_ours(frame.f_code.co_filename) or frame.f_code.co_filename in _FORWARD_GUARDS):
        frame = frame.f_back
    return frame


def _guards_for_its_caller(code: CodeType) -> bool:
    is_indexing = code.co_filename == container.__file__ and code.co_name != "forward"
    return is_indexing or code.co_name in (*_COMPREHENSIONS, "__hash__")
