"""Records branches and loops. What they write to outer tensors becomes a result like any other."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import sympy
import torch
from sympy.core.relational import Relational
from sympy.logic.boolalg import Boolean
from torch import Tensor

from fx2onnx.capture.control_flow.join import (
    Form,
    dim_order_of,
    form_of,
    join,
    lay_out,
    memory_of,
    receive,
    send,
    type_in_graph,
)
from fx2onnx.capture.tracer.scalars import NUMBER_TYPES, kind_of, truth_of
from fx2onnx.capture.tracer.tensors import Clouded, Memory, entangle
from fx2onnx.capture.tracer.tracer import Scope, Tracer, active_tracer
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import Symbolic, expr_of, from_expr
from fx2onnx.core.types import TensorType

_MOST_TESTS_IN_A_FLAG = 4  # a flag set by many branches in a row is passed on by them, lest its formula grow


def condition_of(tracer: Tracer, test: Any) -> bool | Symbolic:
    """The truth of a tensor or number, without asking for it."""
    if isinstance(test, Tensor):
        test = truth_of(tracer, test)
    elif kind_of(test) is not bool:
        test = test != 0
    condition = tracer.symbols.unwrap(test)
    known = tracer.symbols.implied(condition.expr) if isinstance(condition, Symbolic) else None
    return condition if known is None else known


class Branch:
    """Trace each arm within `arm()`, then `merge` what they made."""

    def __init__(self, tracer: Tracer, condition: Symbolic) -> None:
        self._tracer, self.condition = tracer, condition
        self._scopes = {True: Scope(), False: Scope()}
        self._outer_symbols = tracer.symbols.at_hand()

    @contextmanager
    def arm(self, taken: bool) -> Iterator[None]:
        with self._tracer.inside(self._scopes[taken]):
            self._tracer.symbols.note((self.condition if taken else ~self.condition).expr)
            yield

    def form_of(self, if_true: Any, if_false: Any) -> Form:
        """Raises `Mismatch` if the two cannot be one value."""
        forms = []
        for taken, value in ((True, if_true), (False, if_false)):
            with self.arm(taken):
                forms.append(form_of(self._tracer, value))
        return join(self._tracer, forms[0], forms[1], self._tracer.symbols.hint(self.condition.expr))

    def merge(self, pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
        """For each (value if true, value if false), the value after the branch."""
        tracer = self._tracer
        merged = [self._choice_of_numbers(*pair) for pair in pairs]
        passed = [pair for pair, choice in zip(pairs, merged) if choice is None]
        written = {memory: None for scope in self._scopes.values() for memory in scope.written}
        updates = {m: tuple(scope.written.get(m, m.node) for scope in self._scopes.values()) for m in written}
        clouds = {m: node for m, nodes in updates.items() for node in nodes if isinstance(node, Clouded)}
        updates = {memory: nodes for memory, nodes in updates.items() if memory not in clouds}

        outputs = [*passed, *updates.values()]
        forms = [self.form_of(*pair) for pair in outputs]
        for side, (taken, scope) in enumerate(self._scopes.items()):
            with self.arm(taken):
                scope.graph.output(
                    tuple(send(tracer, pair[side], form) for pair, form in zip(outputs, forms))
                )
        graphs = [scope.graph for scope in self._scopes.values()]
        node = tracer.primitive(Primitive.BRANCH, (self.condition, *graphs), tuple(map(type_in_graph, forms)))
        items = [tracer.item_of(node, index) for index in range(len(forms))]

        for memory, content in (dict(zip(updates, items[len(passed) :])) | clouds).items():
            tracer.overwrite(memory, content)
        results = []
        for pair, item, form in zip(passed, items, forms):
            order, other = (dim_order_of(tracer, value) for value in pair)
            results.append(lay_out(receive(tracer, item, form), order if order == other else None))
            entangle(memory_of(tracer, results[-1]), *(memory_of(tracer, value) for value in pair))
        return [results.pop(0) if choice is None else choice for choice in merged]

    def _choice_of_numbers(self, if_true: Any, if_false: Any) -> Any:
        """A choice between numbers that are known outside the arms is an expression, and needs no If."""
        if not isinstance(if_true, NUMBER_TYPES) or not isinstance(if_false, NUMBER_TYPES):
            return None
        symbols, test = self._tracer.symbols, self.condition.expr
        if {kind_of(if_true), kind_of(if_false)} == {int, float}:
            if_true, if_false = torch.sym_float(if_true), torch.sym_float(if_false)
        a, b = (expr_of(symbols.unwrap(number)) for number in (if_true, if_false))
        if kind_of(if_true) is not kind_of(if_false) or not all(map(self._outer_symbols, (a, b))):
            return None
        if kind_of(if_true) is bool:
            choice = a if a == b else (test & a) | (~test & b)
            is_short = len(choice.atoms(Relational)) <= _MOST_TESTS_IN_A_FLAG
            return symbols.wrap(from_expr(_simplified(choice))) if is_short else None
        return if_true if a == b else symbols.wrap(symbols.choice(test, a, b))


def _simplified(formula: Boolean) -> Boolean:
    """By logic alone, since sympy's reasoning about the tests themselves is slow."""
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
    branch, results = Branch(tracer, condition), []
    for taken, function in ((True, if_true), (False, if_false)):
        with branch.arm(taken):
            results.append(function())
    return branch.merge(list(zip(*results, strict=True)))


