"""Decides the guards of meta functions and decompositions, and finds which of them matter.

Those functions guard a great deal: on strides, on sizes 0 and 1, and to validate arguments. None of that
limits the export. To find the few guards that do, the function is run again with each one reversed.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, Generic, TypeVar

import sympy
from sympy.core.relational import Relational
from sympy.logic.boolalg import Boolean
from torch.utils._sympy.functions import Max

from fx2onnx.capture.shapes.shape_env import TracingShapeEnv
from fx2onnx.core.errors import Refusal
from fx2onnx.core.symbolic import NeedsStaticSize

T = TypeVar("T")
_LARGE = 3


class MetaGuardHandler:
    """The `GuardHandler` for one run of a meta function, which it takes through the general case.

    Sizes are taken to be 2 or more, and otherwise like the example's. `forced` overrides single guards.
    """

    def __init__(
        self,
        shape_env: TracingShapeEnv,
        sizes: Collection[sympy.Basic] = (),
        forced: dict[Boolean, bool] | None = None,
        is_probe: bool = False,
    ) -> None:
        self._shape_env, self._outer = shape_env, shape_env.guard_handler
        self._sizes = sizes
        self.forced = forced or {}
        self.is_probe = is_probe  # a run whose result is only compared
        self.small_size_guards: dict[Boolean, bool] = {}
        self.guards: dict[Boolean, bool] = {}
        self.requirements: list[Boolean] = []
        self.assumptions: list[Boolean] = []

    def guard_bool(self, condition: Boolean, default: bool | None) -> bool:
        """The guard's value in the general case."""
        if default is None and self._shape_env.guard_handler is not self and self._is_flag_in_data(condition):
            # C++ branches on a tensor, and no other run will try the reverse.
            raise NeedsStaticSize(condition)
        if default is not None and self._shape_env.hint(condition) is None:
            return self._decide(condition) if self._is_about_small_sizes(condition) else default
        return self._decide(condition)

    def guard_int(self, expr: sympy.Expr) -> Any:
        """Has the outer handler specialize the expression. A probe run may not specialize."""
        if self.is_probe:
            raise NeedsStaticSize(expr)
        value = self._outer.guard_int(expr)
        self.assumptions.append(sympy.Eq(expr, value))
        return value

    def expect_true(self, condition: Boolean) -> bool:
        """Records a precondition. Returns False if the example certainly violates it."""
        if not isinstance(condition, sympy.Eq):
            atoms = condition.atoms(Relational)
            condition = condition.xreplace(
                {a: self._decide(a) for a in atoms if self._is_about_small_sizes(a)}
            )
        if condition in (True, False):
            return bool(condition)
        if self._shape_env.is_sure_of(condition) and not self._shape_env.hint(condition):
            return False
        self.requirements.append(condition)
        return True

    def refine(self, condition: Boolean) -> None:
        """Records a precondition of an operator that the function called."""
        self.requirements.append(condition)

    def assume_with_check(self, condition: Boolean, reason: str = "") -> None:
        """Records a condition that the graph must check."""
        self.assumptions.append(condition)

    def check(self, condition: Boolean) -> None:
        """Does nothing: meta functions compute sizes, which always fit in the graph's numbers."""

    def doubtful_guards(self) -> dict[Boolean, bool]:
        """The guards whose values the example contradicts or cannot confirm."""
        given = self.small_size_guards | self.guards
        return {
            c: value
            for c, value in given.items()
            if not self._shape_env.is_sure_of(c) or self._shape_env.hint(c) != value
        }

    def _decide(self, condition: Boolean) -> bool:
        if isinstance(condition, (sympy.And, sympy.Or)):
            return (all if isinstance(condition, sympy.And) else any)(map(self._decide, condition.args))
        if isinstance(condition, (sympy.Not, sympy.Ne)):
            return not self._decide(sympy.Not(condition))
        if condition in self.forced:
            return self.forced[condition]
        if (known := self._shape_env.known(condition)) is not None:
            return bool(known)
        if not self._is_about_small_sizes(condition):
            if condition not in self.guards:
                self.guards[condition] = bool(self._shape_env.guess(condition))
            return self.guards[condition]
        if condition not in self.small_size_guards:
            size = max(condition.args, key=lambda side: not side.is_Integer)
            typical = min(self._shape_env.bounds(size).upper, _LARGE)
            self.small_size_guards[condition] = bool(condition.xreplace({size: sympy.Integer(typical)}))
        return self.small_size_guards[condition]

    def _is_flag_in_data(self, condition: Boolean) -> bool:
        """Whether the condition tests a bool that was read from a tensor."""
        shape_env = self._shape_env
        flag = condition.lhs if isinstance(condition, (sympy.Eq, sympy.Ne)) else None
        if not isinstance(flag, sympy.Symbol) or flag in shape_env.hints or flag in shape_env.definitions:
            return False
        return not flag.is_nonnegative and shape_env.var_to_range[flag].upper == 1

    def _is_about_small_sizes(self, condition: Boolean) -> bool:
        """Whether the condition only tells sizes 0 and 1 from larger ones."""
        if not isinstance(condition, Relational):
            return False
        size, bound = condition.args if condition.rhs.is_Integer else condition.args[::-1]
        divides_at_2 = (
            bound == 2 and condition.func(_LARGE, 2) == condition.func(2, 2) and size is condition.lhs
        )
        return (bound in (0, 1) or divides_at_2) and self._is_size(size)

    def _is_size(self, expr: sympy.Basic) -> bool:
        if expr in self._sizes or (expr.is_Symbol and self._shape_env.var_to_range[expr].lower >= 0):
            return True
        if isinstance(expr, (sympy.Mul, sympy.Pow, sympy.Add, Max)):
            return all((part.is_Integer and part > 0) or self._is_size(part) for part in expr.args)
        return False


