"""What a sweep prints: a summary in Markdown, and drafts for the table of expectations."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from sweeps.operators.cases import DTYPES, SIZES, Case, all_cases
from sweeps.operators.expectations import Expectations
from sweeps.outcomes import COLUMNS, Columns, Outcome, Verdict, table, tally, tally_header


def shares(outcomes: Sequence[Outcome], columns: Columns) -> str:
    rows = []
    for dtype, sizes in product(DTYPES, SIZES):
        if row := tally((o for o in outcomes if (o.case.dtype, o.case.sizes) == (dtype, sizes)), columns):
            rows.append([dtype, sizes, *row])
    return table(["dtype", "Sizes", "Operators", *tally_header(columns)], rows)


def summary(outcomes: Sequence[Outcome], expectations: Expectations) -> str:
    failed = defaultdict(set)
    for outcome in outcomes:
        entry = expectations.failure_of(outcome.case)
        if entry and outcome.verdict in (Verdict.REFUSED, Verdict.BROKEN):
            only = [*entry.dtypes] * (entry.dtypes != DTYPES) + [*entry.sizes] * (entry.sizes != SIZES)
            failed[", ".join(only) or "all", entry.reason].add(f"`{outcome.case.operator}`")
    reasons = [[", ".join(sorted(names)), *why] for why, names in sorted(failed.items())]
    tables = shares(outcomes, COLUMNS), table(["Operators", "Cases", "Why they fail"], reasons)
    return "\n\n".join(tables if reasons else tables[:1])


def drafts(surprises: Sequence[Outcome]) -> str:
    """Entries for the unexpected failures. Each shows an error, and leaves the reason to be written."""
    by_operator = defaultdict(list)
    for outcome in surprises:
        if outcome.verdict in (Verdict.REFUSED, Verdict.BROKEN):
            by_operator[outcome.case.operator].append(outcome)
    entries, existing = [], set(all_cases())
    for operator, outcomes in sorted(by_operator.items()):
        failing = {replace(outcome.case, vmap=False): outcome for outcome in outcomes}
        by_sizes = defaultdict(list)
        for dtype in DTYPES:
            if sizes := tuple(s for s in SIZES if Case(operator, dtype, s) in failing):
                by_sizes[sizes].append(dtype)
        for sizes, dtypes in by_sizes.items():
            shown = failing[Case(operator, dtypes[0], sizes[0])]
            lines = [f"# {shown.verdict}: {shown.detail}", "[[failure]]", 'reason = ""']
            lines.append(f"operators = {json.dumps([operator])}")
            if dtypes != [dtype for dtype in DTYPES if Case(operator, dtype, SIZES[0]) in existing]:
                lines.append(f"dtypes = {json.dumps(dtypes)}")
            if sizes != SIZES:
                lines.append(f"sizes = {json.dumps(sizes)}")
            if shown.case.vmap:
                lines.append("vmap = true")
            entries.append("\n".join(lines))
    return "\n\n".join(entries)
