"""The one place where warnings are issued."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fx2onnx.core.errors import ExportWarning, Problem, WarningKind

_expected: ContextVar[frozenset[WarningKind]] = ContextVar("expected", default=frozenset())
_issued: ContextVar[set[object] | None] = ContextVar("issued", default=None)


def warn(problem: Problem, stacklevel: int = 1, category: type[ExportWarning] = ExportWarning) -> None:
    """Issues the problem as a warning. `stacklevel` counts from the caller."""
    if (issued := _issued.get()) is not None:
        if _key(problem) in issued:
            return
        issued.add(_key(problem))
    warning = category(str(problem))
    warning.kind = problem.kind
    warnings.warn(warning, stacklevel=stacklevel + 1)


class WarningList:
    """The warnings of one export. Of those that say the same of one line, the first is kept."""

    def __init__(self, expected: Collection[WarningKind] = ()) -> None:
        self._expected = expected
        self._problems: dict[object, Problem] = {}

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._problems.values())

    def add(self, *problems: Problem) -> None:
        """Keeps those that are neither known already nor of an expected kind."""
        for problem in problems:
            if problem.kind not in self._expected:
                self._problems.setdefault(_key(problem), problem)

    def has(self, *kinds: WarningKind) -> bool:
        """Whether a warning is of one of these kinds."""
        return any(problem.kind in kinds for problem in self)


@contextmanager
def each_warning_once() -> Iterator[None]:
    """Makes several exports of one model share their record of what has been issued."""
    token = _issued.set(set())
    try:
        yield
    finally:
        _issued.reset(token)


@contextmanager
def expecting(kind: WarningKind) -> Iterator[None]:
    """Exports in this block and thread give no warning of this kind, since the user asked for it."""
    token = _expected.set(_expected.get() | {kind})
    try:
        yield
    finally:
        _expected.reset(token)


def expected_kinds() -> frozenset[WarningKind]:
    """The kinds that the enclosing `expecting` blocks name."""
    return _expected.get()


def _key(problem: Problem) -> object:
    return problem.kind, problem.what, problem.location.source if problem.location else ""
