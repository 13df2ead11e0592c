"""Decides what to do when the model's Python asks about a symbol."""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx.experimental import sym_node, symbolic_shapes
from torch.nn.modules import container

from fx2onnx.capture.locations import Author, author_of, is_ours, lines_of
from fx2onnx.capture.python_flow import blind_spots, runtime, syntax
from fx2onnx.capture.python_flow.disguises import stand_ins_disguised
from fx2onnx.capture.python_flow.patching import Patches
from fx2onnx.capture.python_flow.rewriter import NotRewritable, rewrite
from fx2onnx.capture.python_flow.sites import Sites, active_sites
from fx2onnx.capture.signals import Retrace
from fx2onnx.capture.tracer import Tracer
from fx2onnx.errors import Problem
from fx2onnx.symbolic import Symbolic

if TYPE_CHECKING:
    from fx2onnx.capture.questions import Questions

_TORCH = os.path.dirname(torch.__file__)
_PASS_QUESTIONS_ON = {
    *(module.__file__ for module in (torch, sym_node, symbolic_shapes, torch.overrides)),
    os.path.join(_TORCH, "_tensor.py"),
    os.path.join(_TORCH, "_ops.py"),
}
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class PythonFlow:
    """Lasts for one export, over all its traces."""

    def __init__(self) -> None:
        self._patches, self._sites = Patches(), Sites()
        self._syntax: dict[CodeType, list[ast.AST]] = {}

    @property
    def has_rewritten(self) -> bool:
        return bool(self._syntax)

    @contextmanager
    def following(self, tracer: Tracer, questions: "Questions", owners: Iterable[Any]) -> Iterator[None]:
        """`owners` are the classes and functions that the model is made of."""
        self._tracer, self._questions = tracer, questions
        self._sites.lost.clear()
        self._sites.rule_out, self._sites.may_be_fixed = self._rule_out, questions.may_be_fixed
        for code, nodes in self._syntax.items():
            if self._sites.unmerged_in(code.co_filename):
                self._rewrite(code, nodes)
        token = active_sites.set(self._sites)
        try:
            with (
                self._patches.applied(),
                self._sites.leftovers,
                stand_ins_disguised(owners),
                blind_spots.watching(self._on_new_flag, self._on_text),
                self._sites.explaining_lost_variables(),
            ):
                yield
        except TypeError as error:
            if re.search("Sym(Bool|Int|Float)", str(error)):  # some functions reject a symbol without asking
                self._retrace_rewriting([frame for frame, _ in lines_of(error)])
            raise
        finally:
            active_sites.reset(token)

    def answer_without_raising(self, condition: Boolean) -> bool | None:
        """The answer, if the question comes from an assertion or its like. Those need no rewriting."""
        frame = _asking_frame()
        if self._patches.covers(frame.f_code):
            return None
        nodes = syntax.enclosing_nodes(frame)
        statement: Any = next(
            (node for node in reversed(nodes) if isinstance(node, (ast.stmt, ast.Lambda))), None
        )
        if (raising := syntax.raising_side(statement)) is None:
            return None
        side, raised = raising[0], syntax.exception_class(raising[1], frame)
        is_users = author_of(frame.f_code.co_filename) is Author.USER
        answer = syntax.forced_truth(statement.test, not side) if syntax.is_testing_truth(frame) else None
        if answer is not None:
            failure = ~condition if answer else condition
            return answer if self._rule_out(failure, raised, is_checked=None if is_users else False) else None
        # Every way through the test that does not raise ends alike, so the example's will do.
        is_sure = self._tracer.symbols.is_sure_of(condition)
        if (is_sure or not is_users) and not self._is_caught(raised):
            return bool(self._tracer.symbols.guess(condition))
        return None

    def retrace_if_rewritable(self) -> str:
        """Rewrites the function that is asking and starts again, or returns why that would not help."""
        return self._sites.obstacle or self._retrace_rewriting(list(self._tracer.locator.frames()))

    def _on_new_flag(self) -> None:
        code = _asking_frame().f_code
        if author_of(code.co_filename) is Author.USER and blind_spots.tests_identity_of_bools(code):
            self.retrace_if_rewritable()

    def _on_text(self, symbol: Any, frame: FrameType) -> None:
        if (
            author_of(frame.f_code.co_filename) is Author.USER
            and isinstance(self._tracer.symbols.unwrap(symbol), Symbolic)
            and blind_spots.keeps_the_text(frame)
        ):
            problem = Problem(
                "A number that varies is made into text, which holds a symbol's name and not its digits.",
                self._tracer.locator.here(),
                "That does no harm in a message or a cache's key. Otherwise use the number itself.",
            )
            if problem not in self._questions.warnings:
                self._questions.warnings.append(problem)

    def _retrace_rewriting(self, stack: list[FrameType]) -> str:
        frame = next((frame for frame in stack if not _asks_for_its_caller(frame.f_code)), None)
        if frame is None or self._patches.covers(frame.f_code):
            return "Python needs a plain value here"
        nodes = syntax.enclosing_nodes(frame)
        while nodes and not _defines(nodes[-1], frame):
            nodes.pop()
        try:
            if not nodes:
                raise NotRewritable("its source code is not available, so it cannot be rewritten")
            self._rewrite(frame.f_code, nodes, stack)
        except NotRewritable as reason:
            return str(reason)
        raise Retrace

    def _rewrite(self, code: CodeType, nodes: list[ast.AST], stack: Iterable[FrameType] = ()) -> None:
        self._patches.add(
            code, rewrite(code, nodes, runtime, self._sites.unmerged_in(code.co_filename)), stack
        )
        self._syntax[code] = nodes

    def _rule_out(self, failure: Boolean, raised: Any, is_checked: bool | None = None) -> bool:
        """Takes it that a condition on which the model raises never holds, unless that cannot be right.

        The graph checks this if it is cheap to, that is for sizes, unless `is_checked` says otherwise.
        """
        symbols, condition = self._tracer.symbols, sympy.Not(failure)
        if (symbols.is_sure_of(failure) and symbols.hint(failure)) or self._is_caught(raised):
            return False
        self._questions.learn(condition)
        condition = symbols.replace(condition)
        is_checked = symbols.hint(condition) is not None if is_checked is None else is_checked
        if symbols.known(condition) is None:
            (self._questions.check if is_checked else symbols.note)(condition)
        return True

    def _is_caught(self, raised: Any) -> bool:
        users = (f for f in self._tracer.locator.frames() if author_of(f.f_code.co_filename) is Author.USER)
        return any(syntax.would_catch(frame, raised) for frame in users)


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


def _defines(node: ast.AST, frame: FrameType) -> bool:
    if not isinstance(node, syntax.FUNCTIONS):
        return False
    first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return (
        first_line == frame.f_code.co_firstlineno
        and getattr(node, "name", "<lambda>") == frame.f_code.co_name
    )
