"""Keeps paths apart where they cannot be merged, by tracing a region once for each of them.

A region runs until it meets an undecided guard. What it did is then undone, and it runs again in each branch
of an If, with that branch's value for the guard. The branches are merged when the region ends.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import fx

from fx2onnx.capture.autograph.paths.branches import Block, BranchRaises, Merger
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.growing import is_watched_further_out, take_changes, watching
from fx2onnx.capture.autograph.paths.pairing import ListGrows
from fx2onnx.capture.autograph.paths.paths import (
    Decision,
    Escalate,
    Paths,
    PendingGuard,
    Region,
    Undecided,
    active_paths,
)
from fx2onnx.capture.control_flow.lists import JoinError
from fx2onnx.capture.control_flow.structured import Conditional
from fx2onnx.capture.environment.holders import modes
from fx2onnx.capture.environment.monitoring import reporting_to, suspended
from fx2onnx.capture.environment.snapshot import Snapshot
from fx2onnx.core.fx_graph import last_node, nodes_after, with_inner_nodes
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Symbolic

# Traces the two branches of an If, and returns their merged results.
Join = Callable[[Conditional, tuple[Block, Block], Escalate], Any]

_MOST_PATHS = 32
_MOST_FORKS_IN_A_ROW = 12
# A large region gets fewer paths, since each is a copy of it in the graph.
_PATHS_AT_ANY_SIZE, _MOST_OPERATORS = 4, 10_000


def region(site: Site, block: Block, blocks: Sequence[Any] = (), join: Join | None = None) -> Any:
    """As `block()`, but paths may fork within it. `blocks` are the model's functions that `block` wraps."""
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


class _Replayed(Conditional):
    """An If whose branches learn the condition only at the guard, so they replay exactly up to there."""

    @contextmanager
    def branch(self, taken: bool) -> Iterator[None]:
        with self._tracer.inside(self._scopes[taken]):
            yield


class _Fork:
    """Traces every path through one region."""

    def __init__(
        self, paths: Paths, site: Site, block: Block, roots: Sequence[Any], join: Join | None
    ) -> None:
        self._paths, self._site, self._block, self._roots = paths, site, block, roots
        self._join = join or self._merge
        self._count, self._width, self._start = 1, 0, paths.tracer.operator_count

    def explore(self, decisions: list[Decision]) -> Any:
        """The region's result on the paths that begin with these decisions."""
        while True:
            guard, result = self._probe(decisions)
            if guard is None:
                return result
            try:
                return self._both_ways(guard, decisions)
            except BranchRaises as raising:
                condition = Symbolic(guard.condition)
                failure = condition if raising.taken else ~condition
                if not self._paths.may_assume_false(failure.expr, type(raising.error)):
                    self._paths.sites.pass_over(self._site, guard.origin)
                decisions = [*decisions, Decision(guard.position, not raising.taken, is_checked=True)]

    def _probe(self, decisions: list[Decision]) -> tuple[PendingGuard | None, Any]:
        """Runs the region. Returns (None, the result), or undoes the run and returns (the guard, None)."""
        paths, tracer = self._paths, self._paths.tracer
        region = Region(self._site, sys._getframe(), len(tracer.scopes), list(decisions))
        start, undefined, warnings = (
            last_node(tracer.graph),
            dict(paths.undefined),
            len(paths.guards.warnings),
        )
        snapshot, undo = Snapshot(self._roots, modes()), tracer.checkpoint()
        try:
            with reporting_to(snapshot), paths.inside(region):
                return None, self._block()
        except Undecided as undecided:
            guard = undecided.guard
        self._undo(guard, snapshot, undo, nodes_after(start, tracer.graph))
        paths.undefined, self._width = undefined, max(self._width, region.width)
        del paths.guards.warnings[warnings:]
        return guard, None

    def _undo(
        self, guard: PendingGuard, snapshot: Snapshot, undo: Callable[[], None], nodes: list[fx.Node]
    ) -> None:
        sites, shape_env = self._paths.sites, self._paths.tracer.shape_env
        # A replay would draw new random numbers, yet follow the branch that the first draw chose.
        if shape_env.hint(guard.condition) is None and any(map(_is_random, with_inner_nodes(nodes))):
            sites.give_up(guard.origin, guard.problem)
        try:
            take_changes(snapshot)
        except JoinError:
            sites.pass_over(self._site, guard.origin)
        undo()
        for check in (node for node in nodes if node.target is Primitive.CHECK):
            check.graph.erase_node(check)  # a handler that swallowed `Undecided` may have made it

    def _both_ways(self, guard: PendingGuard, decisions: list[Decision]) -> Any:
        paths, sites = self._paths, self._paths.sites
        self._count += 1
        is_large = paths.tracer.operator_count - self._start > _MOST_OPERATORS
        most_paths = self._width + (_PATHS_AT_ANY_SIZE if is_large else _MOST_PATHS)
        if self._count > most_paths or len(decisions) >= _MOST_FORKS_IN_A_ROW:
            sites.give_up(guard.origin, guard.problem)

        def escalate(reason: str) -> NoReturn:
            sites.pass_over(self._site, guard.origin)

        def replay(truth: bool) -> Block:
            return lambda: self.explore([*decisions, Decision(guard.position, truth)])

        paths.has_forked = True
        has_example = paths.tracer.shape_env.likely_value(guard.condition) is not None
        with paths.attempting(guard.origin, can_give_up=has_example):
            try:
                conditional = _Replayed(paths.tracer, Symbolic(guard.condition))
                return self._join(conditional, (replay(True), replay(False)), escalate)
            except JoinError as join_error:
                escalate(str(join_error))
            except ListGrows as growth:
                if is_watched_further_out(paths, growth):
                    raise
                escalate("")

    def _merge(self, conditional: Conditional, branches: tuple[Block, Block], escalate: Escalate) -> Any:
        with watching(self._paths, self._roots) as snapshot:
            merger = Merger(self._paths, self._site, conditional, snapshot, escalate, self._roots)
            return merger.run(branches, lists_may_hold_numbers=True)


def _is_random(node: fx.Node) -> bool:
    if node.target is Primitive.FRAGMENT:
        return node.args[0].is_random  # type: ignore[union-attr]
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
