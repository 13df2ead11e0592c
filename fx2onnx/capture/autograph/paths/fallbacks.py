"""The places in the model's Python where paths diverge, and the fallback that each has reached."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NoReturn

from fx2onnx.capture.environment.locations import relative_path
from fx2onnx.capture.environment.signals import Restart
from fx2onnx.core.errors import Location, Problem


@dataclass(frozen=True)
class Site:
    """A statement or expression. `role` tells apart the several branches that one may give rise to."""

    file: str
    span: tuple[int, ...]
    role: str = ""
    # Of its function's variables: those that nothing reads after a `return`, and those whose lists and
    # dicts have no other name.
    dead_after_return: frozenset[str] = field(default=frozenset(), compare=False)
    unaliased: frozenset[str] = field(default=frozenset(), compare=False)

    def __str__(self) -> str:
        return f"{relative_path(self.file)}:{self.span[0]}" if self.span else "the model's call"

    def as_(self, role: str) -> "Site":
        """The site of one part of this statement or expression."""
        return replace(self, role=f"{self.role}.{role}")


@dataclass
class Sites:
    """What the traces of an export have learnt about its sites. Learning more restarts the trace.

    An If is merged where it ends if it can be. The fallbacks are, in order: to trace the statements that read
    what differs in both branches; to keep the paths apart through ever wider regions; and to give up.
    """

    # The variables for whose sake the statements after an `if` are traced in both branches.
    tails: defaultdict[Site, set[str]] = field(default_factory=lambda: defaultdict(set))
    forked: dict[Site, Problem] = field(default_factory=dict)
    given_up: dict[Site, Problem] = field(default_factory=dict)  # these follow the example, or are refused
    # Merged branches that are forked in case the merge caused a later failure. False if that did not help.
    suspects: dict[Site, bool] = field(default_factory=dict)
    # These two map to the site that they serve: regions in which paths fork, and those that proved too small.
    exploring: dict[Site, Site] = field(default_factory=dict)
    passed_over: dict[Site, Site] = field(default_factory=dict)
    peeled: set[Site] = field(default_factory=set)  # loops whose first iteration is traced by itself
    # How often the code at each place was traced within a loop that is itself traced again and again.
    repeats: Counter[Location] = field(default_factory=Counter)
    mutating_loops: set[Site] = field(default_factory=set)  # loops that change the list they iterate over
    # Where a list grows that other code also reaches, so that it cannot become a DynamicList.
    shared_lists: set[Location] = field(default_factory=set)
    keeps_types_apart: bool = False  # an int is not joined with a float, nor a number with a tensor

    def origin_of(self, site: Site) -> Site | None:
        """The site for whose sake this branch is not merged where it ends, if there is one."""
        is_origin = site in self.forked or self.suspects.get(site)
        return site if is_origin else self.passed_over.get(site)

    def fork(self, site: Site, problem: Problem) -> NoReturn:
        """Restarts, with the site's paths kept apart instead of merged."""
        self.forked[site] = problem
        raise Restart(f"the branches at {site} cannot be merged: {problem.what}")

    def pass_over(self, site: Site, origin: Site) -> NoReturn:
        """Restarts, with the paths of `origin` kept apart beyond the region at `site`."""
        self.passed_over[site] = origin
        raise Restart(f"the region at {site} is too small for the condition at {origin}")

    def give_up(self, origin: Site, problem: Problem) -> NoReturn:
        """Restarts, with `origin` following the example or refused. A suspect is merged again instead."""
        if origin not in self.forked and self.suspects.get(origin):
            self.suspects[origin] = False
        else:
            self.given_up[origin] = problem
        for marks in (self.exploring, self.passed_over):
            for site in [site for site, served in marks.items() if served == origin]:
                del marks[site]
        raise Restart(f"gave up on {origin}: {problem.what}")
