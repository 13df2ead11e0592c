"""The census as Markdown: totals by task, and a list by model type."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import transformers

from sweeps.census.cases import CENSUS_TASKS, Case, all_kinds, whole_of
from sweeps.outcomes import Outcome, Verdict, table

TOTALS_PAGE, LIST_PAGE = "coverage.md", "census.md"

_PASSED, _WARNED, _NOT_TRIED = "Passed", "Passed with a warning", "Not tried"
_RESULTS = {Verdict.REFUSED: "Refused", Verdict.WRONG: "Wrong", Verdict.BROKEN: "Crashed"}
_COLUMNS = (_PASSED, _WARNED, *_RESULTS.values(), _NOT_TRIED)
_NOT_REACHED = "not reached in the time given"
_GENERATED = re.compile(r"(?<=<!-- census -->\n).*?(?=<!-- end of census -->)", re.DOTALL)
_LONGEST_DETAIL = 200


def totals(cases: Sequence[Case], outcomes: Mapping[Case, Outcome]) -> str:
    """A table of the results by task, and one of the reasons for not trying. `cases` are `in_order`."""
    results = {case: _result(outcomes.get(case)) for case in cases}
    main = list({case.kind: case for case in reversed(cases)}.values())
    groups = {f"`{task}`": [case for case in cases if case.task == task] for task in CENSUS_TASKS}
    groups |= {"**All tasks**": list(cases), "**Each type's main task**": main}
    counts = {name: Counter(results[case][0] for case in group) for name, group in groups.items() if group}
    rows = [[name, count.total(), *(count[column] for column in _COLUMNS)] for name, count in counts.items()]

    def reasons(group: Sequence[Case]) -> Counter[str]:
        return Counter(results[c][1].partition(":")[0] for c in group if results[c][0] == _NOT_TRIED)

    why = [[reason.capitalize(), n, reasons(main)[reason]] for reason, n in reasons(cases).most_common()]
    by_task = table(["Task", "Types", *_COLUMNS], rows)
    return f"{by_task}\n\n{table(['Why not tried', 'All tasks', 'Main task'], why)}" if why else by_task


def by_type(cases: Sequence[Case], outcomes: Mapping[Case, Outcome]) -> str:
    """The page that lists every model type. A row holds the tasks that had the same result."""
    tasks: dict[str, dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        tasks[case.kind][_result(outcomes.get(case))].append(case.task)
    rows = []
    for kind in all_kinds():
        for (result, detail), names in tasks[kind].items():
            rows.append([f"`{kind}`", ", ".join(names), result, _as_cell(detail)])
        if not tasks[kind]:
            whole = f"a part or a variant of `{whole_of(kind)}`, " if whole_of(kind) else ""
            rows.append([f"`{kind}`", "none", _NOT_TRIED, f"{whole}in the auto class of no supported task"])
    return (
        "# Census of transformers\n\n"
        f"All {len(all_kinds())} model types of transformers {transformers.__version__}, each with its main "
        f"task first. `python -m sweeps.census` writes this page.\n[Coverage]({TOTALS_PAGE}#transformers) "
        f"has the method and the totals.\n\n{table(['Model type', 'Tasks', 'Result', 'Cause'], rows)}\n"
    )


def write(docs: Path, cases: Sequence[Case], outcomes: Mapping[Case, Outcome]) -> None:
    """Writes the list, and the totals between the marks that their page has for them."""
    text = (docs / TOTALS_PAGE).read_text("utf-8")
    kinds, with_task = len(all_kinds()), len({case.kind for case in cases})
    summary = (
        f"transformers {transformers.__version__} has {kinds} model types. {with_task} are in the auto "
        f"class of a supported task. The other {kinds - with_task}, mostly parts of those, are not tried.\n\n"
        f"{totals(cases, outcomes)}\n"
    )
    text, found = _GENERATED.subn(lambda _: summary, text)
    if not found:
        raise SystemExit(f"{docs / TOTALS_PAGE} lacks the lines <!-- census --> and <!-- end of census -->.")
    (docs / TOTALS_PAGE).write_text(text, "utf-8")
    (docs / LIST_PAGE).write_text(by_type(cases, outcomes), "utf-8")


def _result(outcome: Outcome | None) -> tuple[str, str]:
    """The column, and the cause."""
    if outcome is None:
        return _NOT_TRIED, _NOT_REACHED
    if outcome.verdict is Verdict.PASS:
        return _WARNED if outcome.detail else _PASSED, outcome.detail
    return _RESULTS.get(outcome.verdict, _NOT_TRIED), outcome.detail


def _as_cell(text: str) -> str:
    short = text if len(text) <= _LONGEST_DETAIL else text[: _LONGEST_DETAIL - 3] + "..."
    return re.sub(r"([|<*`\[\\])", r"\\\1", short)
