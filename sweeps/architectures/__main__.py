"""Exports each architecture with dynamic sizes, and compares it with eager on inputs of other sizes.

Prints a summary in Markdown, and each failure or warning to standard error as it happens.
Fails on a wrong answer, or if under 95% pass. In a target's own runtime, it fails instead on any failure that
the export did not tell of.
"""

import argparse
import sys
import warnings

import torch

from sweeps.architectures.judging import LIBRARIES, judge, subjects_of
from sweeps.log import add_common_options, add_target_options, outcomes_of, target_settings
from sweeps.outcomes import (
    COLUMNS,
    TARGET_COLUMNS,
    UNTOLD,
    Columns,
    Outcome,
    Verdict,
    table,
    tally,
    tally_header,
)

_LEAST_SHARE = 0.95


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweeps.architectures", description=__doc__)
    add_common_options(parser)
    add_target_options(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    warnings.simplefilter("ignore")
    names = [name for library in LIBRARIES for name in subjects_of(library) if options.k.search(name)]
    names, where = names[:: options.every], target_settings(options)
    if not names:
        sys.exit("No architecture matches these options.")

    judge("torchvision.vit")  # fills the caches that every fork would fill for itself
    outcomes = []
    for outcome in outcomes_of(judge, names, {"opset_version": options.opset} | where, options):
        outcomes.append(outcome)
        if outcome.detail:
            print(f"{outcome.verdict:11}{outcome.case}: {outcome.detail}", file=sys.stderr, flush=True)
    print(_summary(outcomes, TARGET_COLUMNS if "runtime" in where else COLUMNS))
    verdicts = [outcome.verdict for outcome in outcomes]
    if "runtime" in where:
        return int(any(verdict in UNTOLD for verdict in verdicts))
    return int(Verdict.WRONG in verdicts or verdicts.count(Verdict.PASS) < _LEAST_SHARE * len(verdicts))


def _summary(outcomes: list[Outcome], columns: Columns) -> str:
    groups = {library: [o for o in outcomes if o.case.startswith(library)] for library in LIBRARIES}
    groups["all"] = outcomes
    rows = [[name, *row] for name, group in groups.items() if (row := tally(group, columns))]
    return table(["Library", "Architectures", *tally_header(columns)], rows)


if __name__ == "__main__":
    sys.exit(main())
