"""Exports each model type of transformers for each task, and compares the files with eager on other inputs.

Prints the totals by task in Markdown, and each failure to standard error as it happens.
Fails if a file is wrong or an export crashes.
"""

import argparse
import functools
import gc
import os
import sys
import warnings
from pathlib import Path

import huggingface_hub
import torch
import transformers

from sweeps.census import report
from sweeps.census.cases import Case, all_kinds, cases_of, in_order
from sweeps.census.judging import judge
from sweeps.log import add_common_options, outcomes_of, positive, read_log
from sweeps.outcomes import Outcome, Verdict

# Between them, they import and cache what most forks would for themselves.
_WARM_UP = (Case("llava", "image-text-to-text"), Case("timm_wrapper", "image-classification"))
_CASES_PER_FORK = 6
_MOST_SLOWDOWN = 30  # of wall time over CPU time, past which a case is taken to hang


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m sweeps.census", description=__doc__)
    add_common_options(parser)
    add = parser.add_argument
    add("--target", default="portable")
    add("--seconds", type=positive, default=30, help="the CPU time that one case may take")
    add("--minutes", type=float, help="stop after this much CPU time; with 0, only report what the log holds")
    add("--write", type=Path, metavar="DOCS", help="write the tables into this folder's pages")
    options = parser.parse_args(arguments)
    if options.write and options.k.pattern:
        parser.error("--write needs every model type, so leave out -k")
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some stock configurations name a backbone on the Hub

    cases = in_order(cases_of(kind, options.k) for kind in all_kinds())
    if not cases:
        sys.exit("No case matches these options. A case is named TYPE:TASK.")
    outcomes = _outcomes(cases, options)
    print(report.totals(cases, outcomes))
    if options.write:
        report.write(options.write, cases, outcomes)
    return int(any(outcome.verdict in (Verdict.WRONG, Verdict.BROKEN) for outcome in outcomes.values()))


def _outcomes(cases: list[Case], options: argparse.Namespace) -> dict[Case, Outcome]:
    """What the log holds, and what the time allows of the rest."""
    settings = {"opset_version": options.opset, "target": options.target}
    logged = read_log(options.log, settings) if options.log and options.log.exists() else {}
    outcomes = {case: Outcome(case, *logged[str(case)]) for case in cases if str(case) in logged}
    if options.minutes == 0:
        return outcomes
    limited = functools.partial(judge, seconds=options.seconds)
    for case in _WARM_UP if len(cases) > _CASES_PER_FORK else ():
        limited(case)
    gc.freeze()  # or each fork would copy every page, to mark its objects
    wall_seconds = _MOST_SLOWDOWN * options.seconds
    for outcome in outcomes_of(limited, cases, settings, options, _CASES_PER_FORK, wall_seconds):
        if outcome.detail and outcome != outcomes.get(outcome.case):
            print(f"{outcome.verdict:11}{outcome.case}: {outcome.detail}", file=sys.stderr, flush=True)
        outcomes[outcome.case] = outcome
        if options.minutes is not None and sum(os.times()[:4]) > 60 * options.minutes:
            break
    return outcomes


if __name__ == "__main__":
    sys.exit(main())
