"""What earlier traces found out about each rewritten statement."""

import enum
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fx2onnx.capture.sequences import Mismatch
from fx2onnx.capture.signals import Abort, Retrace
from fx2onnx.capture.snapshot import Snapshot
from fx2onnx.capture.tracer import active_tracer
from fx2onnx.errors import Location, Problem, brief

# File, line, column, and the variables that outlive the function.
Site: TypeAlias = tuple[str, int, int, tuple[str, ...]]

SAME_FORM = (
    "Give it one structure, dtype and rank on every path, for instance by setting it to a tensor beforehand."
)


class Fallback(enum.Enum):
    UNMERGED = enum.auto()  # trace the rest of the block in both arms
    AS_THE_EXAMPLE = enum.auto()  # take the example's path, and check at run time that it applies
    AT_LEAST_ONCE = enum.auto()  # a loop whose first turn makes what is used after it


class Lost(NamedTuple):
    """A variable that has no one value after a statement. That matters only if it is read."""

    site: Site
    location: Location
    reason: str
    fallbacks: tuple[Fallback, ...]  # to be tried in turn


@dataclass
class Sites:
    fallbacks: defaultdict[Site, dict[Fallback, str]] = field(default_factory=lambda: defaultdict(dict))
    lost: dict[str, Lost] = field(default_factory=dict)
    open_snapshots: list[Snapshot] = field(default_factory=list)  # of the statements being traced
    leftovers: ExitStack = field(
        default_factory=ExitStack
    )  # undoes what the trace put into the model's dicts
    obstacle: str = ""  # why the statement that is asking takes the example's path
    can_follow_the_example: bool = False  # whether the innermost statement being traced has that way out
    rule_out: Callable[..., bool] = lambda *_: False
    may_be_fixed: Callable[..., bool] = lambda *_: False

    def uses(self, site: Site, fallback: Fallback) -> bool:
        return fallback in self.fallbacks.get(site, ())

    def unmerged_in(self, filename: str) -> set[tuple[int, int]]:
        sites = (
            site for site in self.fallbacks if site[0] == filename and self.uses(site, Fallback.UNMERGED)
        )
        return {(line, column) for _, line, column, _ in sites}

    def as_the_example(self, site: Site, ask: Callable[[], Any]) -> Any:
        self.obstacle = self.fallbacks[site][Fallback.AS_THE_EXAMPLE]
        try:
            return ask()
        finally:
            self.obstacle = ""

    @contextmanager
    def attempting(self, site: Site, can_follow_the_example: bool) -> Iterator[None]:
        """A failure within becomes another trace if there is a fallback, and else a clear error."""
        location, outer = active_tracer().locator.here(), self.can_follow_the_example
        self.can_follow_the_example = can_follow_the_example
        try:
            with self.explaining_lost_variables():
                yield
        except Mismatch as mismatch:
            problem = Problem(
                f"After this line, {mismatch}, depending on the path taken.", location, SAME_FORM
            )
            self._fall_back(site, can_follow_the_example, str(mismatch))
            raise Abort(problem) from None
        except Abort as abort:
            self._fall_back(site, can_follow_the_example, abort.problem.what)
            raise
        except Exception as error:
            self._fall_back(site, can_follow_the_example, f"{type(error).__name__}: {brief(error)}")
            raise
        finally:
            self.can_follow_the_example = outer

    @contextmanager
    def explaining_lost_variables(self) -> Iterator[None]:
        try:
            yield
        except NameError as error:
            name = next(iter(re.findall(r"'(\w+)'", str(error))), "")
            if (lost := self.lost.get(name)) is None:
                raise
            for fallback in (f for f in lost.fallbacks if f not in self.fallbacks[lost.site]):
                self.fallbacks[lost.site][fallback] = lost.reason
                raise Retrace from None
            used = active_tracer().locator.of_exception(error).source
            what = f"After this line, {lost.reason}, depending on the path taken. It is used at {used}."
            raise Abort(Problem(what, lost.location, SAME_FORM)) from None

    def _fall_back(self, site: Site, is_possible: bool, reason: str) -> None:
        if is_possible and not self.uses(site, Fallback.AS_THE_EXAMPLE):
            self.fallbacks[site][Fallback.AS_THE_EXAMPLE] = reason.removesuffix(".")
            raise Retrace


active_sites: ContextVar[Sites] = ContextVar("active_sites")
