"""`for` and `while` in rewritten code: Python's own iterations, or a Loop where their number varies."""

from collections.abc import Callable, Iterator
from typing import Any

from fx2onnx.capture.autograph.paths.branches import Block, choose, condition_in
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.forking import region
from fx2onnx.capture.autograph.paths.loops import trace_loop
from fx2onnx.capture.autograph.paths.paths import Paths, active_paths
from fx2onnx.capture.autograph.shims.builtins import not_, truth
from fx2onnx.capture.autograph.shims.iteration import RowIterator, Rows, long_remainder, rows_of
from fx2onnx.capture.environment.signals import Abort, Restart
from fx2onnx.core.symbolic import Symbolic

Body = Callable[[Any], None]

_MOST_TURNS_UNROLLED = 16  # of a range with a symbolic break; more become a Loop if they can
_MOST_GUARDED_TURNS = 10_000


def while_(site: Site, stops: Block, test: Block, body: Block) -> None:
    def keep_going() -> Any:
        return choose(site.as_("test"), stops(), lambda: False, lambda: truth(test()), [test])

    while (running := truth(keep_going())) is True:
        region(site.as_("turn"), body)
    if running is not False:
        trace_loop(site, None, running, lambda index: (body(), keep_going())[1], [test, body])


def for_(site: Site, stops: Block, items: Any, body: Body) -> None:
    paths = active_paths.get(None)
    if paths is not None and type(items) is RowIterator:
        return while_(site, stops, items.has_next, lambda: body(items.advance()))
    if paths is not None and (rows := rows_of(items)) is not None:
        if site not in paths.sites.given_up:
            return _for_rows(paths, site, stops, rows, body)
        if not _may_be_fixed(paths, rows.length):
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
    """After a `break` that varies, each further iteration is traced under the condition that none came."""
    # Going on would be noticed: the iterator has a name, or runs the model's code.
    is_observable = isinstance(items, Iterator) or (
        hasattr(iterator, "gi_frame") and _has_own_iteration(items)
    )
    guarded, stopped = 0, False

    def turn(item: Any) -> None:
        if stopped is False:
            region(site.as_("turn"), lambda: body(item), [body])
        else:
            choose(site.as_("guard"), stopped, lambda: None, lambda: body(item), [body])

    for position, item in enumerate(iterator):
        may_roll_up = stopped is not False and site not in paths.sites.given_up
        rest = long_remainder(items, position, item, _MOST_TURNS_UNROLLED) if may_roll_up else None
        if rest is not None:
            return _for_rows(paths, site, stops, rest, body)
        if (guarded := guarded + (stopped is not False)) > _MOST_GUARDED_TURNS:
            paths.tracer.abort(
                "This loop ends on a tensor's value, and seems endless otherwise.", "Use `while`."
            )
        turn(item)
        stopped = bool(truth(stops())) if is_observable else truth(stops())
        if stopped is True:
            break
    return None


def _has_own_iteration(items: Any) -> bool:
    return not type(items).__iter__.__module__.startswith(("torch", "fx2onnx", "collections"))


def _for_rows(paths: Paths, site: Site, stops: Block, rows: Rows, body: Body) -> None:
    shape_env, is_live = paths.tracer.shape_env, site in paths.sites.live

    def turn(index: Any) -> Any:
        length = rows.present_length()
        is_within = length is None or condition_in(length >= index + 1)
        if isinstance(is_within, Symbolic):  # so that `x[index : index + 1]` is known to have one row
            shape_env.note(is_within.expr)
        body(rows.at(index))
        if is_live:
            return not_(stops()) & (index + 1 < rows.present_length())
        if shape_env.unwrap(rows.present_length()) != shape_env.unwrap(rows.length):
            paths.sites.live.add(site)
            raise Restart(f"the loop at {site} changes the list that it iterates over")
        return not_(stops())

    starts = not_(stops()) & (rows.length > 0) if is_live else not_(stops())
    can_unroll = not is_live and (isinstance(rows.length, int) or _may_be_fixed(paths, rows.length))
    trace_loop(site, None if is_live else rows.length, starts, turn, [body, rows], can_unroll)


def _may_be_fixed(paths: Paths, length: Any) -> bool:
    return length is not None and paths.guards.may_be_fixed(length.node.expr)
