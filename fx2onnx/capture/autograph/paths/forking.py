"""Keeps paths apart where they cannot be merged, by tracing a region once for each of them.

A region runs until it meets a condition that it has no answer for. What it did is then undone, and it runs
again in each arm of an If, where it takes that arm's side. The arms are merged when the region ends.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import fx

from fx2onnx.capture.autograph.paths.branches import ArmRaises, Block, Merger
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.growing import is_watched_further_out, take_changes, watching
from fx2onnx.capture.autograph.paths.pairing import ListGrows
from fx2onnx.capture.autograph.paths.paths import (
    Answer,
    Escalate,
    Paths,
    Question,
    Region,
    Undecided,
    active_paths,
)
from fx2onnx.capture.control_flow.lists import JoinError
from fx2onnx.capture.control_flow.structured import Branch
from fx2onnx.capture.environment.holders import modes
from fx2onnx.capture.environment.monitoring import reporting_to, suspended
from fx2onnx.capture.environment.snapshot import Snapshot
from fx2onnx.core.fx_graph import last_node, nodes_after, with_inner_nodes
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Symbolic

# Traces the two arms of a branch, and returns the merger of their results.
Join = Callable[[Branch, tuple[Block, Block], Escalate], Any]

_MOST_PATHS = 32
_MOST_FORKS_IN_A_ROW = 12
# A large region gets fewer paths, since each is a copy of it in the graph.
_PATHS_AT_ANY_SIZE, _MOST_OPERATORS = 4, 10_000


def region(site: Site, block: Block, blocks: Sequence[Any] = (), join: Join | None = None) -> Any:
    """As `block()`, but paths may fork within it. `blocks` are the model's functions that it wraps."""
    paths = active_paths.get(None)
    if paths is None or site in paths.sites.passed_over:
        return block()
    if site in paths.sites.exploring:
        with suspended():
            return _Fork(paths, site, block, [*blocks, block], join).explore([])
    paths.stack.append(Region(site, sys._getframe(), len(paths.tracer.scopes)))
    try:
        return block()
    finally:
        paths.stack.pop()


class _Replayed(Branch):
    """An arm learns its condition only on coming to it, so up to there it runs just as the first time."""

    @contextmanager
    def arm(self, taken: bool) -> Iterator[None]:
        with self._tracer.inside(self._scopes[taken]):
            yield


class _Fork:
    def __init__(
        self, paths: Paths, site: Site, block: Block, roots: Sequence[Any], join: Join | None
    ) -> None:
        self._paths, self._site, self._block, self._roots = paths, site, block, roots
        self._join = join or self._merge
        self._count, self._width, self._start = 1, 0, paths.tracer.operator_count

    def explore(self, answers: list[Answer]) -> Any:
        """The region's result on the paths that begin with these answers."""
        while True:
            question, result = self._probe(answers)
            if question is None:
                return result
            try:
                return self._both_ways(question, answers)
            except ArmRaises as raising:
                condition = Symbolic(question.condition)
                failure = condition if raising.taken else ~condition
                if not self._paths.may_rule_out(failure.expr, type(raising.error)):
                    self._paths.sites.pass_over(self._site, question.origin)
                answers = [*answers, Answer(question.position, not raising.taken, is_checked=True)]

    def _probe(self, answers: list[Answer]) -> tuple[Question | None, Any]:
        """(None, the result), or the first question that has no answer, with all before it undone."""
        paths, tracer = self._paths, self._paths.tracer
        region = Region(self._site, sys._getframe(), len(tracer.scopes), list(answers))
        start, lost, warnings = last_node(tracer.graph), dict(paths.lost), len(paths.guards.warnings)
        snapshot, undo = Snapshot(self._roots, modes()), tracer.checkpoint()
        try:
            with reporting_to(snapshot), paths.inside(region):
                return None, self._block()
        except Undecided as undecided:
            question = undecided.question
        self._undo(question, snapshot, undo, nodes_after(start, tracer.graph))
        paths.lost, self._width = lost, max(self._width, region.width)
        del paths.guards.warnings[warnings:]
        return question, None

    def _undo(
        self, question: Question, snapshot: Snapshot, undo: Callable[[], None], nodes: list[fx.Node]
    ) -> None:
        sites, shape_env = self._paths.sites, self._paths.tracer.shape_env
        # A replay would draw anew, and take the side of the first draw.
        if shape_env.hint(question.condition) is None and any(map(_is_random, with_inner_nodes(nodes))):
            sites.give_up(question.origin, question.problem)
        try:
            take_changes(snapshot)
        except JoinError:
            sites.pass_over(self._site, question.origin)
        undo()
        for check in (node for node in nodes if node.target is Primitive.CHECK):
            check.graph.erase_node(check)  # a handler that swallowed the question may have made it

    def _both_ways(self, question: Question, answers: list[Answer]) -> Any:
        paths, sites = self._paths, self._paths.sites
        self._count += 1
        is_large = paths.tracer.operator_count - self._start > _MOST_OPERATORS
        most_paths = self._width + (_PATHS_AT_ANY_SIZE if is_large else _MOST_PATHS)
        if self._count > most_paths or len(answers) >= _MOST_FORKS_IN_A_ROW:
            sites.give_up(question.origin, question.problem)

        def escalate(reason: str) -> NoReturn:
            sites.pass_over(self._site, question.origin)

        def arm(truth: bool) -> Block:
            return lambda: self.explore([*answers, Answer(question.position, truth)])

        paths.has_forked = True
        has_example = paths.tracer.shape_env.usual_answer(question.condition) is not None
        with paths.attempting(question.origin, can_give_up=has_example):
            try:
                branch = _Replayed(paths.tracer, Symbolic(question.condition))
                return self._join(branch, (arm(True), arm(False)), escalate)
            except JoinError as mismatch:
                escalate(str(mismatch))
            except ListGrows as growth:
                if is_watched_further_out(paths, growth):
                    raise
                escalate("")

    def _merge(self, branch: Branch, arms: tuple[Block, Block], escalate: Escalate) -> Any:
        with watching(self._paths, self._roots) as snapshot:
            merger = Merger(self._paths, self._site, branch, snapshot, escalate, self._roots)
            return merger.run(arms, lists_may_hold_numbers=True)


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
