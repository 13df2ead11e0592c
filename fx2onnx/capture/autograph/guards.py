"""Handles the guards of the model's own Python, so that no guard's value is silently baked in."""

import sys
from typing import Any

import sympy
from sympy.logic.boolalg import Boolean
from torch.fx.experimental import sym_node

from fx2onnx.capture.autograph import Autograph
from fx2onnx.capture.autograph.paths.paths import TEST_FOR_IT
from fx2onnx.capture.environment.signals import Abort, is_trace_void
from fx2onnx.capture.shapes.input_sizes import InputSizes, fixed_size_warning
from fx2onnx.capture.shapes.meta_guards import MetaGuardHandler
from fx2onnx.capture.tracer.tracer import Tracer
from fx2onnx.core.errors import Problem, WarningKind
from fx2onnx.core.primitives import Primitive
from fx2onnx.core.symbolic import NeedsStaticSize, Symbolic, label

_FRAMES_UP_TO_CPP = 10
_MOST_VALUES_TRIED = 8
# C++ files whose guards yield an argument of an operator, and so count as the model's own.
_ARGUMENT_PARSERS = ("python_arg_parser", "pybind_utils")
_BRANCH_REMEDY = (
    "Write the choice as a plain `if` in a function whose source is in a file, or with torch.cond."
)
_NUMBER_REMEDY = "Keep it a tensor, or use it only for sizes, slices, arithmetic, `range` and conditions."


