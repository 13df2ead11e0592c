"""Tests each lowering by itself: PyTorch computes a step from the very inputs that the graph gave that step.

So no error carries over from step to step, and what follows a random operator can be checked too.
"""

import operator
from collections import ChainMap
from collections.abc import Container, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from fx2onnx.core.fx_graph import bodies_of
from fx2onnx.core.types import TensorType
from fx2onnx.pipeline.conversion import Conversion
from fx2onnx.runtime.probe import Known, Probe, RunFailure
from fx2onnx.verification.compare.comparison import Tolerance, describe_difference, describe_form, tensors_of
from fx2onnx.verification.compare.replay import Replay, as_input
from fx2onnx.verification.compare.ties import chosen_indices, with_indices
from fx2onnx.verification.compare.variation import PERTURBED_RUNS, perturbed_leaves
from fx2onnx.verification.diagnosis.records import Evidence
from fx2onnx.verification.diagnosis.versions import Version


@dataclass
class WrongStep(Exception):
    """A step's lowering gives another result than PyTorch does from the same inputs."""

    step: fx.Node
    difference: str
    evidence: Evidence


class StepwiseCheck(Replay):
    """A replay that raises `WrongStep` at the first of the `suspects` whose lowering is wrong."""

    def __init__(
        self, conversion: Conversion, lowered: Version[fx.Node], seen: Known, suspects: Container[fx.Node]
    ) -> None:
        super().__init__(conversion)
        self._lowered, self._suspects = lowered, suspects
        self._seen: ChainMap[ir.Value, Any] = ChainMap(dict(seen))
        self._generator = torch.Generator().manual_seed(0)
        self._probes: dict[fx.Graph, Probe] = {}
        self._open_bodies: list[fx.Graph] = []  # those whose steps are being checked too
        self._sessions = ExitStack()

    def close(self) -> None:
        """Frees the sessions of the bodies."""
        self._sessions.close()

    def run_graph(self, graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
        """Runs a graph or a body. The ONNX values seen within it are forgotten afterwards."""
        self._seen = self._seen.new_child()
        try:
            if graph in self._open_bodies:
                self._probe_body(graph, inputs)
            return super().run_graph(graph, inputs)
        finally:
            self._seen = self._seen.parents

    def _probe_body(self, graph: fx.Graph, inputs: Sequence[Any]) -> None:
        """Computes a body's ONNX values for one run, in a session of its own: If and Loop hide them."""
        values = {step: self._lowered.values[step] for step in graph.nodes if step in self._lowered.values}
        for step, given in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            if step in values:
                self._seen[values[step]] = as_input(given, step.meta["type"])
        if wanted := [value for value in values.values() if value not in self._seen]:
            if graph not in self._probes:
                probe = Probe(self._lowered.tested.model, self._seen, wanted)
                self._probes[graph] = self._sessions.enter_context(closing(probe))
            self._seen.update(self._probes[graph].run(self._seen))

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Checks one operator, and returns the graph's result so that the replay continues from it."""
        node = self.node
        if node.target is operator.getitem:
            return self.compute(node, args, kwargs)
        rng_state = torch.get_rng_state()
        result = self.compute(node, args, kwargs)
        is_arbitrary = not torch.equal(rng_state, torch.get_rng_state()) or "empty" in str(node.target)
        seen = {
            index: self._seen[value] for index, value in self._results_of(node).items() if value in self._seen
        }
        if node in self._suspects and (is_arbitrary or self._fault(node, seen, result)):
            self._look_closer(node, args, kwargs, seen, result, is_arbitrary)
        if not isinstance(node.meta["type"], tuple):
            return _as_traced(seen[None], node.meta["type"]) if seen else result
        return [_as_traced(seen[i], node.meta["type"][i]) if i in seen else r for i, r in enumerate(result)]

    def _look_closer(
        self,
        node: fx.Node,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        seen: dict[int | None, Any],
        result: Any,
        is_arbitrary: bool,
    ) -> None:
        """Raises `WrongStep` unless a tie, rounding or randomness explains the difference."""
        perturbed = []
        if bodies := bodies_of(node):
            self._open_bodies += bodies
            with suppress(RunFailure, KeyError):  # a body that cannot be run alone is diagnosed as a whole
                result = self.compute(node, args, kwargs)
            del self._open_bodies[-len(bodies) :]
        elif not is_arbitrary:
            position = 1 if isinstance(node.meta["type"], tuple) else None
            if chosen_indices(node, result) is not None and position in seen:
                same = with_indices(node, args, kwargs, result, seen[position])
                result = result if same is None else same
            with suppress(RuntimeError):  # the operator needs exact inputs, such as a symmetric matrix
                perturbed = [
                    self.compute(node, perturbed_leaves(args, self._generator), kwargs)
                    for _ in range(PERTURBED_RUNS)
                ]
        if fault := self._fault(node, seen, result, perturbed, is_arbitrary):
            raise fault

    def _fault(
        self,
        node: fx.Node,
        seen: dict[int | None, Any],
        result: Any,
        perturbed: Sequence[Any] = (),
        is_arbitrary: bool = False,
    ) -> WrongStep | None:
        for index, actual in seen.items():
            value = self._results_of(node)[index]
            expected, *nearby = (whole if index is None else whole[index] for whole in (result, *perturbed))
            rtol = self._lowered.tested.error_budgets[value].coarsest_tolerance
            if is_arbitrary:
                difference = describe_form(tensors_of(actual), tensors_of(expected), sizes_matter=False)
            else:
                difference = describe_difference(actual, expected, Tolerance(rtol), nearby)
            if difference:
                results = set(self._results_of(node).values())
                known = {v: x for v, x in self._seen.items() if v not in results}
                return WrongStep(
                    node, difference, Evidence(self._lowered.tested.model, known, value, expected, rtol)
                )
        return None

    def _results_of(self, node: fx.Node) -> dict[int | None, ir.Value]:
        """The graph's value for each result that is in use, by its position if there are several."""
        if not isinstance(node.meta["type"], tuple):
            steps: dict[Any, fx.Node] = {None: node}
        else:
            steps = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        return {index: self._lowered.values[s] for index, s in steps.items() if s in self._lowered.values}


def _as_traced(seen: Any, typed: Any) -> Any:
    """A value of the graph, as PyTorch has it."""
    if isinstance(seen, list):
        return [torch.view_as_complex(tensor) if typed.dtype.is_complex else tensor for tensor in seen]
    if not isinstance(typed, TensorType):
        return seen.item()
    return torch.view_as_complex(seen) if typed.dtype.is_complex else seen
