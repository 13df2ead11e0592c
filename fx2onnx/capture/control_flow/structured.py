"""Records branches and loops. What they write to outer tensors becomes a result like any other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sympy
import torch
from sympy.core.relational import Relational
from sympy.logic.boolalg import Boolean
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from fx2onnx.capture.control_flow.join import (
    JOINABLE,
    AbstractValue,
    abstract_value_of,
    dim_order_of,
    flatten_joinable,
    from_graph_value,
    join,
    lay_out,
    storage_of,
    to_graph_value,
    type_in_graph,
)
from fx2onnx.capture.control_flow.lists import JoinError, appends_before
from fx2onnx.capture.tracer.scalars import NUMBER_TYPES, number_type_of, truth_of
from fx2onnx.capture.tracer.tensors import MaybeClobbered, Storage, mark_may_alias
from fx2onnx.capture.tracer.tracer import Scope, Tracer, active_tracer
from fx2onnx.core.equality import same_value
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Symbolic, expr_of, from_expr
from fx2onnx.core.types import SequenceType, TensorType

_MOST_TESTS_IN_A_FLAG = 4  # a flag set by many branches in a row is passed on by them, lest its formula grow


def condition_of(tracer: Tracer, test: Any) -> bool | Symbolic:
    """The truth of a tensor or a number, as a bool if it is known. No guard is evaluated."""
    if isinstance(test, Tensor):
        test = truth_of(tracer, test)
    elif number_type_of(test) is not bool:
        test = test != 0
    condition = tracer.shape_env.unwrap(test)
    known = tracer.shape_env.implied(condition.expr) if isinstance(condition, Symbolic) else None
    return condition if known is None else known


class Conditional:
    """An If being recorded. Trace each of its two branches, then `merge` their results."""

    def __init__(self, tracer: Tracer, condition: Symbolic) -> None:
        self._tracer, self.condition = tracer, condition
        self._scopes = {True: Scope(), False: Scope()}
        self._outer_symbols = tracer.shape_env.in_scope()

    @contextmanager
    def branch(self, taken: bool) -> Iterator[None]:
        """Within this, nodes go into the branch for `taken`, where the condition has that value."""
        with self._tracer.inside(self._scopes[taken]) as scope:
            if not scope.facts:
                self._tracer.shape_env.note((self.condition if taken else ~self.condition).expr)
            yield

    def abstract_value_of(self, if_true: Any, if_false: Any) -> AbstractValue:
        """The join of the two branches' values. Raises `JoinError` if there is none."""
        avals = []
        for taken, value in ((True, if_true), (False, if_false)):
            with self.branch(taken):
                avals.append(abstract_value_of(self._tracer, value))
        return join(self._tracer, avals[0], avals[1], self._tracer.shape_env.hint(self.condition.expr))

    def merge(self, pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
        """For each (value if true, value if false), the value after the branch."""
        tracer = self._tracer
        merged = [self._choice_of_numbers(*pair) for pair in pairs]
        passed = [pair for pair, choice in zip(pairs, merged) if choice is None]
        written = {storage: None for scope in self._scopes.values() for storage in scope.written}
        updates = {m: tuple(scope.written.get(m, m.node) for scope in self._scopes.values()) for m in written}
        clobbered = {
            m: node for m, nodes in updates.items() for node in nodes if isinstance(node, MaybeClobbered)
        }
        updates = {storage: nodes for storage, nodes in updates.items() if storage not in clobbered}

        outputs = [*passed, *updates.values()]
        avals = [self.abstract_value_of(*pair) for pair in outputs]
        for side, (taken, scope) in enumerate(self._scopes.items()):
            with self.branch(taken):
                scope.graph.output(
                    tuple(to_graph_value(tracer, pair[side], aval) for pair, aval in zip(outputs, avals))
                )
        graphs = [scope.graph for scope in self._scopes.values()]
        node = tracer.primitive(Primitive.BRANCH, (self.condition, *graphs), tuple(map(type_in_graph, avals)))
        items = [tracer.item_of(node, index) for index in range(len(avals))]

        for storage, content in (dict(zip(updates, items[len(passed) :])) | clobbered).items():
            tracer.overwrite(storage, content)
        results = []
        for pair, item, aval in zip(passed, items, avals):
            order, other = (dim_order_of(tracer, value) for value in pair)
            results.append(lay_out(from_graph_value(tracer, item, aval), order if order == other else None))
            mark_may_alias(storage_of(tracer, results[-1]), *(storage_of(tracer, value) for value in pair))
        return [results.pop(0) if choice is None else choice for choice in merged]

    def _choice_of_numbers(self, if_true: Any, if_false: Any) -> Any:
        """A choice between numbers from outside the branches, as an expression. None if it needs If."""
        if not isinstance(if_true, NUMBER_TYPES) or not isinstance(if_false, NUMBER_TYPES):
            return None
        shape_env, test = self._tracer.shape_env, self.condition.expr
        if {number_type_of(if_true), number_type_of(if_false)} == {int, float}:
            if_true, if_false = torch.sym_float(if_true), torch.sym_float(if_false)
        a, b = (expr_of(shape_env.unwrap(number)) for number in (if_true, if_false))
        if number_type_of(if_true) is not number_type_of(if_false) or not all(
            map(self._outer_symbols, (a, b))
        ):
            return None
        if number_type_of(if_true) is bool:
            choice = a if a == b else (test & a) | (~test & b)
            is_short = len(choice.atoms(Relational)) <= _MOST_TESTS_IN_A_FLAG
            return shape_env.wrap(from_expr(_simplified(choice))) if is_short else None
        return if_true if a == b else shape_env.wrap(shape_env.choice(test, a, b))


def _simplified(formula: Boolean) -> Boolean:
    """The formula simplified by logic alone, since sympy's reasoning about the comparisons is slow."""
    letters: dict[Boolean, Boolean] = {}
    for test in sorted(formula.atoms(Relational), key=sympy.default_sort_key):
        letters[test] = ~letters[~test] if ~test in letters else sympy.Symbol(f"test{len(letters)}")
    tests = {letter: test for test, letter in letters.items() if letter.is_Symbol}
    return sympy.simplify_logic(formula.xreplace(letters), deep=False).xreplace(tests)


def cond(test: Any, if_true: Callable[[], Sequence[Any]], if_false: Callable[[], Sequence[Any]]) -> list[Any]:
    """The tensors or numbers that one of two functions returns, chosen at run time."""
    tracer = active_tracer()
    condition = condition_of(tracer, test)
    if not isinstance(condition, Symbolic):
        return list(if_true() if condition else if_false())
    conditional, results = Conditional(tracer, condition), []
    for taken, function in ((True, if_true), (False, if_false)):
        with conditional.branch(taken):
            results.append(function())
    return conditional.merge(list(zip(*results, strict=True)))


def tree_cond(test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """As `cond`, for functions that return pytrees. Raises `JoinError` if structures or constants differ."""
    structures = []

    def joinable_leaves(function: Callable[[], Any]) -> list[Any]:
        leaves, spec = flatten_joinable(function())
        constants = [... if isinstance(leaf, JOINABLE) else leaf for leaf in leaves]
        structures.append((spec, constants))
        first_spec, first_constants = structures[0]
        if first_spec != spec or not all(map(same_value, first_constants, constants)):
            raise JoinError("structured differently in the two branches")
        return [leaf for leaf in leaves if isinstance(leaf, JOINABLE)]

    merged = iter(cond(test, lambda: joinable_leaves(if_true), lambda: joinable_leaves(if_false)))
    spec, constants = structures[0]
    return pytree.tree_unflatten([next(merged) if leaf is ... else leaf for leaf in constants], spec)


class Iteration(NamedTuple):
    """The results of one iteration of a loop."""

    carries: Sequence[Any]
    scan_outputs: Sequence[Tensor] = ()  # each is stacked over the iterations
    keep_going: Any = True


def loop(
    count: Any,
    carries: Sequence[Any],
    body: Callable[..., Iteration],
    starts: Any = True,
    written: Iterable[Storage] = (),
) -> tuple[list[Any], list[Tensor]]:
    """Runs `body(index, *carries)` up to `count` times, or without limit for None.

    Returns the final carries and the scan outputs.
    The body is traced again whenever it turns out to change a carry's size, or to write to an outer tensor
    that `written` does not list.
    Raises `JoinError` if it changes a carry's rank or dtype.
    """
    tracer = active_tracer()
    attempt = _LoopBody(tracer, carries, written)
    while not attempt.trace(body):
        pass
    return attempt.record(count, starts)


class _LoopBody:
    """The body of a loop, traced until the types of what it carries reach a fixed point."""

    def __init__(self, tracer: Tracer, carries: Sequence[Any], written: Iterable[Storage]) -> None:
        self._tracer, self._carries = tracer, list(carries)
        self._avals = [abstract_value_of(tracer, carry) for carry in carries]
        self._sources = [[storage_of(tracer, carry)] for carry in carries]  # what each may be an alias of
        self._aliased_pairs: set[tuple[int, int]] = set()  # the carries that may be aliases of each other
        self._orders = [dim_order_of(tracer, carry) for carry in carries]
        self._written: dict[Storage, AbstractValue] = {s: abstract_value_of(tracer, s.node) for s in written}
        self._clobbered: dict[Storage, MaybeClobbered] = {}
        self._free_sizes: set[Any] = set()
        self._is_outer = tracer.shape_env.in_scope()

    def trace(self, body: Callable[..., Iteration]) -> bool:
        """Traces the body once.

        Returns True at the fixed point: no carried type or alias changed, and no new storage was written.
        """
        tracer, self._scope = self._tracer, Scope()
        with tracer.inside(self._scope):
            index = from_graph_value(
                tracer, tracer.placeholder("index", type_in_graph(int)), int, tracer.shape_env.new_size(None)
            )
            inputs = [
                from_graph_value(tracer, tracer.placeholder("carry", type_in_graph(f)), f)
                for f in self._avals
            ]
            inputs = list(map(lay_out, inputs, self._orders))
            storages = [storage_of(tracer, value) for value in inputs]
            for own, sources in zip(storages, self._sources):
                mark_may_alias(own, *sources)
            for first, second in sorted(self._aliased_pairs):
                mark_may_alias(storages[first], storages[second])
            contents = {own: own.node for own in storages if own is not None}
            self._entries = {
                storage: tracer.placeholder("written", aval) for storage, aval in self._written.items()
            }
            for storage, entry in self._entries.items():
                tracer.overwrite(storage, entry)
            for storage, marker in self._clobbered.items():
                tracer.overwrite(storage, marker)
            self._iteration = body(index, *inputs)
            is_written = any(own.node is not content for own, content in contents.items())
            finds_aliases = is_written and self._refine_aliases()
            return not (self._refine_types() or finds_aliases)

    def _refine_aliases(self) -> bool:
        """Adds the aliases that one iteration leaves in the carries for the next. True if any is new."""
        known = len(self._aliased_pairs), sum(map(len, self._sources))
        storages = (storage_of(self._tracer, value) for value in self._iteration.carries)
        groups = [[own, *own.may_alias] if own is not None else [] for own in storages]
        for position, (group, sources) in enumerate(zip(groups, self._sources)):
            sources += [m for m in group if m.depth < len(self._tracer.scopes) and m not in sources]
            self._aliased_pairs |= {
                (other, position) for other in range(position) if set(groups[other]) & set(group)
            }
        return known != (len(self._aliased_pairs), sum(map(len, self._sources)))

    def _refine_types(self) -> bool:
        """Widens the carried types to cover the iteration's results and writes. True if any changed."""
        tracer = self._tracer
        before = (
            list(self._avals),
            dict(self._written),
            len(self._clobbered),
            sum(map(len, self._sources)),
        )
        orders = list(self._orders)
        for position, value in enumerate(self._iteration.carries):
            if dim_order_of(tracer, value) != orders[position]:
                self._orders[position] = None
            self._avals[position] = self._widened(self._avals[position], abstract_value_of(tracer, value))
            storage = storage_of(tracer, value)
            if storage in self._scope.written and storage not in self._sources[position]:
                self._sources[position].append(storage)
        for storage, node in self._scope.written.items():
            if isinstance(node, MaybeClobbered):
                self._clobbered[storage] = node
                self._written.pop(storage, None)
            else:
                aval = self._written.get(storage) or abstract_value_of(
                    tracer, self._scope.overwritten[storage]
                )
                self._written[storage] = self._widened(aval, abstract_value_of(tracer, node))
        after = self._avals, self._written, len(self._clobbered), sum(map(len, self._sources))
        return before != after or orders != self._orders

    def _widened(self, old: AbstractValue, new: AbstractValue) -> AbstractValue:
        """The join of two abstract values. A size that was widened before already stands for any size."""
        joined = join(self._tracer, old, new)
        if isinstance(joined, type):
            return joined
        if not isinstance(joined, TensorType):
            return joined.keeping(lambda size: self._is_outer(expr_of(size)))
        kept = old.shape if isinstance(old, TensorType) else ()
        shape = [was if was in self._free_sizes else now for was, now in zip(kept, joined.shape)]
        self._free_sizes |= {now for was, now in zip(kept, shape) if was != now}
        return TensorType.contiguous(joined.dtype, shape)

    def record(self, count: Any, starts: Any) -> tuple[list[Any], list[Tensor]]:
        """Adds the Loop node for the body as last traced. Returns the final carries and the scan outputs."""
        tracer, iteration = self._tracer, self._iteration
        avals = [*self._avals, *self._written.values()]
        with tracer.inside(self._scope):
            keep_going: Any = condition_of(tracer, iteration.keep_going)
            lasts = [*iteration.carries, *(storage.node for storage in self._written)]
            tracer.cut_gradients(iteration.scan_outputs)
            scan_outputs = [tracer.argument(output) for output in iteration.scan_outputs]
            self._scope.graph.output(
                (
                    keep_going,
                    *(to_graph_value(tracer, *pair) for pair in zip(lasts, avals)),
                    *scan_outputs,
                )
            )

        starts = condition_of(tracer, starts)
        runs_through = starts is True and keep_going is True
        length = (
            tracer.shape_env.unwrap(torch.sym_max(count, 0))
            if runs_through
            else tracer.shape_env.new_size(None)
        )
        stacked_types = [
            TensorType.contiguous(r.meta["type"].dtype, (length, *r.meta["type"].shape)) for r in scan_outputs
        ]
        firsts = [*self._carries, *(storage.node for storage in self._written)]
        inputs = [to_graph_value(tracer, *pair) for pair in zip(firsts, avals)]
        types = (*(type_in_graph(self._after(aval)) for aval in avals), *stacked_types)
        node = tracer.primitive(Primitive.LOOP, (count, starts, inputs, self._scope.graph), types)
        items = [tracer.item_of(node, index) for index in range(len(types))]

        finals = [from_graph_value(tracer, item, aval) for item, aval in zip(items, self._avals)]
        finals = list(map(lay_out, finals, self._orders))
        for final, last, sources in zip(finals, iteration.carries, self._sources):
            mark_may_alias(storage_of(tracer, final), storage_of(tracer, last), *sources)
        contents = dict(zip(self._written, items[len(finals) :]))
        for storage, content in contents.items() if runs_through else ():
            self._note_length(storage, content, tracer.shape_env.wrap(length))
        for storage, latest in (contents | self._clobbered).items():
            tracer.overwrite(storage, latest)
        return finals, [tracer.results(item) for item in items[len(avals) :]]

    def _note_length(self, storage: Storage, result: fx.Node, iterations: Any) -> None:
        """Gives a list its length after the loop, if it was known before and the body only appends."""
        if not isinstance(self._written[storage], SequenceType):
            return
        (start, held), (entry, added) = map(appends_before, (storage.node, self._scope.written[storage]))  # type: ignore[arg-type]
        is_known = start.meta["type"].is_empty or "length" in start.meta
        if is_known and entry is self._entries[storage] and isinstance(iterations, torch.SymInt):
            result.meta["length"] = start.meta.get("length", 0) + held + added * iterations

    def _after(self, aval: AbstractValue) -> AbstractValue:
        """A carry's abstract value after the loop, with a new symbol for each size that varies in it."""
        if not isinstance(aval, TensorType):
            return aval
        new_size = self._tracer.shape_env.new_size
        return TensorType.contiguous(
            aval.dtype, [new_size(None) if n in self._free_sizes else n for n in aval.shape]
        )
