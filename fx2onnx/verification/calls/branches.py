"""Tells which branches of a graph's Ifs a call takes, and how many iterations its Loops run.

A copy of the graph gets one further output, a vector of counts, to which every body passes its own. The
copy also stops a runaway loop, so that a call can be tried here before eager gets it.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from fx2onnx.core.onnx_graph import attribute, sources_of, subgraphs_of
from fx2onnx.runtime.probe import ExtractedSubgraph, Probe, RunFailure
from fx2onnx.verification.compare.graph_under_test import GraphUnderTest
from fx2onnx.verification.diagnosis.records import location_of

_MOST_SECONDS = 3.0
_MOST_ELEMENTS_CARRIED = 1 << 24
_MOST_GROWTH = 1024  # of a carried tensor that is larger than that at the start
_MOST_ELEMENTS_COLLECTED = 1 << 26  # in a list or a scan output
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LOGIC = (
    *("And", "Cast", "Equal", "Identity", "Not", "Or", "ReduceMax", "ReduceMin", "Reshape", "Squeeze"),
    *("Unsqueeze", "Where", "Xor"),
)


class Runaway(Exception):
    """A loop of the graph takes too many iterations, or too much time or memory."""


@dataclass(frozen=True)
class Branch:
    """One way through a node: a side of an If, or zero, one or several iterations of a Loop."""

    node: ir.Node
    description: str  # such as "the true branch"
    follows_data: bool  # if not, only other sizes can reach it
    is_reported: bool = True

    def __str__(self) -> str:
        location = location_of(self.node)
        if location is not None and location.source:
            return f"{self.description} at {location.source}"
        return f"{self.description} of node {self.node.name or self.node.outputs[0].name}"


@dataclass(frozen=True)
class Coverage:
    """The branches that one call takes, and how its conditions come out."""

    branches: frozenset[Branch]
    outcomes: tuple[bool, ...]  # of every condition, and of the comparisons that it is made of


def has_branches(tested: GraphUnderTest) -> bool:
    """Whether the main graph has an If or a Loop."""
    return any(map(_has_bodies, tested.model.graph))


class BranchProbe(Probe):
    """Runs an instrumented copy of the graph, which counts the branches that a call takes."""

    def __init__(self, tested: GraphUnderTest, feeds: Mapping[str, Any]) -> None:
        """Raises `RunFailure` if the runtime cannot load the graph."""
        self._tested = tested
        self._most_iterations = ir.Value(name="most_iterations", type=ir.TensorType(ir.DataType.INT64))
        nodes = filter(_has_bodies, tested.model.graph)
        wanted = [next(value for value in node.outputs if value.name) for node in nodes]
        super().__init__(tested.model, tested.given(feeds), wanted)
        self._has_loops = any(node.op_type == "Loop" for node in self._extracted.originals)

    @property
    def branches(self) -> list[Branch]:
        """Every branch of the graph, nested ones included."""
        return [branch for branch in self._counted if branch is not None]

    @property
    def tests_for_nan(self) -> bool:
        """Whether the control flow may depend on a test for NaN or infinity."""
        return any(node.op_type in ("IsNaN", "IsInf") for node in self._extracted.originals)

    def reads(self, name: str) -> bool:
        """Whether the input of this name can bear on any branch."""
        return self._tested.inputs.get(name) in self._extracted.inputs.values()

    def coverage_of(self, feeds: Mapping[str, Any], most_iterations: int) -> Coverage:
        """The branches that a call takes. Raises `Runaway`, or `RunFailure` if the graph fails."""
        known = self._tested.given(feeds) | {self._most_iterations: torch.tensor(most_iterations)}
        seconds = _MOST_SECONDS * max(1, most_iterations / 1000) if self._has_loops else None
        try:
            (counts,) = self._outputs(known, seconds)
        except TimeoutError:
            raise Runaway from None
        except RunFailure as failure:
            if _Counting.LIMIT in str(failure):
                raise Runaway from None
            raise
        outcomes = tuple((counts > 0).tolist())
        return Coverage(frozenset(filter(None, itertools.compress(self._counted, outcomes))), outcomes)

    def _prepare(self, extracted: ExtractedSubgraph) -> None:
        graph = extracted.model.graph
        graph.inputs.append(self._most_iterations)
        extracted.inputs["most_iterations"] = self._most_iterations
        counts = _Counting(self._tested, extracted, self._most_iterations).within(graph, follows_data=False)
        graph.outputs.clear()
        graph.outputs.append(counts.vector)
        self._counted = counts.branches


@dataclass(frozen=True)
class _Counts:
    """A vector of counters in the instrumented graph."""

    vector: ir.Value
    branches: list[Branch | None]  # what each element counts; None for the outcome of a comparison


class _Counting:
    """Adds the counting nodes. Each goes at the end of its graph, where all values are in scope."""

    LIMIT = "runaway_limit"

    def __init__(
        self, tested: GraphUnderTest, extracted: ExtractedSubgraph, most_iterations: ir.Value
    ) -> None:
        self._error_budgets, self._extracted, self._most_iterations = (
            tested.error_budgets,
            extracted,
            most_iterations,
        )
        self._serial = itertools.count()

    def within(self, graph: ir.Graph, follows_data: bool) -> _Counts:
        """Instruments a graph and returns its counters. The first counts the runs of the graph itself."""
        parts, nodes = [_Counts(self._constant(graph, [1.0]), [None])], list(graph)
        conditions = [value for value in graph.outputs if value.dtype == ir.DataType.BOOL]
        for node in nodes:
            if _has_bodies(node):
                count = self._of_if if node.op_type == "If" else self._of_loop
                parts += count(graph, node, follows_data or self._is_decided_by_data(node))
                conditions += filter(None, node.inputs[: 1 if node.op_type == "If" else 2])
            elif node.op_type in ("Div", "Mod"):
                self._avoid_division_by_zero(graph, node)
        for comparison in _comparisons_behind(conditions, nodes):
            parts += self._of_comparison(graph, comparison)
        vector = self._add(graph, "Concat", *(part.vector for part in parts), axis=0)
        vector.type = ir.TensorType(ir.DataType.FLOAT)
        return _Counts(vector, [branch for part in parts for branch in part.branches])

    def _of_if(self, graph: ir.Graph, node: ir.Node, follows_data: bool) -> list[_Counts]:
        bodies = [attribute(node, "then_branch"), attribute(node, "else_branch")]
        first, second = (self.within(body, follows_data) for body in bodies)
        for body, own in zip(bodies, (first, second)):
            halves = [
                counts.vector if counts is own else self._constant(body, [0.0] * len(counts.branches))
                for counts in (first, second)
            ]
            body.outputs.append(self._add(body, "Concat", *halves, axis=0))
            body.outputs[-1].type = ir.TensorType(ir.DataType.FLOAT)
        original = self._extracted.original_of(node)
        true, false = (Branch(original, f"the {way} branch", follows_data) for way in ("true", "false"))
        return [_Counts(self._further_output(node), [true, *first.branches[1:], false, *second.branches[1:]])]

    def _of_loop(self, graph: ir.Graph, node: ir.Node, follows_data: bool) -> list[_Counts]:
        (body,) = subgraphs_of(node)
        inner = self.within(body, follows_data)
        body.outputs.append(self._add(body, "Add", inner.vector, self._limit(body, node)))
        body.outputs[-1].type = ir.TensorType(ir.DataType.FLOAT)
        width = len(inner.branches)
        scanned = self._add(graph, "Reshape", self._further_output(node), self._constant(graph, [-1, width]))
        scanned = self._add(graph, "Concat", self._constant(graph, [[0.0] * width]), scanned, axis=0)
        sums = self._add(graph, "CumSum", scanned, self._constant(graph, 0))
        totals = self._add(graph, "Gather", sums, self._constant(graph, -1))

        iterations, one = (
            self._add(graph, "Gather", totals, self._constant(graph, 0)),
            self._constant(graph, 1.0),
        )
        original = self._extracted.original_of(node)
        ways = {
            "Less": Branch(original, "no turn of the loop", follows_data, is_reported=False),
            "Equal": Branch(original, "one turn of the loop", follows_data, is_reported=False),
            "Greater": Branch(original, "several turns of the loop", follows_data),
        }
        parts = [
            self._count(graph, self._add(graph, test, iterations, one), branch)
            for test, branch in ways.items()
        ]
        return [*parts, _Counts(totals, inner.branches)]

    def _limit(self, body: ir.Graph, loop: ir.Node) -> ir.Value:
        """[0.0], but the run fails after too many iterations, or if the loop holds too much data."""
        is_over = self._add(body, "Greater", body.inputs[0], self._most_iterations)
        for start, carried in zip(loop.inputs[2:], body.inputs[2:]):
            if start is not None and isinstance(carried.type, ir.TensorType):
                most = self._add(
                    body, "Mul", self._add(body, "Size", start), self._constant(body, _MOST_GROWTH)
                )
                most = self._add(body, "Add", most, self._constant(body, _MOST_ELEMENTS_CARRIED))
                is_large = self._add(body, "Greater", self._add(body, "Size", carried), most)
                is_over = self._add(body, "Or", is_over, is_large)
        for count, item in self._collections(body):
            elements = self._add(body, "Mul", count, self._add(body, "Size", item))
            is_large = self._add(body, "Greater", elements, self._constant(body, _MOST_ELEMENTS_COLLECTED))
            is_over = self._add(body, "Or", is_over, is_large)
        index = self._add(body, "Cast", is_over, to=ir.DataType.INT64)
        index = self._add(body, "Reshape", index, self._constant(body, [1]))
        return self._add(body, "Gather", self._constant(body, [0.0]), index, name=self.LIMIT)

    def _collections(self, body: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value]]:
        """The length and the last item of each scan output and each carried list."""
        iteration, _, *carried = body.inputs
        yield from ((iteration, item) for item in body.outputs[1 + len(carried) :])
        for items in carried:
            if isinstance(items.type, ir.SequenceType):
                first = self._constant(body, 0)
                filler = self._add(body, "Cast", first, to=items.dtype)  # an empty list has no last item
                filled = self._add(body, "SequenceInsert", items, filler, first)
                last = self._add(body, "SequenceAt", filled, self._constant(body, -1))
                yield self._add(body, "SequenceLength", items), last

    def _of_comparison(self, graph: ir.Graph, node: ir.Node) -> list[_Counts]:
        """Counts a comparison's outcomes, and for Equal also the side on which it misses.

        The side lets a search close in on equality.
        """
        tests = [node.outputs[0]]
        if node.op_type == "Equal":
            sides = (self._add(graph, "Cast", side, to=ir.DataType.FLOAT) for side in node.inputs if side)
            tests.append(self._add(graph, "Less", *sides))
        return [
            self._count(graph, way, None) for test in tests for way in (test, self._add(graph, "Not", test))
        ]

    def _count(self, graph: ir.Graph, flags: ir.Value, branch: Branch | None) -> _Counts:
        total = self._add(graph, "ReduceSum", self._add(graph, "Cast", flags, to=ir.DataType.FLOAT))
        return _Counts(self._add(graph, "Reshape", total, self._constant(graph, [1])), [branch])

    def _avoid_division_by_zero(self, graph: ir.Graph, node: ir.Node) -> None:
        """Replaces an integer divisor of 0 by 1, since the division may end the runtime's process."""
        divisor = node.inputs[1]
        if divisor and divisor.const_value is None and divisor.dtype and divisor.dtype.is_integer():
            last = graph[-1]
            is_zero = self._add(graph, "Not", self._add(graph, "Cast", divisor, to=ir.DataType.BOOL))
            safe = self._add(graph, "Add", divisor, self._add(graph, "Cast", is_zero, to=divisor.dtype))
            added = list(itertools.takewhile(lambda other: other is not last, reversed(graph)))
            graph.remove(added)
            graph.insert_before(node, added[::-1])
            node.replace_input_with(1, safe)

    def _is_decided_by_data(self, node: ir.Node) -> bool:
        original = self._extracted.original_of(node)
        deciding = list(original.inputs[: 1 if node.op_type == "If" else 2])
        if node.op_type == "Loop":
            (body,) = subgraphs_of(original)
            producers = filter(None, (value.producer() for value in sources_of(body.outputs[:1])))
            if any(producer.op_type not in ("Identity", "Constant") for producer in producers):
                return True
        return any(value is not None and self._error_budgets[value].reads_data for value in deciding)

    def _further_output(self, node: ir.Node) -> ir.Value:
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = f"count{next(self._serial)}"
        return node.outputs[-1]

    def _constant(self, graph: ir.Graph, content: Any) -> ir.Value:
        array = np.array(content)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return self._add(graph, "Constant", value=ir.tensor(array))

    def _add(
        self, graph: ir.Graph, op: str, *inputs: ir.Value, name: str = "", **attributes: Any
    ) -> ir.Value:
        serial = next(self._serial)
        result = ir.Value(name=f"count{serial}")
        graph.append(ir.node(op, inputs, attributes, outputs=[result], name=f"{name or 'counter'}{serial}"))
        return result


def _has_bodies(node: ir.Node) -> bool:
    return not node.domain and node.op_type in ("If", "Loop")


def _comparisons_behind(conditions: list[ir.Value], nodes: list[ir.Node]) -> list[ir.Node]:
    """The comparisons among `nodes` whose results the conditions combine by logic alone."""
    reached: set[ir.Node] = set()
    waiting = list(conditions)
    while waiting:
        node = waiting.pop().producer()
        if node is not None and node not in reached:
            reached.add(node)
            waiting += filter(None, node.inputs if node.op_type in _LOGIC else ())
    return [node for node in nodes if node in reached and node.op_type in _COMPARISONS]
