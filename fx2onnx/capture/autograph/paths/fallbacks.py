"""The places in the model's Python where paths part, and what earlier traces found out about each."""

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
    dying: frozenset[str] = field(default=frozenset(), compare=False)
    unaliased: frozenset[str] = field(default=frozenset(), compare=False)

    def __str__(self) -> str:
        return f"{relative_path(self.file)}:{self.span[0]}" if self.span else "the model's call"

    def as_(self, role: str) -> "Site":
        return replace(self, role=f"{self.role}.{role}")


@dataclass
class Sites:
    """What is known of the sites, over all the traces of an export. Learning more restarts the trace.

    A branch is merged where it ends if it can be. If not, the statements that read what differs are traced
    in both arms; then the paths are kept apart through ever wider regions; and last, it is given up.
    """

    # The variables for whose sake the statements after an `if` are traced in both arms.
    tails: defaultdict[Site, set[str]] = field(default_factory=lambda: defaultdict(set))
    forked: dict[Site, Problem] = field(default_factory=dict)
    given_up: dict[Site, Problem] = field(default_factory=dict)  # it follows the example, or is refused
    # Merged branches that are forked in the hope of curing a later failure. False once that hope is gone.
    suspects: dict[Site, bool] = field(default_factory=dict)
    # These two map to the site that they serve: regions in which paths fork, and those that proved too small.
    exploring: dict[Site, Site] = field(default_factory=dict)
    passed_over: dict[Site, Site] = field(default_factory=dict)
    peeled: set[Site] = field(default_factory=set)  # loops whose first iteration is traced by itself
    # How often the code at each place was traced within a loop that is itself traced again and again.
    repeats: Counter[Location] = field(default_factory=Counter)
    live: set[Site] = field(default_factory=set)  # loops that change the list which they go through
    shared_lists: set[Location] = field(
        default_factory=set
    )  # where one grows that code reaches in other ways
    keeps_types_apart: bool = False  # an int is not joined with a float, nor a number with a tensor

    def origin_of(self, site: Site) -> Site | None:
        """The site for whose sake this branch is not merged where it ends, if there is one."""
        is_origin = site in self.forked or self.suspects.get(site)
        return site if is_origin else self.passed_over.get(site)

    def fork(self, site: Site, problem: Problem) -> NoReturn:
        self.forked[site] = problem
        raise Restart(f"the branches at {site} cannot be merged")

    def pass_over(self, site: Site, origin: Site) -> NoReturn:
        self.passed_over[site] = origin
        raise Restart(f"the region at {site} is too small for the condition at {origin}")

    def give_up(self, origin: Site, problem: Problem) -> NoReturn:
        if origin not in self.forked and self.suspects.get(origin):
            self.suspects[origin] = False
        else:
            self.given_up[origin] = problem
        for marks in (self.exploring, self.passed_over):
            for site in [site for site, served in marks.items() if served == origin]:
                del marks[site]
        raise Restart(f"gave up on {origin}: {problem.what}")