class Turn(NamedTuple):
    """What one turn of a loop leaves."""

    carries: Sequence[Any]
    rows: Sequence[Tensor] = ()  # each is stacked over the turns
    goes_on: Any = True


def loop(
    count: Any, carries: Sequence[Any], body: Callable[..., Turn], starts: Any = True
) -> tuple[list[Any], list[Tensor]]:
    """Runs `body(index, *carries)` up to `count` times, or without limit for None. Gives (carries, stacks).

    The body is traced again whenever it turns out to change a carry's size, or to write to an outer tensor.
    Raises `Mismatch` if it changes a carry's rank or dtype.
    """
    tracer = active_tracer()
    attempt = _LoopBody(tracer, carries)
    while not attempt.trace(body):
        pass
    return attempt.record(count, starts)


class _LoopBody:
    def __init__(self, tracer: Tracer, carries: Sequence[Any]) -> None:
        self._tracer, self._carries = tracer, list(carries)
        self._forms = [form_of(tracer, carry) for carry in carries]
        self._sources = [[memory_of(tracer, carry)] for carry in carries]  # what each may be an alias of
        self._twins: set[tuple[int, int]] = set()  # the carries that may be aliases of each other
        self._orders = [dim_order_of(tracer, carry) for carry in carries]
        self._written: dict[Memory, Form] = {}
        self._clouded: dict[Memory, Clouded] = {}
        self._free_sizes: set[Any] = set()
        self._is_outer = tracer.symbols.at_hand()

    def trace(self, body: Callable[..., Turn]) -> bool:
        """Whether the body, traced with what is known so far, bore it out."""
        tracer, self._scope = self._tracer, Scope()
        with tracer.inside(self._scope):
            index = receive(
                tracer, tracer.placeholder("index", type_in_graph(int)), int, tracer.symbols.new_size(None)
            )
            inputs = [receive(tracer, tracer.placeholder("carry", type_in_graph(f)), f) for f in self._forms]
            inputs = list(map(lay_out, inputs, self._orders))
            memories = [memory_of(tracer, value) for value in inputs]
            for own, sources in zip(memories, self._sources):
                entangle(own, *sources)
            for first, second in sorted(self._twins):
                entangle(memories[first], memories[second])
            contents = {own: own.node for own in memories if own is not None}
            for memory, form in self._written.items():
                tracer.overwrite(memory, tracer.placeholder("written", form))
            for memory, cloud in self._clouded.items():
                tracer.overwrite(memory, cloud)
            self._turn = body(index, *inputs)
            is_written = any(own.node is not content for own, content in contents.items())
            finds_aliases = is_written and self._learns_aliases()
            return not (self._learns_more() or finds_aliases)

    def _learns_aliases(self) -> bool:
        """A write to a carry reaches whatever the turn before left in it."""
        known = len(self._twins), sum(map(len, self._sources))
        memories = (memory_of(self._tracer, value) for value in self._turn.carries)
        groups = [[own, *own.maybe_shared] if own is not None else [] for own in memories]
        for position, (group, sources) in enumerate(zip(groups, self._sources)):
            sources += [m for m in group if m.depth < len(self._tracer.scopes) and m not in sources]
            self._twins |= {(other, position) for other in range(position) if set(groups[other]) & set(group)}
        return known != (len(self._twins), sum(map(len, self._sources)))

    def _learns_more(self) -> bool:
        tracer = self._tracer
        before = list(self._forms), dict(self._written), len(self._clouded), sum(map(len, self._sources))
        orders = list(self._orders)
        for position, value in enumerate(self._turn.carries):
            if dim_order_of(tracer, value) != orders[position]:
                self._orders[position] = None
            self._forms[position] = self._widened(self._forms[position], form_of(tracer, value))
            memory = memory_of(tracer, value)
            if memory in self._scope.written and memory not in self._sources[position]:
                self._sources[position].append(memory)
        for memory, node in self._scope.written.items():
            if isinstance(node, Clouded):
                self._clouded[memory] = node
                self._written.pop(memory, None)
            else:
                form = self._written.get(memory) or form_of(tracer, self._scope.overwritten[memory])
                self._written[memory] = self._widened(form, form_of(tracer, node))
        after = self._forms, self._written, len(self._clouded), sum(map(len, self._sources))
        return before != after or orders != self._orders

    def _widened(self, old: Form, new: Form) -> Form:
        """A size that has been set free stands for any size."""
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
        tracer, turn = self._tracer, self._turn
        forms = [*self._forms, *self._written.values()]
        with tracer.inside(self._scope):
            goes_on: Any = condition_of(tracer, turn.goes_on)
            lasts = [*turn.carries, *(memory.node for memory in self._written)]
            tracer.cut_gradients(turn.rows)
            rows = [tracer.argument(row) for row in turn.rows]
            self._scope.graph.output((goes_on, *(send(tracer, *pair) for pair in zip(lasts, forms)), *rows))

        starts = condition_of(tracer, starts)
        runs_through = starts is True and goes_on is True
        length = (
            tracer.symbols.unwrap(torch.sym_max(count, 0)) if runs_through else tracer.symbols.new_size(None)
        )
        stacks = [TensorType.contiguous(r.meta["type"].dtype, (length, *r.meta["type"].shape)) for r in rows]
        firsts = [*self._carries, *(memory.node for memory in self._written)]
        inputs = [send(tracer, *pair) for pair in zip(firsts, forms)]
        types = (*(type_in_graph(self._after(form)) for form in forms), *stacks)
        node = tracer.primitive(Primitive.LOOP, (count, starts, inputs, self._scope.graph), types)
        items = [tracer.item_of(node, index) for index in range(len(types))]

        finals = [receive(tracer, item, form) for item, form in zip(items, self._forms)]
        finals = list(map(lay_out, finals, self._orders))
        for final, last, sources in zip(finals, turn.carries, self._sources):
            entangle(memory_of(tracer, final), memory_of(tracer, last), *sources)
        for memory, content in (dict(zip(self._written, items[len(finals) :])) | self._clouded).items():
            tracer.overwrite(memory, content)
        return finals, [tracer.results(item) for item in items[len(forms) :]]

    def _after(self, form: Form) -> Form:
        if not isinstance(form, TensorType):
            return form
        new_size = self._tracer.symbols.new_size
        return TensorType.contiguous(
            form.dtype, [new_size(None) if n in self._free_sizes else n for n in form.shape]
        )
