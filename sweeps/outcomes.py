"""What can become of one case of a sweep, and tables of that."""

import enum
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import fx2onnx
from fx2onnx.core.errors import brief


class Verdict(enum.StrEnum):
    PASS = "pass"
    NO_SAMPLES = "no samples"  # none that has one answer in eager
    REFUSED = "refused"  # with an ExportError
    BROKEN = "broken"  # the export, the checker or the runtime failed in any other way
    WRONG = "WRONG"
    # Only the sweep of programs, and sweeps in a target's own runtime, tell these apart.
    WARNED = "warned"  # differs or fails, after an ExportWarning
    FAILS = "fails"  # at run time, with no warning, on an input that eager accepts
    LEAKS = "leaks"  # the export changed the program's state


@dataclass(frozen=True)
class Outcome:
    case: Any
    verdict: Verdict
    detail: str = ""

    @classmethod
    def of_error(cls, case: Any, error: Exception) -> "Outcome":
        if not (isinstance(error, fx2onnx.ExportError) and error.problems):
            return cls(case, Verdict.BROKEN, brief(f"{type(error).__name__}: {error}"))
        problem = error.problems[0]
        verdict = Verdict.BROKEN if "Please report this" in problem.remedy else Verdict.REFUSED
        place = problem.location.source if problem.location else ""
        return cls(case, verdict, brief(f"{problem.what[:150]} {place}: {problem.remedy}"))


Columns = dict[Verdict, str]

COLUMNS: Columns = {
    Verdict.PASS: "Pass",
    Verdict.REFUSED: "Refused",
    Verdict.BROKEN: "Fail otherwise",
    Verdict.WRONG: "Wrong",
}
TARGET_COLUMNS: Columns = {
    Verdict.PASS: "Pass",
    Verdict.REFUSED: "Refused at export",
    Verdict.WARNED: "Warned",
    Verdict.FAILS: "Fail untold in the runtime",
    Verdict.BROKEN: "Fail otherwise",
    Verdict.WRONG: "Wrong",
}
UNTOLD = (Verdict.FAILS, Verdict.BROKEN, Verdict.WRONG)  # of which the export gave the user no word


def tally_header(columns: Columns) -> list[str]:
    return [*columns.values(), "Share that pass"]


def tally(outcomes: Iterable[Outcome], columns: Columns) -> list[object]:
    """How many were judged, then the columns of `tally_header`. Empty if none was."""
    counts = Counter(outcome.verdict for outcome in outcomes)
    row = [counts[verdict] for verdict in columns]
    return [sum(row), *row, f"{row[0] / sum(row):.1%}"] if any(row) else []


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
