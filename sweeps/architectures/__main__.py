"""Exports each architecture with dynamic sizes, and compares it with eager on inputs of other sizes.

Prints a summary in Markdown, and each failure or warning to standard error as it happens.
Fails on a wrong answer, or if under 95% pass.
"""

import argparse
import sys
import warnings

import torch

from sweeps.architectures.judging import LIBRARIES, judge, subjects_of
from sweeps.log import add_common_options, outcomes_of
from sweeps.outcomes import TALLY_HEADER, Outcome, Verdict, table, tally

_LEAST_SHARE = 0.95


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweeps.architectures", description=__doc__)
    add_common_options(parser)
    parser.add_argument("--target", default="portable")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    warnings.simplefilter("ignore")
    names = [name for library in LIBRARIES for name in subjects_of(library) if options.k.search(name)]
    if not names:
        sys.exit("No architecture matches these options.")

    judge("torchvision.vit")  # fills the caches that every fork would fill for itself
    outcomes = []
    for outcome in outcomes_of(
        judge, names, {"opset_version": options.opset, "target": options.target}, options
    ):
        outcomes.append(outcome)
        if outcome.detail:
            print(f"{outcome.verdict:11}{outcome.case}: {outcome.detail}", file=sys.stderr, flush=True)
    print(_summary(outcomes))
    verdicts = [outcome.verdict for outcome in outcomes]
    return int(Verdict.WRONG in verdicts or verdicts.count(Verdict.PASS) < _LEAST_SHARE * len(verdicts))


def _summary(outcomes: list[Outcome]) -> str:
    groups = {library: [o for o in outcomes if o.case.startswith(library)] for library in LIBRARIES}
    rows = [[name, *row] for name, group in (groups | {"all": outcomes}).items() if (row := tally(group))]
    return table(["Library", "Architectures", *TALLY_HEADER], rows)


if __name__ == "__main__":
    sys.exit(main())
