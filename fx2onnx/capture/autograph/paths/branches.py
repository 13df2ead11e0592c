"""Traces both branches of a symbolic condition, and merges what they did to Python's state."""

from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

from torch import Tensor, nn

from fx2onnx.capture.autograph.paths import exceptions
from fx2onnx.capture.autograph.paths.chosen import Chosen
from fx2onnx.capture.autograph.paths.fallbacks import Site
from fx2onnx.capture.autograph.paths.growing import take_changes, with_varying_lists
from fx2onnx.capture.autograph.paths.pairing import MISSING, UNSET, Changes, Pairing, Pending, as_graph_value
from fx2onnx.capture.autograph.paths.paths import Barrier, Escalate, Joined, Paths, Undefined, active_paths
from fx2onnx.capture.autograph.source.jumps import RESULT, RETURNED
from fx2onnx.capture.control_flow.lists import DynamicList, JoinError
from fx2onnx.capture.control_flow.structured import Conditional, condition_of
from fx2onnx.capture.environment.holders import Content, Holder
from fx2onnx.capture.environment.monitoring import suspended
from fx2onnx.capture.environment.signals import Restart
from fx2onnx.capture.environment.snapshot import Snapshot
from fx2onnx.core.symbolic import SYMBOLIC_TYPES, Symbolic

Block = Callable[[], Any]
# These errors come from the path that was taken, never from the use of a proxy.
_ENDS_A_PATH = (LookupError, ArithmeticError, NameError, StopIteration)


class BranchRaises(BaseException):
    """One branch of an If raises, as it does in eager."""

    def __init__(self, taken: bool, error: Exception) -> None:
        self.taken, self.error = taken, error


def condition_in(test: Any) -> bool | Symbolic:
    """The truth of any object: a bool, or a `Symbolic` if it is known only at run time."""
    kind = type(test)
    if kind is bool or (paths := active_paths.get(None)) is None:
        return bool(test)
    if issubclass(kind, DynamicList):
        return condition_in(test.length())
    is_traced = kind in SYMBOLIC_TYPES or issubclass(kind, Tensor)
    return condition_of(paths.tracer, test) if is_traced else bool(test)


def choose(
    site: Site, test: Any, if_true: Block, if_false: Block, blocks: Sequence[Any] = (), width: int = 0
) -> Any:
    """As `if_true() if test else if_false()`. `blocks` are the model's functions that the two wrap."""
    condition = condition_in(test)
    if not isinstance(condition, Symbolic):
        return if_true() if condition else if_false()
    paths = active_paths.get()
    taken: bool | None
    if (origin := paths.sites.origin_of(site)) is not None:
        problem = paths.sites.forked.get(origin) or paths.unmerged()("the paths cannot be merged")
        taken = paths.decide(origin, condition.expr, problem, width)
    else:
        with suspended():
            taken, result = _merged(paths, site, condition, (if_true, if_false), blocks)
        if taken is None:
            return result
    return if_true() if taken else if_false()


def _merged(
    paths: Paths, site: Site, condition: Symbolic, branches: tuple[Block, Block], blocks: Sequence[Any]
) -> tuple[bool | None, Any]:
    """Returns (None, the merged result), or (the branch to run instead, None) if no If was recorded."""
    sites, problem_of = paths.sites, paths.unmerged()
    has_example = paths.tracer.shape_env.likely_value(condition.expr) is not None

    def escalate(reason: str) -> NoReturn:
        sites.fork(site, problem_of(reason))

    def merge(snapshot: Snapshot) -> Any:
        merger = Merger(
            paths, site, Conditional(paths.tracer, condition), snapshot, escalate, [*blocks, *branches]
        )
        return merger.run(branches, lists_may_hold_numbers=not has_example)

    if site in sites.given_up:
        return paths.decide(site, condition.expr, sites.given_up[site]), None
    with paths.attempting(site, can_give_up=has_example):
        try:
            return None, with_varying_lists(paths, [*blocks, *branches], merge)
        except JoinError as join_error:
            escalate(str(join_error))
        except BranchRaises as raising:
            failure, kind = condition if raising.taken else ~condition, type(raising.error)
            if not paths.assume_false(failure.expr, kind, is_checked=True):
                escalate(f"{kind.__name__} is raised or not")
            return not raising.taken, None


