"""The exceptions that end a trace, and the check that nothing but the tracer caught them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from fx2onnx.core.errors import Problem

E = TypeVar("E", bound=BaseException)

_raised: ContextVar[list[BaseException]] = ContextVar("raised")


class Signal(BaseException):
    """An exception that only the tracer may catch. It notes itself, so that swallowing it is noticed."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        note_raised(self)


class Restart(Signal):
    """Ends a trace that has learnt something it should have known from its start, so that another begins."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class NeedsAutograd(Restart):
    """The model differentiates. Autograd is otherwise off, as it takes operators like `linear` apart."""

    def __init__(self) -> None:
        super().__init__("the model uses autograd")


class Abort(Signal):
    """The model cannot be traced."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.what)
        self.problem = problem


class Exhausted(Signal):
    """The search for a way to trace the model has reached its limit. Unlike `Abort`, it is final."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.what)
        self.problem = problem


def as_in_eager(error: E) -> E:
    """Marks an exception of the tracer's as one that eager raises at this point too."""
    error.is_raised_in_eager = True  # type: ignore[attr-defined]
    return error


def note_raised(error: BaseException) -> None:
    """Notes an exception that eager would not raise here."""
    if (raised := _raised.get(None)) is not None:
        raised.append(error)


def is_trace_void() -> bool:
    """Whether a noted exception was swallowed, so that what is now being traced will be thrown away."""
    return bool(_raised.get(None))


@contextmanager
def rethrowing() -> Iterator[None]:
    """Ends in the first exception that was noted within, even if the model or a library has caught it.

    A `Restart` goes before the others, since the next trace may not meet them.
    """
    if swallowed := _raised.get(None):
        raise swallowed[0]
    raised: list[BaseException] = []
    token = _raised.set(raised)
    try:
        yield
    except (Exception, Signal):
        if not raised:
            raise
    finally:
        _raised.reset(token)
    if raised:
        raise next((error for error in raised if isinstance(error, Restart)), raised[0])
