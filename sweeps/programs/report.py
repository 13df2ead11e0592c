"""What the fuzzer prints, in Markdown: the share of each verdict, and the commonest messages."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from sweeps.outcomes import Outcome, Verdict, table

_MEANINGS = {
    Verdict.PASS: "Right",
    Verdict.REFUSED: "Refused",
    Verdict.WARNED: "Differs or fails, after a warning",
    Verdict.WRONG: "Silently wrong",
    Verdict.FAILS: "Fails at run time, with no warning",
    Verdict.BROKEN: "Crashes or hangs",
    Verdict.LEAKS: "Leaves the program's state changed",
}
_MOST_MESSAGES = 15


def summary(outcomes: Sequence[Outcome]) -> str:
    """The share of each verdict, and the commonest messages for each but the right ones."""
    judged = [outcome for outcome in outcomes if outcome.verdict is not Verdict.NO_SAMPLES]
    counts = Counter(outcome.verdict for outcome in judged)
    shares = [[text, counts[v], f"{counts[v] / max(len(judged), 1):.1%}"] for v, text in _MEANINGS.items()]
    parts = [f"{len(judged)} programs, and {len(outcomes) - len(judged)} more that eager runs on no input."]
    parts.append(table(["Outcome", "Programs", "Share"], shares))
    for verdict, meaning in _MEANINGS.items():
        if counts[verdict] and verdict is not Verdict.PASS:
            parts.append(_commonest(meaning, [outcome for outcome in judged if outcome.verdict is verdict]))
    return "\n\n".join(parts)


def by_feature(outcomes: Sequence[Outcome]) -> str:
    """A table of the verdicts for each feature of the grammar."""
    counts: defaultdict[str, Counter[Verdict]] = defaultdict(Counter)
    for outcome in outcomes:
        for feature in outcome.case.features:
            counts[feature][outcome.verdict] += 1
    rows = [[feature, *(row[verdict] for verdict in _MEANINGS)] for feature, row in sorted(counts.items())]
    return table(["Feature", *_MEANINGS], rows)


def _commonest(title: str, outcomes: Sequence[Outcome]) -> str:
    seeds = defaultdict(list)
    for outcome in outcomes:
        seeds[_gist(outcome)].append(outcome.case.seed)
    ranked = sorted(seeds.items(), key=lambda entry: (-len(entry[1]), entry[0]))[:_MOST_MESSAGES]
    rows = [[gist, len(found), " ".join(map(str, sorted(found)[:4]))] for gist, found in ranked]
    return table([title, "Programs", "First seeds"], rows)


def _gist(outcome: Outcome) -> str:
    """The message without its names and numbers. A wrong answer has none, so its features are used."""
    if outcome.verdict is Verdict.WRONG:
        return "+".join(sorted(outcome.case.features))
    message = outcome.detail.partition("; x = ")[0]
    return re.sub(r"`[^`]*`|(?<!\w)'[^']*'|0x\w+|\d+", "_", message)[:160].replace("|", "/")