def run_branch(paths: Paths, site: Site, conditional: Conditional, taken: bool, block: Block) -> Any:
    """Traces one branch. Raises `BranchRaises` if it ends in an exception that eager has too."""
    try:
        with conditional.branch(taken), paths.inside(Barrier(site)):
            return block()
    except Exception as error:
        paths.require_real_key(error)
        if paths.is_raised_in_eager(error):
            is_sure = exceptions.is_deliberate(error) or hasattr(error, "is_raised_in_eager")
            if is_sure or isinstance(error, _ENDS_A_PATH) or paths.handlers.would_catch(type(error)):
                raise BranchRaises(taken, error) from None
        paths.recover(error)  # while the branch's undefined variables are known
        raise


class Merger:
    """Traces the two branches of one If, and merges the Python state that they leave."""

    def __init__(
        self,
        paths: Paths,
        site: Site,
        conditional: Conditional,
        snapshot: Snapshot,
        escalate: Escalate,
        blocks: Sequence[Any],
    ) -> None:
        self._paths, self._site, self._conditional = paths, site, conditional
        self._snapshot, self._escalate = snapshot, escalate
        self._variables = variables_of(snapshot, site, blocks)
        self._is_outer = paths.tracer.shape_env.in_scope()

    def run(self, branches: tuple[Block, Block], lists_may_hold_numbers: bool) -> Any:
        """Traces both branches, writes the merged state, and returns the merged result."""
        paths = self._paths
        first, changed_if_true, undefined_if_true = self._trace_branch(True, branches[0])
        second, changed_if_false, undefined_if_false = self._trace_branch(False, branches[1])
        sides = changed_if_true, changed_if_false
        replaceable = replaceable_in(paths, self._site, self._variables, sides)
        pairing = _BranchPairing(
            self._snapshot, sides, replaceable, self._site, self._conditional, self._is_outer, self._escalate
        )
        result = pairing.named("the value", first, second, ())
        pairing.pair_changes(lists_may_hold_numbers)

        joined = self._conditional.merge(pairing.leaves)
        pairing.write(joined)
        paths.undefined |= undefined_if_true | undefined_if_false
        for name, reason in pairing.undefined.items():
            # A variable that was already undefined keeps the reason of the earlier statement.
            is_new = MISSING.text not in reason or name not in paths.undefined
            if is_new:
                paths.undefined[name] = Undefined(reason, self._escalation_for(name))
        self._note_proxies(pairing, joined)
        return result(joined)

    def _trace_branch(
        self, taken: bool, block: Block
    ) -> tuple[Any, dict[Holder, Content], dict[str, Undefined]]:
        """Traces one branch and undoes it. Returns its result, its changes and what it left undefined."""
        paths, outer_undefined = self._paths, dict(self._paths.undefined)
        try:
            result = run_branch(paths, self._site, self._conditional, taken, block)
            changes, undefined = take_changes(self._snapshot), paths.undefined
        except BranchRaises:
            take_changes(self._snapshot)
            raise
        finally:
            paths.undefined = outer_undefined
        if (flag := self._variables.get(RETURNED)) is not None:
            with self._conditional.branch(taken):
                has_returned = condition_of(paths.tracer, changes.get(flag, flag.before)[0]) is True
            dead_after_return = [
                holder for name, holder in self._variables.items() if name in self._site.dead_after_return
            ]
            changes |= {holder: {0: UNSET} for holder in dead_after_return if has_returned}
        return (
            result,
            changes,
            {name: entry for name, entry in undefined.items() if outer_undefined.get(name) is not entry},
        )

    def _escalation_for(self, name: str) -> Escalate:
        sites, site, escalate = self._paths.sites, self._site, self._escalate

        def duplicate_tail(reason: str) -> NoReturn:
            if name in sites.tails[site]:
                escalate(reason)
            sites.tails[site].add(name)
            raise Restart(f"`{name}` cannot be merged at {site}, so its uses move into the branches")

        return duplicate_tail if site.role == "if" else escalate

    def _note_proxies(self, pairing: Pairing, joined: list[Any]) -> None:
        paths = self._paths
        for pending, a, b in pairing.rebuilt:
            value, sources = pending(joined), tuple(x for x in (a, b) if x is not UNSET)
            if isinstance(sources[0], nn.Parameter):
                value._is_param = True  # makes `isinstance(value, nn.Parameter)` true
            paths.note_joined(Joined(value, sources, self._escalate))
        note_results(paths, pairing, self._variables)
        has_proxy = any(not isinstance(value, Tensor) for value in joined)
        has_proxy |= any(paths.promotions.narrowest(value) for value in joined)
        if has_proxy or any(
            self._snapshot.has_seen(x) or _is_view(x) for pair in pairing.leaves for x in pair
        ):
            paths.merged[self._site] = None


