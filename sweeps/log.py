"""Runs a sweep's cases, and keeps their outcomes in a file so that a long sweep can be resumed."""

import argparse
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from sweeps.isolation import SECONDS_ALLOWED, judge_in_forks
from sweeps.outcomes import Outcome, Verdict


def add_common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", type=re.compile, default="", metavar="REGEX", help="only cases whose name matches")
    add("--jobs", type=positive, default=1, help="how many cases run at once")
    add("--opset", type=int)
    add("--log", type=Path, metavar="FILE", help="append each outcome to this file, and skip cases it holds")
    add("--retry", action="store_true", help="run again the cases that the log shows as failed")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def outcomes_of(
    judge: Callable[..., Outcome],
    cases: Sequence[Any],
    settings: dict[str, Any],
    options: argparse.Namespace,
    cases_per_fork: int = 1,
    seconds: int = SECONDS_ALLOWED,
) -> Iterator[Outcome]:
    """`judge(case, **settings)` for each case, or what the log has for it."""
    logged = _read(options.log, settings) if options.log and options.log.exists() else {}
    remaining = []
    for case in cases:
        verdict, detail = logged.get(str(case), (None, ""))
        if verdict is None or (options.retry and verdict not in (Verdict.PASS, Verdict.NO_SAMPLES)):
            remaining.append(case)
        else:
            yield Outcome(case, verdict, detail)
    judge = functools.partial(judge, **settings)
    for outcome in judge_in_forks(judge, remaining, options.jobs, cases_per_fork, seconds):
        if options.log:
            record = dataclasses.asdict(outcome) | {"case": str(outcome.case), "settings": settings}
            with options.log.open("a", encoding="utf-8") as log:
                print(json.dumps(record), file=log)
        yield outcome


def _read(path: Path, settings: dict[str, Any]) -> dict[str, tuple[Verdict, str]]:
    """Each case's last outcome under these settings."""
    records = (r for r in map(json.loads, path.read_text("utf-8").splitlines()) if r["settings"] == settings)
    return {record["case"]: (Verdict(record["verdict"]), record["detail"]) for record in records}
