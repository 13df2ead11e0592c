"""Reads expectations.toml: which cases are left out, which are known to fail, and why."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from sweeps.operators.cases import DTYPES, SIZES, Case
from sweeps.outcomes import Outcome, Verdict

TABLE = Path(__file__).with_name("expectations.toml")


@dataclass(frozen=True)
class Entry:
    reason: str
    operators: Sequence[str]  # OpInfo names, or shell patterns
    dtypes: Sequence[str] = DTYPES
    sizes: Sequence[str] = SIZES
    vmap: bool | None = None  # only with vmap, only without, or both

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise ValueError(f"the entry for {', '.join(self.operators)} gives no reason")
        if unknown := (set(self.dtypes) - set(DTYPES)) | (set(self.sizes) - set(SIZES)):
            raise ValueError(f"the entry for {', '.join(self.operators)} names unknown {sorted(unknown)}")

    def covers(self, case: Case) -> bool:
        is_named = any(fnmatchcase(case.operator, pattern) for pattern in self.operators)
        return (
            is_named
            and self.vmap in (None, case.vmap)
            and case.dtype in self.dtypes
            and case.sizes in self.sizes
        )


@dataclass(frozen=True)
class Expectations:
    left_out: Sequence[Entry]
    failures: Sequence[Entry]

    @classmethod
    def read(cls, path: Path = TABLE) -> "Expectations":
        table = tomllib.loads(path.read_text(encoding="utf-8"))
        return cls(*([Entry(**entry) for entry in table.get(kind, [])] for kind in ("left_out", "failure")))

    def is_swept(self, case: Case) -> bool:
        return not any(entry.covers(case) for entry in self.left_out)

    def failure_of(self, case: Case) -> Entry | None:
        return next((entry for entry in self.failures if entry.covers(case)), None)

    def is_met_by(self, outcome: Outcome) -> bool:
        """No entry excuses a wrong answer."""
        if outcome.verdict in (Verdict.NO_SAMPLES, Verdict.WRONG):
            return outcome.verdict is Verdict.NO_SAMPLES
        return (outcome.verdict is Verdict.PASS) == (self.failure_of(outcome.case) is None)
