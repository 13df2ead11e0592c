"""Finds the node that a target's runtime cannot load, fails on or computes wrongly.

The runtime's error may name it. Otherwise the graph is bisected: ever shorter beginnings of it run in that
runtime and in ONNX Runtime. Within a beginning the runtime fuses as usual, so a wrong fusion shows too.
"""

import bisect
import functools
import re
from contextlib import closing, suppress
from dataclasses import replace

import onnx_ir as ir

from fx2onnx.runtime.probe import ExtractedSubgraph, Known, Probe, RunFailure, read_from_outside
from fx2onnx.runtime.target_session import Runtime
from fx2onnx.verification.compare.comparison import Tolerance, describe_difference
from fx2onnx.verification.compare.tolerances import ErrorBudgets
from fx2onnx.verification.diagnosis.records import Diagnosis, Evidence, Finding, location_of

_SECONDS_FOR_A_CALL = 60  # past these, the runtime is taken to hang
_LOOSENESS = 10  # inner values get no allowance for ill-conditioning, so they get this
# How the runtimes write a name: "conv.Conv", 'conv' and <Node(Conv): conv.Conv>.
_NAMES = re.compile(r"""(?="([^"\n]+)"|'([^'\n]+)'|<Node\(\w+\): (.+?)>')""")


def diagnose_target(
    model: ir.Model,
    runtime: Runtime,
    given: Known,
    error: str = "",
    *,
    loads: bool = True,
    least_rtol: float = 0,
) -> Finding:
    """What a runtime gets wrong in a graph that ONNX Runtime runs rightly.

    Args:
        given: The inputs of the call.
        error: What the runtime said, if it failed.
        loads: Whether the runtime loads the whole graph. If not, nothing is run.
        least_rtol: How far inner values may differ in any case.
    """
    search, node = _Bisection(model, runtime, given, loads, least_rtol), _named_in(error, model.graph)
    with suppress(RunFailure, TimeoutError):  # ONNX Runtime gives nothing to compare with
        node = node or search.first_bad_node()
    explanation = f"The cause is {runtime.name}" + (": ONNX Runtime computes it rightly" if loads else "")
    if node is None:
        remedy = f"Use another target, and report it to {runtime.name}."
        return Finding(Diagnosis("target", runtime.name), explanation, remedy)
    remedy = "Compute this step another way, make its sizes static, or use another target."
    diagnosis = Diagnosis("target", runtime.name, node.op_type, location_of(node))
    difference, evidence = search.faults.get(node, ("", None))
    finding = Finding(diagnosis, explanation, remedy, difference, lambda: evidence)
    return replace(finding, verb="fail") if error else finding


def _named_in(error: str, graph: ir.Graph) -> ir.Node | None:
    """The node that the error names, itself or by a result. Of nested nodes, the innermost."""
    nodes = list(graph.all_nodes())
    by_name = {value.name: node for node in nodes for value in node.outputs} | {n.name: n for n in nodes}
    names = [name for match in _NAMES.findall(error) for name in match if name and name in by_name]
    named = [by_name[name] for name in names]
    return next((node for node in named if node.graph is not graph), named[0] if named else None)


class _Bisection:
    """`faults` has, for each node at which a bad beginning ends, how its values differ and the evidence."""

    def __init__(
        self, model: ir.Model, runtime: Runtime, given: Known, loads: bool, least_rtol: float
    ) -> None:
        self._model, self._runtime, self._given, self._loads = model, runtime, given, loads
        self._nodes, self._least_rtol = list(model.graph), least_rtol
        self.faults: dict[ir.Node, tuple[str, Evidence | None]] = {}

    def first_bad_node(self) -> ir.Node | None:
        """The node with which a good beginning becomes bad. None if even the whole graph is good."""
        index = bisect.bisect_left(range(len(self._nodes)), True, key=self._is_bad_up_to)
        return self._nodes[index] if index < len(self._nodes) else None

    @functools.cached_property
    def _budgets(self) -> ErrorBudgets:
        return ErrorBudgets(self._model.graph)

    def _is_bad_up_to(self, index: int) -> bool:
        read = {value for node in self._nodes[index + 1 :] for value in read_from_outside(node)}
        wanted = [
            value
            for node in self._nodes[: index + 1]
            for value in node.outputs
            if (value in read or value.is_graph_output()) and isinstance(value.type, ir.TensorType)
        ]
        if not wanted:
            return False
        expected = self._values(wanted, None) if self._loads else {}
        try:
            actual = self._values(wanted, self._runtime)
        except (RunFailure, TimeoutError):
            return True
        for value, right in expected.items():
            budget = self._budgets[value]
            tolerance = Tolerance(max(_LOOSENESS * budget.tolerance, self._least_rtol))
            if not budget.is_random and (difference := describe_difference(actual[value], right, tolerance)):
                evidence = Evidence(self._model, self._given, value, right, tolerance.rtol)
                self.faults[self._nodes[index]] = difference.replace("PyTorch", "ONNX Runtime"), evidence
                return True
        return False

    def _values(self, wanted: list[ir.Value], runtime: Runtime | None) -> Known:
        with closing(_FloatProbe(self._model, self._given, wanted, runtime=runtime)) as probe:
            return probe.run(self._given, _SECONDS_FOR_A_CALL) if self._loads else {}


class _FloatProbe(Probe):
    """A probe that gives inner int64 values as floats: tract holds many as sizes, and cannot return those."""

    def _prepare(self, extracted: ExtractedSubgraph) -> None:
        graph = extracted.model.graph
        for index, value in enumerate(self._wanted):
            if value.dtype == ir.DataType.INT64 and not value.is_graph_output():
                result = ir.Value(name=f"float{index}", type=ir.TensorType(ir.DataType.FLOAT))
                graph.append(ir.node("Cast", [graph.outputs[index]], {"to": result.dtype}, outputs=[result]))
                graph.outputs[index] = result
