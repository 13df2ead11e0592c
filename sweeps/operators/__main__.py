"""Exports PyTorch's OpInfo samples, runs them in ONNX Runtime, and compares with eager on further inputs.

Prints a summary in Markdown. Fails on a wrong answer, and on any pass or failure that expectations.toml
does not foresee. Those go to standard error as they happen.
"""

import argparse
import dataclasses
import functools
import json
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from sweeps.operators import report
from sweeps.operators.cases import DTYPES, SIZES, Case, all_cases
from sweeps.operators.expectations import Expectations
from sweeps.operators.isolation import judge_in_forks
from sweeps.operators.judging import Outcome, Verdict, judge


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    expectations = Expectations.read()
    cases = [
        case
        for case in filter(expectations.is_swept, all_cases())
        if options.k.search(case.operator) and case.dtype in options.dtype and case.sizes in options.sizes
    ]
    if not cases:
        sys.exit("No case matches these options.")

    outcomes, surprises = [], []
    for outcome in _outcomes(cases, options):
        outcomes.append(outcome)
        if not expectations.is_met_by(outcome):
            surprises.append(outcome)
            detail = outcome.detail or "it is listed as a failure"
            print(f"{outcome.verdict:8}{outcome.case}: {detail}", file=sys.stderr, flush=True)
    print(report.drafts(surprises) if options.drafts else report.summary(outcomes, expectations))
    print(f"{len(outcomes)} cases, {len(surprises)} not as expected", file=sys.stderr)
    return 1 if surprises else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sweeps.operators", description=__doc__)
    add = parser.add_argument
    add("-k", type=re.compile, default="", metavar="REGEX", help="only operators whose name matches")
    add("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--jobs", type=_positive, default=1, help="how many cases run at once")
    add("--samples", type=_positive, default=6, help="how many of each operator's samples are taken")
    add("--seed", type=int, default=0, help="picks the samples and their values")
    add("--opset", type=int)
    add("--log", type=Path, metavar="FILE", help="append each outcome to this file, and skip cases it holds")
    add("--retry", action="store_true", help="run again the cases that the log shows as failed")
    add("--drafts", action="store_true", help="print entries for the unexpected failures, not the summary")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _outcomes(cases: Sequence[Case], options: argparse.Namespace) -> Iterator[Outcome]:
    settings = {"samples": options.samples, "seed": options.seed, "opset": options.opset}
    logged = _read_log(options.log, settings) if options.log and options.log.exists() else {}
    if options.retry:
        logged = {c: o for c, o in logged.items() if o.verdict in (Verdict.PASS, Verdict.NO_SAMPLES)}
    yield from (logged[case] for case in cases if case in logged)

    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    warnings.simplefilter("ignore")
    judge(Case("add", "float32", "dynamic"))  # fills the caches that every fork would fill for itself
    remaining = [case for case in cases if case not in logged]
    for outcome in judge_in_forks(functools.partial(judge, **settings), remaining, options.jobs):
        if options.log:
            with options.log.open("a", encoding="utf-8") as log:
                print(json.dumps(dataclasses.asdict(outcome) | {"settings": settings}), file=log)
        yield outcome


def _read_log(path: Path, settings: dict[str, object]) -> dict[Case, Outcome]:
    """Each case's last outcome under these settings."""
    records = (r for r in map(json.loads, path.read_text("utf-8").splitlines()) if r["settings"] == settings)
    outcomes = (Outcome(Case(**r["case"]), Verdict(r["verdict"]), r["detail"]) for r in records)
    return {outcome.case: outcome for outcome in outcomes}


if __name__ == "__main__":
    sys.exit(main())