class UserGuardHandler:
    """The `GuardHandler` that is active while the model's code runs."""

    def __init__(self, tracer: Tracer, sizes: InputSizes, autograph: Autograph) -> None:
        self._tracer, self._shape_env, self._sizes, self._autograph = (
            tracer,
            tracer.shape_env,
            sizes,
            autograph,
        )
        self.warnings: list[Problem] = []

    def guard_bool(self, condition: Boolean, default: bool | None) -> bool:
        """The condition's truth on the path being traced. The other path is traced too, if it can be."""
        if _is_guard_from_cpp():  # indexing and the like, choosing among equivalent implementations
            return MetaGuardHandler(self._shape_env).guard_bool(condition, default)
        if default is not None:
            return default
        if self._tracer.decomposing:
            raise NeedsStaticSize(condition)
        if (truth_value := self.settled(condition)) is not None:
            return truth_value
        if (truth_value := self._autograph.non_raising_value(condition)) is not None:
            return truth_value
        if self._autograph.scouts_on():
            return bool(self._shape_env.guess(condition))
        subject = "its data" if self._shape_env.hint(condition) is None else "a dynamic size"
        what = f"The model branches on {subject}, but {self._autograph.restart_if_rewritable()}."
        return self._both_ways(condition, what, _BRANCH_REMEDY)

    def guard_int(self, expr: sympy.Expr) -> Any:
        """A plain value for the expression: each in its own path if they are few, else the example's."""
        value, roots = self._shape_env.hint(expr), self._shape_env.roots(expr)
        if self._tracer.decomposing:
            raise NeedsStaticSize(expr)
        if is_trace_void():
            return self._shape_env.guess(expr)
        subject = "the data" if value is None else "a dynamic size"
        what = f"A number depends on {subject}, but {self._autograph.restart_if_rewritable()}."
        if (values := self._few_values(expr)) and not self.may_specialize(expr):
            *tried, last = sorted(values, key=lambda other: other != value)
            return next((n for n in tried if self._both_ways(sympy.Eq(expr, n), what, _NUMBER_REMEDY)), last)
        if value is not None and roots <= self._shape_env.presumed:
            self.assume_with_check(
                sympy.Eq(expr, value), "To declare the size, call setType in the symbolic."
            )
            return value
        if value is None or not roots <= {*self._sizes.sizes, *self._sizes.numbers}:
            self._tracer.abort(what, _NUMBER_REMEDY)
        bounds = self._shape_env.bounds(expr)
        if bounds.upper - bounds.lower < sys.maxsize and any(map(self._sizes.required_name, roots)):
            self.assume_with_check(sympy.Eq(expr, value), what)  # such as a remainder, which many sizes share
            return value
        for root in sorted(roots, key=str):
            if name := self._sizes.required_name(root):
                self.warnings.append(fixed_size_warning(name, self._tracer.locator.here()))
            self._specialize(root)
        for symbol in expr.free_symbols - roots:
            self._shape_env.substitute(symbol, self._shape_env.hint(symbol))
        return value

    def expect_true(self, condition: Boolean) -> bool:
        """Whether a `torch._check` passes. It becomes a branch if the model would catch its failure."""
        if not self._tracer.decomposing and self._autograph.paths.handlers.would_catch_an_operator():
            what = "A check of torch's fails here on some inputs only, and the model catches that."
            return self._both_ways(condition, what, TEST_FOR_IT)
        meta_guards = MetaGuardHandler(self._shape_env)
        if self._shape_env.is_sure_of(condition) and not self._shape_env.hint(condition):
            return False
        meta_guards.expect_true(condition)
        for requirement in meta_guards.requirements:
            self.refine(requirement)
        if not _is_guard_from_cpp() and not isinstance(condition, sympy.Eq):
            self._shape_env.note(condition)
        return True

    def settled(self, condition: Boolean) -> bool | None:
        """The condition's truth if the other value need not be traced, else None."""
        if (known := self._shape_env.implied(condition)) is not None:
            return known
        if is_trace_void():
            return bool(self._shape_env.guess(condition))
        if (truth_value := self._sizes.decided_by_declared_ranges(condition)) is not None:
            self.check(condition if truth_value else ~condition)
        return truth_value

    def as_in_example(self, condition: Boolean, problem: Problem) -> bool:
        """The condition's truth in the example, to which the graph is then limited.

        Aborts with `problem` if the example gives the condition no value.
        """
        if (truth_value := self._shape_env.likely_value(condition)) is None:
            raise Abort(problem)
        self.assume_with_check(condition if truth_value else ~condition, problem.what)
        return truth_value

    def prefers_specializing(self, condition: Boolean) -> bool:
        """Whether following the example only specializes sizes that the user did not require dynamic."""
        if not self._shape_env.is_sure_of(condition) or not self.may_specialize(condition):
            return False
        return isinstance(condition if self._shape_env.hint(condition) else ~condition, sympy.Eq)

    def refine(self, condition: Boolean) -> None:
        """Specializes or unifies input sizes, given an equality that every valid input satisfies."""
        if not isinstance(condition, sympy.Eq) or len(self._tracer.scopes) > 1 or is_trace_void():
            return
        condition = self._shape_env.replace(condition)
        sizes = condition.free_symbols
        if not sizes or not sizes <= self._sizes.sizes.keys() or not self._shape_env.hint(condition):
            return
        difference = sympy.expand(condition.lhs - condition.rhs)
        if difference.is_number:
            return
        if len(sizes) == 1 and difference.is_polynomial():
            self._specialize(*sizes)
        elif len(sizes) == 2 and difference.is_polynomial() and difference.subs(*sizes) == 0:
            self._sizes.unify(*sizes)

    def assume_with_check(self, condition: Boolean, reason: str = "") -> None:
        """Limits the graph to inputs that meet the condition, with a run-time check and a warning."""
        is_open = self._shape_env.known(condition) is not True and not self.prefers_specializing(condition)
        if is_open and not reason:  # it may be the number of parts of a split, which a Loop does not need
            self._autograph.restart_if_rewritable()
        self.refine(condition)
        condition = self._shape_env.replace(condition)
        if self._shape_env.known(condition) is not True:
            self.check(condition)
            requirement = self._with_user_names(condition)
            what = f"The graph holds only where {requirement}, and fails at run time elsewhere."
            remedy = (
                f"The other case was not exported. {reason}"
                if reason
                else "The result's shape depends on it."
            )
            self.warnings.append(Problem(what, self._tracer.locator.here(), remedy, WarningKind.RESTRICTED))

    def runtime_assert(self, condition: Boolean) -> None:
        """Records a `torch._assert` as a run-time check.

        An exported program asserts that sizes are not 0 or 1 but works there, so those are left out.
        """
        meta_guards = MetaGuardHandler(self._shape_env)
        if self._shape_env.is_sure_of(condition) and not meta_guards.expect_true(condition):
            raise AssertionError(f"{self._with_user_names(condition)} does not hold")
        for requirement in meta_guards.requirements:
            self.refine(requirement)
            if self._shape_env.known(requirement := self._shape_env.replace(requirement)) is None:
                self.check(requirement)

    def check(self, condition: Boolean) -> None:
        """Makes the graph fail where the condition does not hold."""
        message = f"{self._tracer.locator.here().source} needs {self._with_user_names(condition)}"
        self._tracer.primitive(Primitive.CHECK, (Symbolic(condition), message), None)
        self._shape_env.note(condition)

    def may_specialize(self, expr: sympy.Expr) -> bool:
        """Whether the expression depends only on input sizes that may be specialized."""
        roots = self._shape_env.roots(expr)
        return roots <= self._sizes.sizes.keys() and not any(map(self._sizes.required_name, roots))

    def _both_ways(self, condition: Boolean, what: str, remedy: str) -> bool:
        paths = self._autograph.paths
        return paths.decide(paths.site_here(), condition, Problem(what, self._tracer.locator.here(), remedy))

    def _few_values(self, expr: sympy.Expr) -> range | None:
        """Every value of an int that the model's own code guards on, if they are few enough to trace."""
        if self._shape_env.guard_handler is not self or Symbolic(expr).kind is not int:
            return None
        bounds = self._shape_env.bounds(expr)
        is_few = bounds.upper - bounds.lower < _MOST_VALUES_TRIED
        return range(int(bounds.lower), int(bounds.upper) + 1) if is_few else None

    def _specialize(self, symbol: sympy.Symbol) -> None:
        value = self._shape_env.hint(symbol)
        if not self._sizes.may_be_fixed(symbol):
            name = self._sizes.required_name(symbol)
            self._tracer.abort(
                f"{name} was declared dynamic, but this line fixes it at {value}.",
                "Leave it static, declare it with Dim.AUTO, or change the line to work at any size.",
            )
        self._shape_env.substitute(symbol, value)

    def _with_user_names(self, condition: Boolean) -> str:
        return label(self._sizes.with_user_names(condition))


def _is_guard_from_cpp() -> bool:
    """Whether the guard being handled comes from torch's C++, other than from an argument parser.

    C++ passes its file name to the guard methods of `SymNode`, as `file`. Python leaves that empty.
    """
    frame = sys._getframe(2)
    for _ in range(_FRAMES_UP_TO_CPP):
        if frame.f_code.co_filename == sym_node.__file__:
            file = frame.f_locals.get("file")
            if file and not file.endswith(".py"):
                return not any(parser in file for parser in _ARGUMENT_PARSERS)
        if frame.f_back is None:
            break
        frame = frame.f_back
    return False
