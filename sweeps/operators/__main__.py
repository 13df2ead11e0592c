"""Exports PyTorch's OpInfo samples, runs them in ONNX Runtime, and compares with eager on further inputs.

Prints a summary in Markdown. Fails on a wrong answer, and on any pass or failure that expectations.toml
does not foresee. Those go to standard error as they happen.

With another --target or --runtime, that table foresees nothing. Each case that does not pass is printed, and
the sweep fails on any failure that the export did not tell of.
"""

import argparse
import sys
import warnings
from collections.abc import Iterable, Sequence

import torch

from sweeps.log import add_common_options, add_target_options, outcomes_of, positive, target_settings
from sweeps.operators import report
from sweeps.operators.cases import DTYPES, SIZES, Case, all_cases
from sweeps.operators.expectations import Expectations
from sweeps.operators.judging import judge
from sweeps.outcomes import TARGET_COLUMNS, UNTOLD, Outcome, Verdict

_CASES_PER_FORK_IN_A_TARGET = 50  # each fork starts a process for the runtime


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    expectations = Expectations.read()
    cases = [
        case
        for case in filter(expectations.is_swept, all_cases(options.vmap, options.batch_only))
        if options.k.search(case.operator) and case.dtype in options.dtype and case.sizes in options.sizes
    ]
    chosen = set(sorted({case.operator for case in cases})[:: options.every])
    cases, where = [case for case in cases if case.operator in chosen], target_settings(options)
    if not cases:
        sys.exit("No case matches these options.")

    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    warnings.simplefilter("ignore")
    judge(Case("add", "float32", "dynamic"))  # fills the caches that every fork would fill for itself
    settings = {"samples": options.samples, "seed": options.seed, "opset": options.opset}
    if where != {"target": "portable"}:
        judged = outcomes_of(judge, cases, settings | where, options, _CASES_PER_FORK_IN_A_TARGET)
        return _report_on_a_target(judged)
    outcomes, surprises = [], []
    for outcome in outcomes_of(judge, cases, settings, options):
        outcomes.append(outcome)
        if not expectations.is_met_by(outcome):
            surprises.append(outcome)
            detail = outcome.detail or "it is listed as a failure"
            print(f"{outcome.verdict:8}{outcome.case}: {detail}", file=sys.stderr, flush=True)
    print(report.drafts(surprises) if options.drafts else report.summary(outcomes, expectations))
    print(f"{len(outcomes)} cases, {len(surprises)} not as expected", file=sys.stderr)
    return 1 if surprises else 0


def _report_on_a_target(judged: Iterable[Outcome]) -> int:
    outcomes = []
    for outcome in judged:
        outcomes.append(outcome)
        if outcome.detail and outcome.verdict is not Verdict.PASS:
            print(f"{outcome.verdict:8}{outcome.case}: {outcome.detail}", file=sys.stderr, flush=True)
    print(report.shares(outcomes, TARGET_COLUMNS))
    return int(any(outcome.verdict in UNTOLD for outcome in outcomes))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sweeps.operators", description=__doc__)
    add_common_options(parser)
    add_target_options(parser)
    add = parser.add_argument
    add("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    add("--sizes", nargs="+", choices=SIZES, default=SIZES)
    add("--vmap", action="store_true", help="call each operator under torch.vmap")
    add("--batch-only", action="store_true", help="of dynamic sizes, let only the first vary")
    add("--samples", type=positive, default=6, help="how many of each operator's samples are taken")
    add("--seed", type=int, default=0, help="picks the samples and their values")
    add("--drafts", action="store_true", help="print entries for the unexpected failures, not the summary")
    return parser


if __name__ == "__main__":
    sys.exit(main())
