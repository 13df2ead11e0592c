"""Tells the user how a long step is going."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")


class ProgressReporter(Protocol):
    """Is told how an export is going."""

    def begin(self, step: str) -> None:
        """Reports that a step starts."""

    def advance(self, done: int, total: int) -> None:
        """Reports how much of the step is done."""


_reporter: ContextVar[ProgressReporter | None] = ContextVar("reporter", default=None)


@contextmanager
def reporting_to(reporter: ProgressReporter) -> Iterator[None]:
    """Sends the progress of quantization in this block to the reporter."""
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)


@contextmanager
def progress_bar() -> Iterator[None]:
    """Shows the progress in this block on a terminal, unless it is being reported already."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if _reporter.get() is not None or not console.is_interactive:
        yield
        return
    with Progress(console=console, transient=True, refresh_per_second=4, redirect_stdout=False) as display:

        class Bar:
            task = display.add_task("Quantizing", total=None)

            def begin(self, step: str) -> None:
                display.remove_task(self.task)
                self.task = display.add_task(step, total=None)

            def advance(self, done: int, total: int) -> None:
                display.update(self.task, completed=done, total=total)

        with reporting_to(Bar()):
            yield


def begin(step: str) -> None:
    """Reports that a step starts."""
    if (reporter := _reporter.get()) is not None:
        reporter.begin(step)


def advance(done: int, total: int) -> None:
    """Reports how much of the step is done."""
    if (reporter := _reporter.get()) is not None:
        reporter.advance(done, total)


def track(items: Iterable[T], total: int, step: str) -> Iterator[T]:
    """The items, reported as the parts of one step."""
    begin(step)
    for done, item in enumerate(items, 1):
        yield item
        advance(done, total)
