"""Everything that the commands print. Results go to standard output, and all else to standard error."""

import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from fx2onnx.core.errors import ExportWarning, brief


class Activity:
    """A line that shows the step under way, on a terminal only, and the warnings given so far."""

    def __init__(self, progress: Progress) -> None:
        self.warnings: list[str] = []
        self.total = 0  # of the last step that reported its progress
        self._progress = progress
        self._task = progress.add_task("Starting", total=None)

    def begin(self, step: str) -> None:
        """Shows a new step in place of the last."""
        self._progress.remove_task(self._task)
        self._task = self._progress.add_task(printable(step), total=None)

    def advance(self, done: int, total: int) -> None:
        """Shows how much of the current step is done."""
        self.total = total
        self._progress.update(self._task, completed=done, total=total)

    def warn(self, message: Warning | str, category: type[Warning], *_: object) -> None:
        """Prints and records a warning, once. It has the signature of `warnings.showwarning`."""
        text = str(message) if issubclass(category, ExportWarning) else brief(message)
        if text not in self.warnings:
            self.warnings.append(text)
            _show(self._progress.console, "warning:", "bold yellow", text)


@contextmanager
def activity() -> Iterator[Activity]:
    """Shows progress and warnings, and keeps what the user's code prints out of the command's result."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TaskProgressColumn()
    progress = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not console.is_interactive,
    )
    # Older releases of rich print a line when a disabled display stops.
    with (
        nullcontext() if progress.disable else progress,
        redirect_stdout(sys.stderr),
        warnings.catch_warnings(),
    ):
        current = Activity(progress)
        # These concern the libraries' authors, not the person who exports a model.
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("always", ExportWarning)
        warnings.showwarning = current.warn  # type: ignore[assignment]
        yield current


def show_error(message: str) -> None:
    """Prints an error to standard error."""
    _show(Console(stderr=True), "error:", "bold red", message)


def show_rows(rows: Iterable[tuple[str, str]]) -> None:
    """Prints a result as labels and their texts."""
    console = Console()
    for label, text in rows:
        _show(console, f"{label:9}", "bold", text)


def show_json(result: object) -> None:
    """Prints a result as JSON."""
    print(json.dumps(result, indent=2))


def printable(text: str) -> str:
    """The text with control codes escaped, since names from users' models may hold any."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _show(console: Console, label: str, style: str, text: str) -> None:
    encodable = printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(Text.assemble((label, style), " ", encodable), soft_wrap=True)