class GuardSensitivity(Generic[T]):
    """Runs a function on tensors of these `sizes`, and finds which guards its result depends on.

    If the first run raises, the function is tried again with doubtful guards reversed.
    """

    def __init__(
        self, shape_env: TracingShapeEnv, function: Callable[[], T], sizes: Collection[sympy.Basic]
    ) -> None:
        self._shape_env, self._function, self._sizes = shape_env, function, sizes
        self.handler = MetaGuardHandler(shape_env, sizes)
        try:
            self.result = self._run(self.handler)
        except Refusal:
            raise
        except Exception:
            if not any(map(self._succeeds_with, self._reversals())):
                raise

    def alternatives(self) -> Iterator[tuple[Boolean, T]]:
        """Each guard as it held, with the result of a probe run in which that guard is reversed."""
        for condition, value in self.handler.guards.items():
            forced = self.handler.forced | {condition: not value}
            try:
                result = self._run(MetaGuardHandler(self._shape_env, self._sizes, forced, is_probe=True))
            except Exception:  # the condition validates the arguments, so eager raises without it
                continue
            yield _holding(condition, value), result

    def _run(self, handler: MetaGuardHandler) -> T:
        with self._shape_env.handling_guards(handler):
            return self._function()

    def _succeeds_with(self, forced: dict[Boolean, bool]) -> bool:
        self.handler = MetaGuardHandler(self._shape_env, self._sizes, forced)
        try:
            self.result = self._run(self.handler)
        except Exception:
            return False
        self.handler.requirements += [_holding(condition, value) for condition, value in forced.items()]
        return True

    def _reversals(self) -> Iterator[dict[Boolean, bool]]:
        """Guards to force: each doubtful one reversed alone, then all, as failures bring more to light."""
        first = self.handler.doubtful_guards()
        for condition in reversed(first):
            yield {condition: not first[condition]}
        forced: dict[Boolean, bool] = {}
        doubtful = first
        while untrue := {c: not value for c, value in doubtful.items() if self._shape_env.is_sure_of(c)}:
            forced = forced | untrue
            yield forced
            doubtful = self.handler.doubtful_guards()


def _holding(condition: Boolean, value: bool) -> Boolean:
    return condition if value else sympy.Not(condition)
