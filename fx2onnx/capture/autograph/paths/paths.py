"""Where one trace stands among the model's branches and loops, and what it does when one of them fails."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import sympy
from sympy.logic.boolalg import Boolean

from fx2onnx.capture.autograph.paths import exceptions
from fx2onnx.capture.autograph.paths.fallbacks import Site, Sites
from fx2onnx.capture.autograph.paths.handlers import Handlers
from fx2onnx.capture.autograph.paths.promotion import Widened
from fx2onnx.capture.autograph.source import syntax
from fx2onnx.capture.environment.locations import Locator, is_models
from fx2onnx.capture.environment.monitoring import Listener, resumed
from fx2onnx.capture.environment.signals import Abort, Exhausted, Restart, Signal, note_raised, rethrowing
from fx2onnx.capture.environment.snapshot import Snapshot
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import Location, Problem, Refusal, brief

if TYPE_CHECKING:
    from fx2onnx.capture.autograph.converter import Autograph
    from fx2onnx.capture.autograph.guards import UserGuardHandler

# Learns that a merge was too hasty, given why, and starts the trace again. Or refuses.
Escalate = Callable[[str], NoReturn]

SAME_FORM = (
    "Give it one structure, dtype and rank on every path, for instance by setting it to a tensor beforehand."
)
TEST_FOR_IT = "Test for the condition itself, with an `if`."
_MOST_SUSPECTS = 4
_MOST_REPEATS = 400


class Question(NamedTuple):
    """A condition that must be answered both ways, by tracing a region once for each answer."""

    origin: Site
    condition: Boolean
    problem: Problem  # what to report if that cannot be done
    position: tuple[Any, ...]  # the instructions that lead to it, by which a replay knows it again


class Answer(NamedTuple):
    position: tuple[Any, ...]
    truth: bool
    is_checked: bool = False  # the other path only raises, so it has no arm


class Undecided(Signal):
    """A region has come to a question that it has no answer for."""

    def __init__(self, question: Question) -> None:
        super().__init__()
        self.question = question


@dataclass
class Region:
    """Code that can be run again from its start. If it has `answers`, paths may fork in it."""

    site: Site
    frame: FrameType
    depth: int  # how many of the tracer's scopes are open around it
    answers: list[Answer] | None = None
    width: int = 0  # of the widest look-up in it, whose paths are many without being a product


class Barrier(NamedTuple):
    """An arm or a loop's body that is being traced. No path can fork across it."""

    site: Site
    is_loop: bool = False


class Lost(NamedTuple):
    """A variable that has no one value after a statement. That matters only if it is read."""

    reason: str
    escalate: Escalate


class Joined(NamedTuple):
    """A value that stands for one of several objects, and so has not the identity of any."""

    value: Any
    sources: tuple[Any, ...] | None  # None after a loop, where it may be anything
    escalate: Escalate


