"""Answers what torch's shape functions and decompositions ask about sizes, and finds which answers mattered.

They ask a great deal, mostly about strides, about sizes 0 and 1, and to validate arguments. None of that
limits the export. To find the few answers that do, the function is run again with each one reversed.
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
    """The questions of one run, answered for sizes of 2 or more that are otherwise like the example's."""

    def __init__(
        self,
        shape_env: TracingShapeEnv,
        sizes: Collection[sympy.Basic] = (),
        forced: dict[Boolean, bool] | None = None,
        is_rehearsal: bool = False,
    ) -> None:
        self._shape_env, self._outer = shape_env, shape_env.guard_handler
        self._sizes = sizes
        self.forced = forced or {}
        self.is_rehearsal = is_rehearsal  # a run whose result is only compared
        self.about_small_sizes: dict[Boolean, bool] = {}
        self.answers: dict[Boolean, bool] = {}
        self.requirements: list[Boolean] = []
        self.assumptions: list[Boolean] = []

    def guard_bool(self, condition: Boolean, default: bool | None) -> bool:
        if default is None and self._shape_env.guard_handler is not self and self._is_flag_in_data(condition):
            # C++ branches on a tensor, and no other run will try the reverse.
            raise NeedsStaticSize(condition)
        if default is not None and self._shape_env.hint(condition) is None:
            return self._answer(condition) if self._is_about_small_sizes(condition) else default
        return self._answer(condition)

    def guard_int(self, expr: sympy.Expr) -> Any:
        if self.is_rehearsal:
            raise NeedsStaticSize(expr)
        value = self._outer.guard_int(expr)
        self.assumptions.append(sympy.Eq(expr, value))
        return value

    def expect_true(self, condition: Boolean) -> bool:
        if not isinstance(condition, sympy.Eq):
            atoms = condition.atoms(Relational)
            condition = condition.xreplace(
                {a: self._answer(a) for a in atoms if self._is_about_small_sizes(a)}
            )
        if condition in (True, False):
            return bool(condition)
        if self._shape_env.is_sure_of(condition) and not self._shape_env.hint(condition):
            return False
        self.requirements.append(condition)
        return True

    def refine(self, condition: Boolean) -> None:
        self.requirements.append(condition)

    def assume_with_check(self, condition: Boolean, reason: str = "") -> None:
        self.assumptions.append(condition)

    def doubtful_answers(self) -> dict[Boolean, bool]:
        """Those that the example contradicts or cannot confirm."""
        given = self.about_small_sizes | self.answers
        return {
            c: answer
            for c, answer in given.items()
            if not self._shape_env.is_sure_of(c) or self._shape_env.hint(c) != answer
        }

    def _answer(self, condition: Boolean) -> bool:
        if isinstance(condition, (sympy.And, sympy.Or)):
            return (all if isinstance(condition, sympy.And) else any)(map(self._answer, condition.args))
        if isinstance(condition, (sympy.Not, sympy.Ne)):
            return not self._answer(sympy.Not(condition))
        if condition in self.forced:
            return self.forced[condition]
        if (known := self._shape_env.known(condition)) is not None:
            return bool(known)
        if not self._is_about_small_sizes(condition):
            if condition not in self.answers:
                self.answers[condition] = bool(self._shape_env.guess(condition))
            return self.answers[condition]
        if condition not in self.about_small_sizes:
            size = max(condition.args, key=lambda side: not side.is_Integer)
            typical = min(self._shape_env.bounds(size).upper, _LARGE)
            self.about_small_sizes[condition] = bool(condition.xreplace({size: sympy.Integer(typical)}))
        return self.about_small_sizes[condition]

    def _is_flag_in_data(self, condition: Boolean) -> bool:
        shape_env = self._shape_env
        flag = condition.lhs if isinstance(condition, (sympy.Eq, sympy.Ne)) else None
        if not isinstance(flag, sympy.Symbol) or flag in shape_env.hints or flag in shape_env.definitions:
            return False
        return not flag.is_nonnegative and shape_env.var_to_range[flag].upper == 1

    def _is_about_small_sizes(self, condition: Boolean) -> bool:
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
    """A run of a function whose tensors have these `sizes`. If it raises, other answers are tried."""

    def __init__(
        self, shape_env: TracingShapeEnv, function: Callable[[], T], sizes: Collection[sympy.Basic]
    ) -> None:
        self._shape_env, self._function, self._sizes = shape_env, function, sizes
        self.inquiry = MetaGuardHandler(shape_env, sizes)
        try:
            self.result = self._run(self.inquiry)
        except Refusal:
            raise
        except Exception:
            if not any(map(self._succeeds_with, self._other_answers())):
                raise

    def alternatives(self) -> Iterator[tuple[Boolean, T]]:
        """For each condition that the result rests on, the result where that condition fails."""
        for condition, answer in self.inquiry.answers.items():
            forced = self.inquiry.forced | {condition: not answer}
            try:
                result = self._run(MetaGuardHandler(self._shape_env, self._sizes, forced, is_rehearsal=True))
            except Exception:  # the condition validates the arguments, so eager has no answer without it
                continue
            yield _holding(condition, answer), result

    def _run(self, inquiry: MetaGuardHandler) -> T:
        with self._shape_env.handling_guards(inquiry):
            return self._function()

    def _succeeds_with(self, forced: dict[Boolean, bool]) -> bool:
        self.inquiry = MetaGuardHandler(self._shape_env, self._sizes, forced)
        try:
            self.result = self._run(self.inquiry)
        except Exception:
            return False
        self.inquiry.requirements += [_holding(condition, answer) for condition, answer in forced.items()]
        return True

    def _other_answers(self) -> Iterator[dict[Boolean, bool]]:
        """Each doubtful answer reversed alone; then all of them, as each failure brings more to light."""
        first = self.inquiry.doubtful_answers()
        for condition in reversed(first):
            yield {condition: not first[condition]}
        forced: dict[Boolean, bool] = {}
        doubtful = first
        while untrue := {c: not answer for c, answer in doubtful.items() if self._shape_env.is_sure_of(c)}:
            forced = forced | untrue
            yield forced
            doubtful = self.inquiry.doubtful_answers()


def _holding(condition: Boolean, answer: bool) -> Boolean:
    return condition if answer else sympy.Not(condition)
