"""The control-flow state of one trace, and its fallbacks when a branch or loop cannot be traced."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, NoReturn, Protocol

import sympy
from sympy.core.relational import Relational
from sympy.logic.boolalg import Boolean

from fx2onnx.capture.autograph.paths import exceptions
from fx2onnx.capture.autograph.paths.fallbacks import Site, Sites
from fx2onnx.capture.autograph.paths.handlers import Handlers
from fx2onnx.capture.autograph.paths.promotion import Promotions
from fx2onnx.capture.autograph.source import syntax
from fx2onnx.capture.environment.locations import Locator, is_models
from fx2onnx.capture.environment.monitoring import Monitor, resumed
from fx2onnx.capture.environment.signals import Abort, Exhausted, Restart, Signal, note_raised, rethrowing
from fx2onnx.capture.environment.snapshot import Snapshot
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import Location, Problem, Refusal, brief

# Given why a merge does not hold, restarts the trace with the next fallback, or refuses the model.
Escalate = Callable[[str], NoReturn]

SAME_FORM = (
    "Give it one structure, dtype and rank on every path, for instance by setting it to a tensor beforehand."
)
TEST_FOR_IT = "Test for the condition itself, with an `if`."
_MOST_SUSPECTS = 4
_MOST_REPEATS = 400


class Guards(Protocol):
    """What paths need of the guard handler. `UserGuardHandler` documents the methods."""

    warnings: list[Problem]

    def settled(self, condition: Boolean) -> bool | None: ...
    def as_in_example(self, condition: Boolean, problem: Problem) -> bool: ...
    def prefers_specializing(self, condition: Boolean) -> bool: ...
    def may_specialize(self, expr: sympy.Expr) -> bool: ...
    def refine(self, condition: Boolean) -> None: ...
    def check(self, condition: Boolean) -> None: ...


class Converter(Protocol):
    """What paths need of the source rewriter. `Autograph` documents the methods."""

    def rewrite_innermost(self, frames: Iterable[FrameType]) -> None: ...
    def rewrite_after(self, error: BaseException) -> None: ...
    def rewrite_at_next_operator(self, frame: FrameType) -> None: ...


class PendingGuard(NamedTuple):
    """A guard whose two values must both be traced, by running a region once for each."""

    origin: Site
    condition: Boolean
    problem: Problem  # what to report if both values cannot be traced
    position: tuple[Any, ...]  # the instructions that lead to the guard, by which a replay recognises it


class Decision(NamedTuple):
    """The value that one replay of a region gives to a guard."""

    position: tuple[Any, ...]
    truth: bool
    is_checked: bool = False  # the other path only raises, so it has no branch


class Undecided(Signal):
    """A region has reached a guard for which it has no decision."""

    def __init__(self, guard: PendingGuard) -> None:
        super().__init__()
        self.guard = guard


@dataclass
class Region:
    """Code that can be run again from its start. Paths may fork in it if it has `decisions`."""

    site: Site
    frame: FrameType
    depth: int  # how many of the tracer's scopes are open around it
    decisions: list[Decision] | None = None
    width: int = 0  # the size of the largest look-up in the region, whose paths add up and do not multiply


class Barrier(NamedTuple):
    """A branch or a loop's body that is being traced. No path can fork across it."""

    site: Site
    is_loop: bool = False


class Undefined(NamedTuple):
    """A variable that has no one value after a statement. Reading it escalates the merge."""

    reason: str
    escalate: Escalate


class Joined(NamedTuple):
    """A proxy for one of several objects, which has the identity of none of them."""

    value: Any
    sources: tuple[Any, ...] | None  # None after a loop, where it may be anything
    escalate: Escalate


