"""Short errors about what the user typed."""

import difflib
import itertools
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from fx2onnx.core.errors import ExportError, InputError, Location, Problem


def bad_input(what: str, remedy: str) -> InputError:
    """An `InputError` with a cause and a remedy."""
    return InputError.of(Problem(what, None, remedy))


@contextmanager
def failing_as(what: str, remedy: str, *, code_in: str | None = None) -> Iterator[None]:
    """Reports any failure in the block as bad input, with its last line in the file `code_in`."""
    try:
        yield
    except ExportError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == code_in]
        location = None
        if frames and code_in:
            location = Location(file=Path(code_in).name, line=frames[-1].lineno or 0, path=code_in)
        raise InputError.of(Problem(f"{what}: {type(error).__name__}: {error}", location, remedy)) from error


def existing_file(path: Path, role: str) -> Path:
    """The path with `~` expanded. Raises unless it is a file; `role` names it in the error."""
    path = path.expanduser()
    if path.is_dir():
        raise bad_input(f"The {role} {path} is a folder", "Give the path of a file.")
    if not path.exists():
        raise bad_input(
            f"The {role} {path} does not exist", f"Check the path, which starts from {Path.cwd()}."
        )
    return path


def suggestion(name: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest of the known names, or else the first few."""
    if near := difflib.get_close_matches(name, known, n=3):
        return f"Did you mean {' or '.join(near)}?"
    return f"Choose from {some_of(known, 8)}." if known else ""


def some_of(names: Collection[str], most: int = 3) -> str:
    """The first few names, and a count of the rest."""
    shown = ", ".join(itertools.islice(names, most))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
