"""Runs a sweep's cases, and keeps their outcomes in a file so that a long sweep can be resumed."""

import argparse
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fx2onnx.runtime.target_session import RUNTIMES
from fx2onnx.targets import TARGETS
from sweeps.isolation import SECONDS_ALLOWED, judge_in_forks
from sweeps.outcomes import Outcome, Verdict


def add_common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", type=re.compile, default="", metavar="REGEX", help="only cases whose name matches")
    add("--jobs", type=positive, default=1, help="how many cases run at once")
    add("--opset", type=int)
    add("--log", type=Path, metavar="FILE", help="append each outcome to this file, and skip cases it holds")
    add("--retry", action="store_true", help="run again the cases that the log shows as failed")
    add(
        "--only",
        nargs="+",
        choices=[verdict.name.lower() for verdict in Verdict],
        help="run again the cases that the log shows with these verdicts, and no case that it lacks",
    )


def add_target_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", choices=TARGETS, default="portable", help="what the files are exported for")
    add("--runtime", choices=["onnxruntime", *RUNTIMES], help="where they run, if not in the target's own")
    add("--every", type=positive, default=1, metavar="N", help="only every Nth operator or architecture")


def target_settings(options: argparse.Namespace) -> dict[str, str]:
    """The `target` that the options ask for, and the `runtime` unless it is ONNX Runtime."""
    runtime = options.runtime or options.target
    if runtime in RUNTIMES and not RUNTIMES[runtime].is_installed:
        raise SystemExit(f"Install {RUNTIMES[runtime].package}, or pass --runtime onnxruntime.")
    return {"target": options.target} | ({"runtime": runtime} if runtime in RUNTIMES else {})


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
    logged = read_log(options.log, settings) if options.log and options.log.exists() else {}
    remaining = []
    for case in cases:
        verdict, detail = logged.get(str(case), (None, ""))
        if _is_due(verdict, options):
            remaining.append(case)
        elif verdict is not None:
            yield Outcome(case, verdict, detail)
    judge = functools.partial(judge, **settings)
    for outcome in judge_in_forks(judge, remaining, options.jobs, cases_per_fork, seconds):
        if options.log:
            record = dataclasses.asdict(outcome) | {"case": str(outcome.case), "settings": settings}
            with options.log.open("a", encoding="utf-8") as log:
                print(json.dumps(record), file=log)
        yield outcome


def _is_due(logged: Verdict | None, options: argparse.Namespace) -> bool:
    if options.only:
        return logged is not None and logged.name.lower() in options.only
    return logged is None or (options.retry and logged not in (Verdict.PASS, Verdict.NO_SAMPLES))


def read_log(path: Path, settings: dict[str, Any]) -> dict[str, tuple[Verdict, str]]:
    """Each case's last outcome under these settings."""
    records = (r for r in map(json.loads, path.read_text("utf-8").splitlines()) if r["settings"] == settings)
    return {record["case"]: (Verdict(record["verdict"]), record["detail"]) for record in records}
