"""`for` and `while` in rewritten code: Python's own iterations, or a Loop where their number varies."""

from collections.abc import Callable, Iterator
from typing import Any

from fx2onnx.capture.autograph.paths.branches import Block, choose, condition_in
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.forking import region
from fx2onnx.capture.autograph.paths.loops import trace_loop
from fx2onnx.capture.autograph.paths.paths import Paths, active_paths
from fx2onnx.capture.autograph.recurrences import is_recurrence
from fx2onnx.capture.autograph.shims.builtins import not_, truth
from fx2onnx.capture.autograph.shims.iteration import (
    SymbolicIterable,
    SymbolicIterator,
    as_symbolic_iterable,
    long_remainder,
)
from fx2onnx.capture.environment.signals import Abort, Restart
from fx2onnx.core.symbolic import Symbolic

IMPLEMENTS_PYTHON = True  # see `exceptions.implements_python`

Body = Callable[[Any], None]

_MOST_UNROLLED_ITERATIONS = (
    16  # of a recurrence, or a range with a symbolic break; more become a Loop if they can
)
_MOST_GUARDED_ITERATIONS = 10_000


def while_(site: Site, stops: Block, test: Block, body: Block) -> None:
    """Runs a `while` statement: in Python while its test is plain, and as a Loop once it is symbolic."""

    def keep_going() -> Any:
        return choose(site.as_("test"), stops(), lambda: False, lambda: truth(test()), [test])

    while (running := truth(keep_going())) is True:
        region(site.as_("unrolled"), body)
    if running is not False:
        trace_loop(site, None, running, lambda index: (body(), keep_going())[1], [test, body])


def for_(site: Site, stops: Block, items: Any, body: Body) -> None:
    """Runs a `for` statement: as a Loop if the number of items is symbolic, and otherwise unrolled."""
    paths = active_paths.get(None)
    if paths is not None and type(items) is SymbolicIterator:
        return while_(site, stops, items.has_next, lambda: body(items.advance()))
    if paths is not None and (elements := as_symbolic_iterable(items)) is not None:
        if elements.kind is range and paths.tracer.shape_env.known(elements.length.node.expr) == 1:
            items = [elements.at(0)]  # as in the branch of a recurrent layer that takes one token
        elif site not in paths.sites.given_up:
            return _for_symbolic(paths, site, stops, elements, body)
        elif not _may_specialize(paths, elements.length):
            raise Abort(paths.sites.given_up[site])
    if paths is None:
        for item in items:
            body(item)
            if stops():
                break
        return None
    paths.iterators.append(iterator := iter(items))
    try:
        return _unrolled(paths, site, stops, items, iterator, body)
    finally:
        paths.iterators.pop()


def _unrolled(
    paths: Paths, site: Site, stops: Block, items: Any, iterator: Iterator[Any], body: Body
) -> None:
    """Traces each iteration by itself. Those after a symbolic `break` go under an If."""
    # Advancing past a `break` would be noticed if the iterator has a name or runs the model's code.
    is_observable = isinstance(items, Iterator) or (
        hasattr(iterator, "gi_frame") and _has_own_iteration(items)
    )
    guarded, stopped = 0, False
    rolls_up = is_recurrence(paths, body)

    def iteration(item: Any) -> None:
        if stopped is False:
            region(site.as_("unrolled"), lambda: body(item), [body])
        else:
            choose(site.as_("guard"), stopped, lambda: None, lambda: body(item), [body])

    for position, item in enumerate(iterator):
        may_roll_up = (rolls_up or stopped is not False) and site not in paths.sites.given_up
        rest = long_remainder(items, position, item, _MOST_UNROLLED_ITERATIONS) if may_roll_up else None
        if rest is not None:
            return _for_symbolic(paths, site, stops, rest, body)
        if (guarded := guarded + (stopped is not False)) > _MOST_GUARDED_ITERATIONS:
            paths.tracer.abort(
                "This loop ends on a tensor's value, and seems endless otherwise.", "Use `while`."
            )
        iteration(item)
        stopped = bool(truth(stops())) if is_observable else truth(stops())
        if stopped is True:
            break
    return None


def _has_own_iteration(items: Any) -> bool:
    return not type(items).__iter__.__module__.startswith(("torch", "fx2onnx", "collections"))


def _for_symbolic(paths: Paths, site: Site, stops: Block, elements: SymbolicIterable, body: Body) -> None:
    """Traces a `for` statement over a `SymbolicIterable` as one Loop."""
    shape_env, is_mutating = paths.tracer.shape_env, site in paths.sites.mutating_loops

    def iteration(index: Any) -> Any:
        length = elements.present_length()
        is_within = length is None or condition_in(length >= index + 1)
        if isinstance(is_within, Symbolic):  # so that `x[index : index + 1]` is known to have one row
            shape_env.note(is_within.expr)
        body(elements.at(index))
        if is_mutating:
            return not_(stops()) & (index + 1 < elements.present_length())
        if shape_env.unwrap(elements.present_length()) != shape_env.unwrap(elements.length):
            paths.sites.mutating_loops.add(site)
            raise Restart(f"the loop at {site} changes the list that it iterates over")
        return not_(stops())

    starts = not_(stops()) & (elements.length > 0) if is_mutating else not_(stops())
    can_unroll = not is_mutating and (
        isinstance(elements.length, int) or _may_specialize(paths, elements.length)
    )
    trace_loop(
        site, None if is_mutating else elements.length, starts, iteration, [body, elements], can_unroll
    )


def _may_specialize(paths: Paths, length: Any) -> bool:
    return length is not None and paths.guards.may_specialize(length.node.expr)
