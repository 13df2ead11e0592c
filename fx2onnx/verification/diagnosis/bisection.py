"""Finds the pass at fault: a user's, or the one rewrite of ours that made a right graph wrong."""

import functools
from collections.abc import Callable

from fx2onnx.core.fx_graph import with_inner_nodes
from fx2onnx.extensions.registry import name_of_function
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.verification.compare.trial import TestCall
from fx2onnx.verification.diagnosis.divergence import first_parting
from fx2onnx.verification.diagnosis.records import Diagnosis, Evidence, Finding, location_of, operator_of
from fx2onnx.verification.diagnosis.versions import Rewrite, Version, Versions

_OUR_REMEDY = "Please report this. Until it is mended, export with optimize=False."


def blame_a_pass(trial: TestCall, conversion: Conversion, rewrites: list[Rewrite]) -> Finding | None:
    """For an export that is wrong, though each of its lowerings is right."""
    versions, added = Versions(conversion), conversion.options.extensions.passes

    def finished(count: int) -> Version[str]:
        return versions.finished(count)[0]

    if count := first_wrong(len(added), lambda count: trial.accepts(finished(count).subject)):
        name = name_of_function(added[count - 1])
        explanation = f"The cause is the pass {name}, which was added with fx2onnx.extend.add_pass"
        return _between(finished(count - 1), finished(count), trial, name, explanation, "Mend that function.")

    count = first_wrong(len(rewrites) + 1, lambda count: trial.accepts(versions.after(count).subject))
    if count == 0:
        return None
    if count > len(rewrites):
        explanation = "The cause is one of our passes, after the last rewrite that it announced"
        return Finding(Diagnosis("pass"), explanation, _OUR_REMEDY)
    rule, origin = rewrites[count - 1].rule, rewrites[count - 1].origin
    steps = with_inner_nodes(conversion.captured.graph.nodes)
    operator = next((operator_of(step) for step in steps if step.name == origin.step), "a size")
    return Finding(
        Diagnosis("pass", rule, operator, origin.location),
        f"The cause is our pass {rule}: the graph is right until that rewrites this operator",
        _OUR_REMEDY,
        evidence=functools.partial(_evidence, versions, count, trial),
    )


def first_wrong(last: int, is_right: Callable[[int], bool]) -> int:
    """Bisects versions 0 to `last`, which is known to be wrong."""
    right, wrong = -1, last
    while wrong - right > 1:
        middle = (right + wrong) // 2
        right, wrong = (middle, wrong) if is_right(middle) else (right, middle)
    return wrong


def _between(
    good: Version[str], bad: Version[str], trial: TestCall, name: str, explanation: str, remedy: str
) -> Finding:
    parting = first_parting(good, bad, trial.feeds)
    if parting is None or (node := parting.good.producer()) is None:
        return Finding(Diagnosis("pass", name), explanation, remedy)
    diagnosis = Diagnosis("pass", name, node.op_type, location_of(node))
    evidence = parting.evidence(bad, parting.bad, trial.feeds)
    return Finding(diagnosis, explanation, remedy, parting.difference, lambda: evidence)


def _evidence(versions: Versions, count: int, trial: TestCall) -> Evidence | None:
    bad = versions.after(count)
    parting = first_parting(versions.after(count - 1), bad, trial.feeds)
    return parting.evidence(bad, parting.bad, trial.feeds) if parting else None