@dataclass
class Paths(Listener):
    """The state of one trace's control flow."""

    tracer: Tracer
    guards: "UserGuardHandler"
    flow: "Autograph"
    sites: Sites
    model_state: Snapshot
    handlers: Handlers
    stack: list[Region | Barrier] = field(default_factory=list)
    lost: dict[str, Lost] = field(default_factory=dict)
    joined: dict[int, Joined] = field(default_factory=dict)
    merged: dict[Site, None] = field(default_factory=dict)  # the branches that gave a proxy, latest last
    unshared_results: dict[int, Any] = field(default_factory=dict)  # returned objects with no other name
    open_snapshots: list[Snapshot] = field(default_factory=list)  # of the statements being traced
    iterators: list[Any] = field(default_factory=list)  # of the `for` statements being run
    cleanup: ExitStack = field(default_factory=ExitStack)
    tables: dict[int, Any] = field(default_factory=dict)  # the dicts that were given a symbolic key
    has_forked: bool = False
    replaced_lists: list[tuple[list[Any], Location]] = field(default_factory=list)  # by varying ones

    def __post_init__(self) -> None:
        self.widened = Widened(self.tracer, self.sites, self.handlers)

    @contextmanager
    def inside(self, construct: Region | Barrier) -> Iterator[None]:
        """Runs the model's code as the body of a construct, which it cannot leave unnoticed."""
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
        """The site of a question that no rewritten statement asks."""
        frame = next(self.tracer.locator.frames(), None)
        if frame is None:
            return Site("", ())
        return Site(frame.f_code.co_filename, syntax.span_of(frame), "question")

    # Keeping paths apart

    def decide(self, origin: Site, condition: Boolean, problem: Problem, width: int = 0) -> bool:
        """The condition's truth on the path being traced. The other path is traced too, if it can be."""
        if (answer := self.guards.settled(condition)) is not None:
            return answer
        if (failure := self.sites.given_up.get(origin)) is not None:
            return self.guards.as_in_example(condition, failure)
        if self.guards.is_better_fixed(condition):
            return self.guards.as_in_example(condition, problem)
        region = self._exploring_region(origin, problem)
        region.width = max(region.width, width)
        position = tuple((id(f.f_code), syntax.span_of(f)) for f in _frames_up_to(region.frame))
        if not region.answers:
            raise Undecided(Question(origin, condition, problem, position))
        answer_given = region.answers.pop(0)
        if answer_given.position != position:  # the model's Python is not deterministic
            self.sites.give_up(origin, problem)
        holding = condition if answer_given.truth else sympy.Not(condition)
        (self.guards.check if answer_given.is_checked else self.tracer.shape_env.note)(holding)
        return answer_given.truth

    def _exploring_region(self, origin: Site, problem: Problem) -> Region:
        """The innermost region, if paths may fork in it. Otherwise this sees to it that they may."""
        depth = len(self.tracer.scopes)
        for construct in reversed(self.stack):
            if isinstance(construct, Barrier):
                if construct.is_loop:
                    break
                self.sites.passed_over[construct.site], depth = origin, depth - 1
                continue
            is_in_reach = construct.depth == depth  # and not beyond the body of torch.cond or its kin
            if is_in_reach and construct is self.stack[-1] and construct.answers is not None:
                return construct
            # A function on the way is a smaller region, once it is rewritten.
            self.flow.rewrite_innermost(_frames_up_to(construct.frame))
            if not is_in_reach:
                break
            self.sites.exploring[construct.site] = origin
            raise Restart(f"paths fork in the region at {construct.site}, for the condition at {origin}")
        return self.sites.give_up(origin, problem)

    def note_joined(self, joined: Joined) -> None:
        self.joined[id(joined.value)] = joined

    # Exceptions

    def raise_if(self, condition: Boolean, kind: type[Exception]) -> None:
        """Eager raises here under this condition. That matters if the model would catch it."""
        known = self.tracer.shape_env.implied(condition)
        is_models_own = self.tracer.shape_env.guard_handler is self.guards and not self.tracer.decomposing
        if known is False or not is_models_own or not self.handlers.would_catch(kind):
            return
        what = f"{kind.__name__} is raised here on some inputs only, and the model catches it."
        problem = Problem(what, self.tracer.locator.here(), TEST_FOR_IT)
        if known or self.decide(self.site_here(), condition, problem):
            raise exceptions.simulated(kind)

    def rule_out(self, failure: Boolean, raised: Any, is_checked: bool | None = None) -> bool:
        """Takes it that a condition on which the model raises never holds, unless that cannot be right.

        The graph checks this if it is cheap to, that is for sizes, unless `is_checked` says otherwise.
        """
        if not self.may_rule_out(failure, raised):
            return False
        shape_env, condition = self.tracer.shape_env, sympy.Not(failure)
        self.guards.refine(condition)
        condition = shape_env.replace(condition)
        is_checked = shape_env.hint(condition) is not None if is_checked is None else is_checked
        if shape_env.known(condition) is None:
            (self.guards.check if is_checked else shape_env.note)(condition)
        return True

    def may_rule_out(self, failure: Boolean, raised: Any) -> bool:
        shape_env = self.tracer.shape_env
        return not (
            (shape_env.is_sure_of(failure) and shape_env.hint(failure)) or self.handlers.would_catch(raised)
        )

    def is_raised_in_eager(self, error: BaseException) -> bool:
        if (name := exceptions.missing_variable(error)) is not None:
            # In a Loop, an earlier iteration may have set it.
            return name not in self.lost and not any(getattr(c, "is_loop", False) for c in self.stack)
        return exceptions.is_raised_in_eager(error)

    def on_exception(self, frame: FrameType, error: BaseException) -> None:
        if isinstance(error, (GeneratorExit, StopIteration, KeyboardInterrupt, SystemExit)):
            return
        if not self.is_raised_in_eager(error):
            note_raised(error)

    # Failures

    def recover(self, error: Exception | Abort) -> None:
        """Starts the trace again if another trace may not fail like this one."""
        if (lost := self.lost.get(exceptions.missing_variable(error) or "")) is not None:
            lost.escalate(lost.reason)
        self.flow.rewrite_after(error)
        suspects = [site for site in self.merged if site not in self.sites.suspects]
        if suspects and len(self.sites.suspects) < _MOST_SUSPECTS:
            self.sites.suspects[suspects[-1]] = True
            raise Restart(f"the merge at {suspects[-1]} may have caused a later failure")

    @contextmanager
    def attempting(self, site: Site, can_give_up: bool) -> Iterator[None]:
        """A failure within becomes another trace if that may help, in the last resort one without `site`."""
        try:
            yield
        except (Exception, Abort) as error:
            self.recover(error)
            if can_give_up and site not in self.sites.given_up:
                self.sites.give_up(site, problem_of(error, self.tracer.locator))
            raise

    def unmerged(self) -> Callable[[str], Problem]:
        """Makes the problem of the statement being traced, given what differs between its paths."""
        location = self.tracer.locator.here()
        what = "After this line, {}, depending on the path taken."
        return lambda reason: Problem(what.format(reason), location, SAME_FORM)


def problem_of(error: BaseException, locator: Locator) -> Problem:
    """What to tell the user of an exception that ended a trace."""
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