def variables_of(snapshot: Snapshot, site: Site, blocks: Sequence[Any]) -> dict[str, Holder]:
    """The variables of the site's function that these blocks of it share, by name."""
    own = [b for b in blocks if type(b) is FunctionType and b.__code__.co_filename == site.file]
    cells = {id(c): n for block in own for n, c in zip(block.__code__.co_freevars, block.__closure__ or ())}
    return {cells[id(holder.target)]: holder for holder in snapshot.parts if id(holder.target) in cells}


def replaceable_in(
    paths: Paths, site: Site, variables: dict[str, Holder], sides: Sequence[Changes]
) -> set[int]:
    """The ids of the objects that are known to lose their only name on some side."""
    assigned = {name: holder for name, holder in variables.items() if any(holder in side for side in sides)}
    found = {id(holder.before.get(0)) for name, holder in assigned.items() if name in site.unaliased}
    return found | paths.unshared_results.keys() if RESULT in assigned else found


def note_results(paths: Paths, pairing: Pairing, variables: dict[str, Holder]) -> None:
    """Notes the objects that a `return` made, which the `return` of a later branch may replace."""
    result = variables.get(RESULT)
    if result is not None and not pairing.has_shared_objects:
        paths.unshared_results |= {id(made): made for holder, made in pairing.objects if holder == result}


class _BranchPairing(Pairing):
    """Matches the states that the two branches of an If leave."""

    def __init__(
        self,
        snapshot: Snapshot,
        sides: tuple[Changes, Changes],
        replaceable: set[int],
        site: Site,
        conditional: Conditional,
        is_outer: Callable[[Any], bool],
        escalate: Escalate,
    ) -> None:
        super().__init__(snapshot, sides, replaceable)
        self._paths, self._site, self._conditional = active_paths.get(), site, conditional
        self._is_outer, self._escalate = is_outer, escalate

    def check_leaf(self, a: Any, b: Any) -> tuple[Any, Any]:
        tracer = self._paths.tracer
        with self._conditional.branch(True):
            first = as_graph_value(tracer, a, b, self._is_outer)
        with self._conditional.branch(False):
            second = as_graph_value(tracer, b, a, self._is_outer)
        self._conditional.abstract_value_of(first, second)
        return first, second

    def pair_other(self, a: Any, b: Any, path: tuple[Any, ...]) -> Pending:
        """Matches two functions or modules as a `Chosen`, which branches when it is called."""
        (first, i), (second, j) = Chosen.parts(a), Chosen.parts(b)
        if not all(map(self._outlives_the_branches, options := [*first, *second])):
            return super().pair_other(a, b, path)
        index = self.leaf(i, j + len(first), path)
        return lambda joined: chosen(self._site, options, index(joined), self._escalate)

    def _outlives_the_branches(self, function: Any) -> bool:
        if type(function) is MethodType:
            return self._snapshot.has_seen(function.__self__)
        if type(function) is FunctionType:
            has_state = function.__closure__ or function.__defaults__ or function.__kwdefaults__
            return not has_state or self._snapshot.has_seen(function)
        if type(function) is BuiltinFunctionType:
            return function.__self__ is None or isinstance(function.__self__, (ModuleType, type))
        return isinstance(function, nn.Module) and self._snapshot.has_seen(function)


def chosen(site: Site, options: Sequence[Any], index: Any, escalate: Escalate) -> Any:
    """The proxy for `options[index]`, where all the options are functions or modules."""

    def call(args: Any, kwargs: Any) -> Any:
        here = active_paths.get().site_here().as_("call")
        return among(here, index, len(options), lambda position: options[position](*args, **kwargs))

    proxy = Chosen(options, index, call, escalate)
    active_paths.get().note_joined(Joined(proxy, tuple(options), escalate))
    return proxy


def among(site: Site, index: Any, count: int, option: Callable[[int], Any]) -> Any:
    """As `option(index)`, for an index below `count`. The Ifs nest only as deep as its logarithm."""

    def between(low: int, high: int) -> Any:
        if (middle := (low + high) // 2) == low:
            return option(low)
        branches = (lambda: between(low, middle)), (lambda: between(middle, high))
        return choose(site, index < middle, *branches, width=count)

    return between(0, count)


def _is_view(value: Any) -> bool:
    return getattr(getattr(value, "storage_view", None), "parent", None) is not None
