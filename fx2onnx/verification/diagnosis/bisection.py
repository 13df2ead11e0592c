"""Finds the pass at fault: a user's, or the one rewrite of ours that made a right graph wrong."""

import functools
from collections.abc import Callable

from fx2onnx.core.fx_graph import with_inner_nodes
from fx2onnx.extensions.registry import name_of_function
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.verification.compare.trial import TestCall
from fx2onnx.verification.diagnosis.divergence import first_divergence
from fx2onnx.verification.diagnosis.records import Diagnosis, Evidence, Finding, called_operator, location_of
from fx2onnx.verification.diagnosis.versions import Rewrite, Version, Versions

_OUR_REMEDY = "Please report this. Until it is fixed, export with optimize=False."


def diagnose_passes(test_call: TestCall, conversion: Conversion, rewrites: list[Rewrite]) -> Finding | None:
    """The pass at fault in a wrong export whose lowerings are each right, if there is one."""
    versions, added = Versions(conversion), conversion.options.extensions.passes

    def finished(count: int) -> Version[str]:
        return versions.finished(count)[0]

    if count := first_wrong(len(added), lambda count: test_call.accepts(finished(count).tested)):
        name = name_of_function(added[count - 1])
        explanation = f"The cause is the pass {name}, which was added with fx2onnx.extend.add_pass"
        return _between(
            finished(count - 1), finished(count), test_call, name, explanation, "Fix that function."
        )

    count = first_wrong(len(rewrites) + 1, lambda count: test_call.accepts(versions.after(count).tested))
    if count == 0:
        return None
    if count > len(rewrites):
        explanation = "The cause is one of our passes, after the last rewrite that it reported"
        return Finding(Diagnosis("pass"), explanation, _OUR_REMEDY)
    rule, origin = rewrites[count - 1].rule, rewrites[count - 1].origin
    steps = with_inner_nodes(conversion.captured.graph.nodes)
    operator = next((called_operator(step) for step in steps if step.name == origin.step), "a size")
    return Finding(
        Diagnosis("pass", rule, operator, origin.location),
        f"The cause is our pass {rule}: the graph is right until that rewrites this operator",
        _OUR_REMEDY,
        evidence=functools.partial(_evidence, versions, count, test_call),
    )


def first_wrong(last: int, is_right: Callable[[int], bool]) -> int:
    """The first wrong version among 0 to `last`, by bisection. Version `last` is known to be wrong."""
    right, wrong = -1, last
    while wrong - right > 1:
        middle = (right + wrong) // 2
        right, wrong = (middle, wrong) if is_right(middle) else (right, middle)
    return wrong


def _between(
    good: Version[str], bad: Version[str], test_call: TestCall, name: str, explanation: str, remedy: str
) -> Finding:
    divergence = first_divergence(good, bad, test_call.feeds)
    if divergence is None or (node := divergence.good.producer()) is None:
        return Finding(Diagnosis("pass", name), explanation, remedy)
    diagnosis = Diagnosis("pass", name, node.op_type, location_of(node))
    evidence = divergence.evidence(bad, divergence.bad, test_call.feeds)
    return Finding(diagnosis, explanation, remedy, divergence.difference, lambda: evidence)


def _evidence(versions: Versions, count: int, test_call: TestCall) -> Evidence | None:
    bad = versions.after(count)
    divergence = first_divergence(versions.after(count - 1), bad, test_call.feeds)
    return divergence.evidence(bad, divergence.bad, test_call.feeds) if divergence else None
