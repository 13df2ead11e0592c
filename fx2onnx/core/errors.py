"""Errors and warnings. Each says what failed, where in the user's code, and what to do next."""

import enum
import linecache
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

_MOST_LINES = 24
_MOST_COLUMNS = 300


@dataclass(frozen=True)
class Location:
    """A line of the user's model, and the module that was running it."""

    module: str = ""  # as in `named_modules()`; empty for the root
    module_type: str = ""
    file: str = ""  # relative to its top package, so that it can be shipped
    line: int = 0
    path: str = ""  # where the file is on this machine; never stored in an export

    @property
    def source(self) -> str:
        """The file and line, as in `net.py:12`."""
        return f"{self.file}:{self.line}" if self.file else ""

    @property
    def code(self) -> str:
        """The text of the line, if its file can be read."""
        return linecache.getline(self.path, self.line).strip()

    def __str__(self) -> str:
        module = f"{self.module} ({self.module_type})" if self.module else self.module_type
        place = ", ".join(part for part in (module, self.source) if part)
        return f"in {place}: {self.code}" if self.code else f"in {place}" if place else ""


class WarningKind(enum.StrEnum):
    """What sort of difference from eager a warning tells of."""

    RESTRICTED = "restricted"  # the graph fails at run time outside a condition
    STATE = "state"  # eager carries something from call to call, and the graph does not
    RANDOMNESS = "randomness"  # a draw from Python's or NumPy's generators is baked in
    TEXT = "text"  # a number that varies was made into text
    TRAINING = "training"  # the model is in training mode
    PRECISION = "precision"  # an operator is computed in a narrower dtype
    RUNTIME = "runtime"  # the file is valid, but ONNX Runtime cannot run it
    WEIGHTS = "weights"  # some weights are random, not trained
    OMITTED = "omitted"  # an argument, or a part of a pretrained model, is left out
    UNVERIFIED = "unverified"  # the comparison with eager could not be made


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong, with its remedy."""

    what: str
    location: Location | None
    remedy: str
    kind: WarningKind | None = None  # set if it is a warning

    def lines(self) -> list[str]:
        """The lines of the message: what, where, and the remedy."""
        details = [str(self.location or ""), self.remedy]
        return [brief(self.what), *(f"  {brief(detail)}" for detail in details if detail)]

    def with_kind(self) -> str:
        """The text, with a warning's kind at the end of its first line."""
        what, *details = self.lines()
        return "\n".join([f"{what} [{self.kind}]" if self.kind else what, *details])

    def __str__(self) -> str:
        return "\n".join(self.lines())


class ExportError(Exception):
    """Base of every error that fx2onnx raises on purpose."""

    problems: tuple[Problem, ...] = ()

    @classmethod
    def of(cls, *problems: Problem, headline: str = "") -> Self:
        """An error that reports these problems, within a screenful."""
        error = cls(_report(headline, problems))
        error.problems = problems
        return error


class InputError(ExportError, ValueError):
    """An argument, option or file given to fx2onnx cannot be used."""


class CaptureError(ExportError):
    """The model's Python cannot be traced into one graph."""


class UnsupportedError(ExportError):
    """The model uses operators that cannot be written in ONNX."""


class SaveError(ExportError, OSError):
    """The file cannot be written. Whatever was at its path is untouched."""


class VerificationError(ExportError):
    """The exported graph does not compute what the model computes."""

    diagnosis: Any = None  # of a mismatch: its cause and its place


class ExportWarning(UserWarning):
    """The export succeeded, with a limit that the user should know of."""

    kind: WarningKind | None = None


class Refusal(Exception):
    """Raised by a lowering that cannot handle its arguments. The message gives the reason and a remedy.

    The interpreter adds the operator and its location, and reports all refusals together.
    """


def brief(text: object) -> str:
    """Text on one line of bounded length."""
    line = " ".join(str(text).split())
    return line if len(line) <= _MOST_COLUMNS else line[: _MOST_COLUMNS - 3] + "..."


def _report(headline: str, problems: Sequence[Problem]) -> str:
    blocks = [headline] if headline else []
    room = _MOST_LINES - 2 * len(blocks)
    for shown, problem in enumerate(problems):
        room -= len(problem.lines()) + 1
        if room < 0:
            rest = ", ".join(other.what.partition("(")[0] for other in problems[shown:])
            blocks.append(brief(f"and {len(problems) - shown} more (see the error's `problems`): {rest}"))
            break
        blocks.append(str(problem))
    return "\n\n".join(blocks)
