"""Exports random Python programs, runs them in ONNX Runtime, and compares with eager on every path found.

Prints a summary in Markdown. Fails if a program is silently wrong, fails at run time with no warning,
crashes the exporter, or is changed by the export. Those go to standard error as they happen.
"""

import argparse
import functools
import gc
import sys
from collections.abc import Sequence

import torch

from sweeps.isolation import judge_in_forks
from sweeps.log import add_common_options, outcomes_of, positive
from sweeps.outcomes import Verdict
from sweeps.programs import report
from sweeps.programs.generator import Case
from sweeps.programs.judging import FAULTS, PROGRAMS_PER_FORK, SECONDS_ALLOWED, judge
from sweeps.programs.shrinking import Variant, as_test, shrink

_WARM_UP = (
    "def model(x):\n    for row in x:\n        if row.sum() > 0:\n            x = x + 1\n    return x\n"
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the fuzzer, and returns its exit status."""
    options = _parser().parse_args(arguments)
    if options.shrink and options.seed is None:
        sys.exit("--shrink needs --seed.")
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    judge(Variant(0, _WARM_UP))  # fills the caches that every fork would fill for itself
    gc.freeze()  # spares the forks' collections the libraries' objects
    try:
        return _sweep(options) if options.seed is None else _show(Case(options.seed), options)
    finally:
        gc.unfreeze()


def _sweep(options: argparse.Namespace) -> int:
    seeds = range(options.start, options.start + options.count)
    cases = [case for case in map(Case, seeds) if options.k.search(str(case))]
    if not cases:
        sys.exit("No program matches these options.")
    outcomes = []
    settings = {"opset": options.opset}
    for outcome in outcomes_of(judge, cases, settings, options, PROGRAMS_PER_FORK, SECONDS_ALLOWED):
        outcomes.append(outcome)
        if outcome.verdict in FAULTS:
            print(f"{outcome.verdict:8}{outcome.case}: {outcome.detail}", file=sys.stderr, flush=True)
    print(report.summary(outcomes))
    if options.by_feature:
        print("\n" + report.by_feature(outcomes))
    return int(any(outcome.verdict in FAULTS for outcome in outcomes))


def _show(case: Case, options: argparse.Namespace) -> int:
    judge_at_opset = functools.partial(judge, opset=options.opset)
    (outcome,) = judge_in_forks(judge_at_opset, [case], 1, seconds=SECONDS_ALLOWED)
    if options.shrink and outcome.verdict not in (Verdict.PASS, Verdict.NO_SAMPLES):
        print(as_test(shrink(outcome, judge_at_opset)))
    else:
        print(f"# {case}\n{case.source}\n# {outcome.verdict} {outcome.detail}")
    return int(outcome.verdict in FAULTS)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sweeps.programs", description=__doc__)
    add_common_options(parser)
    add = parser.add_argument
    add("--count", type=positive, default=20_000, help="how many programs")
    add("--start", type=_seed, default=0, help="the first program's seed")
    add("--by-feature", action="store_true", help="also print the verdicts for each feature of the grammar")
    add("--seed", type=_seed, help="print this one program, and what becomes of it")
    add("--shrink", action="store_true", help="with --seed: reduce the program, and print it as a test")
    return parser


def _seed(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError("must not be negative")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
