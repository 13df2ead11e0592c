"""Traces a Python loop as one Loop, carrying whatever state its body changes."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import Tensor, fx, nn

from fx2onnx.capture.autograph.paths import exceptions
from fx2onnx.capture.autograph.paths.branches import (
    choose,
    condition_in,
    note_results,
    replaceable_in,
    variables_of,
)
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.forking import region
from fx2onnx.capture.autograph.paths.growing import Irreversible, take_changes, watching, with_varying_lists
from fx2onnx.capture.autograph.paths.pairing import MISSING, Changes, Pairing, as_graph_value
from fx2onnx.capture.autograph.paths.paths import Barrier, Joined, Paths, Undefined, active_paths
from fx2onnx.capture.control_flow.join import JOINABLE, abstract_value_of, join
from fx2onnx.capture.control_flow.lists import JoinError
from fx2onnx.capture.control_flow.structured import Iteration, loop
from fx2onnx.capture.environment.holders import Holder
from fx2onnx.capture.environment.monitoring import resumed, suspended
from fx2onnx.capture.environment.signals import Abort, Restart
from fx2onnx.capture.environment.snapshot import Snapshot
from fx2onnx.capture.tracer.tensors import MaybeClobbered, Storage
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.core.types import TensorType

# Runs the iteration with this index, and returns whether the loop continues.
Body = Callable[[Any], Any]

_MOST_PEELED = 2
_MOST_PLANS = 32


class _MoreToCarry(BaseException):
    """The loop body changed state that the Loop does not carry yet."""


def trace_loop(
    site: Site, count: Any, starts: Any, body: Body, blocks: Sequence[Any], can_unroll: bool = False
) -> None:
    """Records a Loop of at most `count` iterations, if that is not None. `blocks` reach all its state.

    The first iterations are traced by themselves if they give a variable its form, as after `state = None`.
    """
    paths = active_paths.get()
    problem_of = paths.unmerged()

    def from_iteration(first: int, keep_going: Any, older: Snapshot | None) -> None:
        rest, here = None if count is None else count - first, site.as_(f"from {first}")
        if here not in paths.sites.peeled:
            try:
                with suspended():
                    return _record(
                        paths, here, rest, keep_going, lambda index: body(index + first), blocks, older
                    )
            except JoinError as join_error:
                if first == _MOST_PEELED or isinstance(join_error, Irreversible):
                    raise Abort(problem_of(str(join_error))) from None
        if first == _MOST_PEELED:
            raise Abort(problem_of("a variable is undefined or not"))

        def peeled() -> None:
            with watching(paths, blocks) as snapshot:
                from_iteration(first + 1, body(first), snapshot)

        runs = condition_in(keep_going) & (True if rest is None else condition_in(rest > 0))
        return choose(here, paths.tracer.shape_env.wrap(runs), peeled, lambda: None, blocks)

    with paths.attempting(site, can_give_up=can_unroll):
        from_iteration(0, starts, None)


def _record(
    paths: Paths,
    site: Site,
    count: Any,
    starts: Any,
    body: Body,
    blocks: Sequence[Any],
    older: Snapshot | None,
) -> None:
    def carry(snapshot: Snapshot) -> None:
        # What a peeled iteration made has no name outside the loop's own state.
        made = set() if older is None else snapshot.reached() - snapshot.shared - older.reached()
        _Carrier(paths, site, snapshot, blocks, made).run(count, starts, body)

    with_varying_lists(paths, blocks, carry)


class _LoopPairing(Pairing):
    """Matches the state before the loop with that after an iteration."""

    def check_leaf(self, a: Any, b: Any) -> tuple[Any, Any]:
        if isinstance(a, JOINABLE) and isinstance(b, JOINABLE):
            tracer = active_tracer()
            join(tracer, abstract_value_of(tracer, a), abstract_value_of(tracer, b))
        return a, b

    def may_be_undefined(self, variable: Holder, before: Any) -> bool:
        return before is MISSING


class _Carrier:
    """Finds a Loop's carries, by tracing the body until it changes nothing else."""

    def __init__(
        self, paths: Paths, site: Site, snapshot: Snapshot, blocks: Sequence[Any], made: set[int]
    ) -> None:
        self._paths, self._site, self._snapshot = paths, site, snapshot
        self._blocks, self._made = blocks, made
        self._variables = variables_of(snapshot, site, blocks)
        self._is_outer = paths.tracer.shape_env.in_scope()
        self._problem_of = paths.unmerged()
        self._warnings, self._undefined = len(paths.guards.warnings), dict(paths.undefined)
        self._written: list[Storage] = []  # the outer tensors that the latest attempt wrote to
        self._plan: Pairing = _LoopPairing(snapshot, ({}, {}), set())

    def run(self, count: Any, starts: Any, body: Body) -> None:
        tracer = self._paths.tracer
        for _ in range(_MOST_PLANS):
            firsts = [as_graph_value(tracer, a, b, self._is_outer) for a, b in self._plan.leaves]
            try:
                finals, _ = loop(
                    count,
                    firsts,
                    lambda index, *carries: self._iteration(body, index, carries),
                    starts,
                    self._written,
                )
            except _MoreToCarry:
                continue
            finally:
                inner_undefined, self._paths.undefined = self._paths.undefined, dict(self._undefined)
            self._fill(finals)
            note_results(self._paths, self._plan, self._variables)
            self._paths.undefined |= inner_undefined
            for name in self._plan.undefined:
                self._paths.undefined[name] = Undefined(
                    f"`{name}` is undefined if the loop does not run", self._peel
                )
            return
        raise JoinError("the state has ever other forms")

    def _iteration(self, body: Body, index: Any, carries: Sequence[Any]) -> Iteration:
        paths, tracer = self._paths, self._paths.tracer
        del paths.guards.warnings[self._warnings :]
        self._fill(carries)
        try:
            with paths.inside(Barrier(self._site, is_loop=True)), resumed():
                step = region(self._site.as_("iteration"), lambda: _truth(body(index)), self._blocks)
        except Exception as error:
            is_undefined = (
                name := exceptions.missing_variable(error)
            ) is not None and name not in paths.undefined
            if is_undefined or paths.is_raised_in_eager(error):
                take_changes(self._snapshot)
                raise JoinError(f"{type(error).__name__} is raised or not") from None
            if not isinstance(error, JoinError):
                paths.recover(error)
            raise
        sides: tuple[Changes, Changes] = {}, take_changes(self._snapshot)
        replaceable = self._made | replaceable_in(paths, self._site, self._variables, sides)
        plan = _LoopPairing(self._snapshot, sides, replaceable)
        plan.pair_changes(lists_may_hold_numbers=True)
        is_settled, self._plan = plan.layout == self._plan.layout, plan
        if not is_settled:
            scope = tracer.scopes[-1]
            self._written = [
                storage
                for storage, content in scope.written.items()
                if _is_a_tensor(content) and _is_a_tensor(scope.overwritten[storage])
            ]
            raise _MoreToCarry
        return Iteration(
            [as_graph_value(tracer, b, a, self._is_outer) for a, b in plan.leaves], keep_going=step
        )

    def _fill(self, carries: Sequence[Any]) -> None:
        self._plan.write(carries)
        for carry, (first, _) in zip(carries, self._plan.leaves):
            if isinstance(carry, Tensor):
                if isinstance(first, nn.Parameter):
                    carry._is_param = True
                self._paths.note_joined(Joined(carry, None, self._refuse))

    def _peel(self, reason: str) -> NoReturn:
        self._paths.sites.peeled.add(self._site)
        raise Restart(f"the loop at {self._site} needs an iteration peeled: {reason}")

    def _refuse(self, reason: str) -> NoReturn:
        raise Abort(self._problem_of(reason))


def _is_a_tensor(content: fx.Node | MaybeClobbered) -> bool:
    return isinstance(content, fx.Node) and isinstance(content.meta["type"], TensorType)


def _truth(value: Any) -> Any:
    return active_tracer().shape_env.wrap(condition_in(value))