@dataclass
class Paths(Monitor):
    """The state of one trace's control flow."""

    tracer: Tracer
    guards: Guards
    autograph: Converter
    sites: Sites
    model_state: Snapshot
    handlers: Handlers
    stack: list[Region | Barrier] = field(default_factory=list)
    undefined: dict[str, Undefined] = field(default_factory=dict)
    joined: dict[int, Joined] = field(default_factory=dict)
    merged: dict[Site, None] = field(default_factory=dict)  # the branches that gave a proxy, latest last
    unshared_results: dict[int, Any] = field(default_factory=dict)  # returned objects with no other name
    open_snapshots: list[Snapshot] = field(default_factory=list)  # of the statements being traced
    iterators: list[Any] = field(default_factory=list)  # of the `for` statements being run
    cleanup: ExitStack = field(default_factory=ExitStack)
    symbolic_dicts: dict[int, Any] = field(default_factory=dict)  # the dicts that were given a symbolic key
    has_forked: bool = False
    made_text: Location | None = None  # where a proxy was last made into text that is kept
    rolls_up_recurrences: bool = False  # see `rolling_up_recurrences`
    replaced_lists: list[tuple[list[Any], Location]] = field(default_factory=list)  # by a DynamicList

    def __post_init__(self) -> None:
        self.promotions = Promotions(self.tracer, self.sites, self.handlers)

    @contextmanager
    def inside(self, construct: Region | Barrier) -> Iterator[None]:
        """Runs the block as the body of a construct, and re-raises any signal that the model swallows."""
        if _is_repeated(construct) and any(isinstance(c, Barrier) and c.is_loop for c in self.stack):
            self._count_repeat()
        self.stack.append(construct)
        try:
            with rethrowing(), resumed():
                yield
        finally:
            self.stack.pop()

    def _count_repeat(self) -> None:
        self.sites.repeats[here := self.tracer.locator.here()] += 1
        if self.sites.repeats[here] > _MOST_REPEATS:
            what = f"The state of these nested loops found no one form in {_MOST_REPEATS} attempts."
            raise Exhausted(Problem(what, here, SAME_FORM))

    def site_here(self) -> Site:
        """The site of the model's current instruction, for a guard outside any rewritten statement."""
        frame = next(self.tracer.locator.frames(), None)
        if frame is None:
            return Site("", ())
        return Site(frame.f_code.co_filename, syntax.span_of(frame), "guard")

    # Keeping paths apart

    def decide(self, origin: Site, condition: Boolean, problem: Problem, width: int = 0) -> bool:
        """The condition's truth on the path being traced. The other path is traced too, if it can be."""
        if (known := self.guards.settled(condition)) is not None:
            return known
        if (failure := self.sites.given_up.get(origin)) is not None:
            return self.guards.as_in_example(condition, failure)
        if self.guards.prefers_specializing(condition):
            return self.guards.as_in_example(condition, problem)
        region = self._exploring_region(origin, problem)
        region.width = max(region.width, width)
        position = tuple((id(f.f_code), syntax.span_of(f)) for f in _frames_up_to(region.frame))
        if not region.decisions:
            raise Undecided(PendingGuard(origin, condition, problem, position))
        decision = region.decisions.pop(0)
        if decision.position != position:  # the model's Python is not deterministic
            self.sites.give_up(origin, problem)
        holding = condition if decision.truth else sympy.Not(condition)
        (self.guards.check if decision.is_checked else self.tracer.shape_env.note)(holding)
        return decision.truth

    def _exploring_region(self, origin: Site, problem: Problem) -> Region:
        """The innermost region, if paths may fork in it. Otherwise restarts with the next fallback."""
        depth = len(self.tracer.scopes)
        for construct in reversed(self.stack):
            if isinstance(construct, Barrier):
                if construct.is_loop:
                    break
                self.sites.passed_over[construct.site], depth = origin, depth - 1
                continue
            is_in_reach = construct.depth == depth  # and not beyond the body of torch.cond or its kin
            if is_in_reach and construct is self.stack[-1] and construct.decisions is not None:
                return construct
            # Once rewritten, a function between the region and the guard is a smaller region.
            self.autograph.rewrite_innermost(_frames_up_to(construct.frame))
            if not is_in_reach:
                break
            self.sites.exploring[construct.site] = origin
            raise Restart(f"paths fork in the region at {construct.site}, for the condition at {origin}")
        return self.sites.give_up(origin, problem)

    def note_joined(self, joined: Joined) -> None:
        """Registers a proxy that a merge made, so that a test of its identity is noticed."""
        self.joined[id(joined.value)] = joined

    def may_try(self, site: Site) -> bool:
        """Whether a call may give a proxy that is not needed. A later failure restarts without it."""
        if self.sites.origin_of(site) is not None:
            return False
        self.merged[site] = None
        return True

    # Exceptions

    def raise_if(self, condition: Boolean, kind: type[Exception]) -> None:
        """Raises `kind` on the path where the condition holds, if the model would catch it."""
        known = self.tracer.shape_env.implied(condition)
        is_models_own = self.tracer.shape_env.guard_handler is self.guards and not self.tracer.decomposing
        if known is False or not is_models_own:
            return
        if not self.handlers.would_catch(kind):
            is_a_bound = kind is IndexError and known is None and isinstance(condition, Relational)
            if is_a_bound and self.may_assume_false(condition, kind):
                self.tracer.shape_env.note(~condition)  # after `x[-1]`, `x` is not empty
            return
        what = f"{kind.__name__} is raised here on some inputs only, and the model catches it."
        problem = Problem(what, self.tracer.locator.here(), TEST_FOR_IT)
        if known or self.decide(self.site_here(), condition, problem):
            raise exceptions.simulated(kind)

    def assume_false(self, failure: Boolean, raised: Any, is_checked: bool | None = None) -> bool:
        """Assumes that the condition on which the model raises is false. Returns False if it may not.

        The graph checks an assumption on sizes, which is cheap, and not one on data. `is_checked` overrides
        that.
        """
        if not self.may_assume_false(failure, raised):
            return False
        shape_env, condition = self.tracer.shape_env, sympy.Not(failure)
        self.guards.refine(condition)
        condition = shape_env.replace(condition)
        is_checked = shape_env.hint(condition) is not None if is_checked is None else is_checked
        if shape_env.known(condition) is None:
            (self.guards.check if is_checked else shape_env.note)(condition)
        return True

    def may_assume_false(self, failure: Boolean, raised: Any) -> bool:
        """Whether `failure` may be assumed false: the example avoids it, and no handler awaits `raised`."""
        shape_env = self.tracer.shape_env
        return not (
            (shape_env.is_sure_of(failure) and shape_env.hint(failure)) or self.handlers.would_catch(raised)
        )

    def is_raised_in_eager(self, error: BaseException) -> bool:
        """Whether eager raises the error too, unlike one for a variable that a merge left undefined."""
        if (name := exceptions.missing_variable(error)) is not None:
            # In a Loop, an earlier iteration may have set it.
            return name not in self.undefined and not any(getattr(c, "is_loop", False) for c in self.stack)
        return exceptions.is_raised_in_eager(error)

    def on_exception(self, frame: FrameType, error: BaseException) -> None:
        if isinstance(error, (GeneratorExit, StopIteration, KeyboardInterrupt, SystemExit)):
            return
        if not self.is_raised_in_eager(error):
            note_raised(error)

    # Failures

    def require_real_key(self, error: BaseException) -> None:
        """Aborts if a look-up has failed whose key may hold a symbol's name, where eager's holds digits."""
        if self.made_text is not None and type(error) is KeyError and str in map(type, error.args):
            what = "A number that varies is made into text here, and a look-up by text then fails."
            raise Abort(
                Problem(what, self.made_text, "Index a list, such as an nn.ModuleList, by the number.")
            )

    def recover(self, error: Exception | Abort) -> None:
        """Restarts if another trace may avoid the error."""
        if (undefined := self.undefined.get(exceptions.missing_variable(error) or "")) is not None:
            undefined.escalate(undefined.reason)
        self.autograph.rewrite_after(error)
        suspects = [site for site in self.merged if site not in self.sites.suspects]
        if suspects and len(self.sites.suspects) < _MOST_SUSPECTS:
            self.sites.suspects[suspects[-1]] = True
            raise Restart(f"the merge at {suspects[-1]} may have caused a later failure")

    @contextmanager
    def attempting(self, site: Site, can_give_up: bool) -> Iterator[None]:
        """Turns a failure in the block into a restart if that may help, giving up `site` as a last resort."""
        try:
            yield
        except (Exception, Abort) as error:
            self.recover(error)
            if can_give_up and site not in self.sites.given_up:
                self.sites.give_up(site, problem_of(error, self.tracer.locator))
            self.require_real_key(error)
            raise

    def unmerged(self) -> Callable[[str], Problem]:
        """A function from what differs between the paths to the `Problem` of the current statement."""
        location = self.tracer.locator.here()
        what = "After this line, {}, depending on the path taken."
        return lambda reason: Problem(what.format(reason), location, SAME_FORM)


def problem_of(error: BaseException, locator: Locator) -> Problem:
    """The `Problem` to report for an exception that ended a trace."""
    if isinstance(error, Abort):
        return error.problem
    if isinstance(error, Refusal):
        return Problem(str(error), locator.of_exception(error), "")
    return Problem(
        f"The model cannot be traced: {type(error).__name__}: {brief(error)}",
        locator.of_exception(error),
        "Here tensors have no data and dynamic sizes are symbols. Keep the line to torch operations.",
    )


def _is_repeated(construct: Region | Barrier) -> bool:
    return isinstance(construct, Region) or construct.is_loop


def _frames_up_to(outer: FrameType) -> Iterator[FrameType]:
    """The model's frames within `outer`, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outer:
        if is_models(frame):
            yield frame
        frame = frame.f_back


# Unset in other threads, which may run rewritten code while this one traces.
active_paths: ContextVar[Paths] = ContextVar("active_paths")
