"""Gives a scheme the values that the float graph computes on the calibration calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir
import torch

from fx2onnx.builder import Builder, Type, Value, inputs_of, outputs_of
from fx2onnx.core.onnx_graph import attributes_of, nodes_of, subgraphs_of
from fx2onnx.passes import LEGALIZATIONS
from fx2onnx.passes.quantization.layers import KEY, number_values
from fx2onnx.pipeline.quantization import progress
from fx2onnx.pipeline.quantization.calls import StoredCall
from fx2onnx.pipeline.quantization.segments import SegmentedRun
from fx2onnx.pipeline.quantization.spool import Spool, Stored
from fx2onnx.serialization.samples import spread

T = TypeVar("T")
# Builds the export anew, as far as the quantization pass.
Draft: TypeAlias = Callable[[], Builder]


def legalized(g: Builder) -> ir.Model:
    """A draft's model, made fit to run."""
    with g.active():
        for onnx_pass in LEGALIZATIONS:
            onnx_pass(g)
    return g.model


class GraphCalibrator:
    """The `Calibrator` that runs the graph in ONNX Runtime."""

    def __init__(self, draft: Draft, calls: Sequence[StoredCall]) -> None:
        self._draft, self._calls, self._spool = draft, calls, Spool()

    @property
    def has_data(self) -> bool:
        """Whether there are calibration calls."""
        return bool(self._calls)

    def activations(
        self, values: Sequence[Value], step: str, most_calls: int | None = None
    ) -> Iterator[tuple[Value, Iterable[torch.Tensor]]]:
        """Each value once, with all the tensors that it holds during the calls."""
        distinct = list(dict.fromkeys(values))
        if not distinct or not self._calls:
            yield from ((value, ()) for value in distinct)
            return
        g = self._draft()
        by_key = number_values(g.model.graph)
        _Exposer(g).expose([by_key[KEY.of(value)] for value in distinct])
        model = legalized(g)
        originals = dict(zip(model.graph.outputs, distinct, strict=True))
        results = SegmentedRun(
            model, spread(self._calls, most_calls or len(self._calls)), list(originals)
        ).by_value()
        for output, stored in progress.track(results, len(originals), step):
            yield originals[output], _Tensors(stored)

    def store(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Moves a result out of memory. Returns the function that reads it back."""
        return self._spool.put(tensor)

    def track(self, items: Sequence[T], step: str) -> Iterator[T]:
        """The items, with a progress bar."""
        return progress.track(items, len(items), step)


@dataclass(frozen=True)
class _Tensors:
    calls: Sequence[Stored]

    def __iter__(self) -> Iterator[torch.Tensor]:
        for read in self.calls:
            content = read()
            yield from content if isinstance(content, list) else [content]


class _Exposer:
    """Makes values the graph's outputs. One in a branch or a loop becomes a sequence of all that it held."""

    def __init__(self, g: Builder) -> None:
        self._g = g
        self._owners = {body: node for node in nodes_of(g.model.graph) for body in subgraphs_of(node)}

    def expose(self, values: Sequence[Value]) -> None:
        """Replaces the graph's outputs by these values."""
        g, main = self._g, self._g.model.graph
        main.outputs.clear()
        # Ifs and Loops are replaced below, and their results with them. These stay.
        for tap in [self._tap(value) for value in values]:
            bodies: list[Any] = []
            graph = tap.graph
            while graph is not main:
                bodies.insert(0, graph)
                graph = self._owners[graph].graph  # type: ignore[index]
            if bodies:
                typed = Type(tap.dtype, g.known_dims([None] * tap.rank), "sequence")
                self._point(main, self._owners[bodies[0]])
                tap = self._thread(g.SequenceEmpty(dtype=tap.dtype, outputs=typed), bodies, tap)
            main.outputs.append(tap)

    def _tap(self, value: Value) -> Value:
        graph, producer = value.graph, value.producer()
        assert isinstance(graph, ir.Graph)
        nodes = iter(graph)
        self._point(graph, next(nodes, None))
        tap = self._g.Identity(value, outputs=value.typed)
        if producer is not None:
            graph.remove(tap.producer())
            graph.insert_after(producer, tap.producer())
        return tap

    def _thread(self, sequence: Value, bodies: Sequence[ir.Graph], tap: Value) -> Value:
        """The sequence after the first body's owner has run, with what `tap` held meanwhile appended."""
        g, body, typed = self._g, bodies[0], sequence.typed
        owner = self._owners[body]
        inputs, results, inner = list(inputs_of(owner)), list(outputs_of(owner)), sequence
        is_loop = owner.op_type == "Loop"
        position = len(inputs) - 2 if is_loop else len(results)  # a Loop's carries precede its scan outputs
        if is_loop:
            inputs.append(sequence)
            body.inputs.append(inner := g.new_value(typed))
        self._point(body, None)
        grown = (
            self._thread(inner, bodies[1:], tap)
            if bodies[1:]
            else g.SequenceInsert(inner, tap, outputs=typed)
        )
        for graph in subgraphs_of(owner):
            self._point(graph, None)
            graph.outputs.insert(
                position + is_loop, grown if graph is body else g.Identity(inner, outputs=typed)
            )

        outer, types = owner.graph, [value.typed for value in results]
        assert isinstance(outer, ir.Graph)
        self._point(outer, owner)
        types.insert(position, typed)
        replacements = list(g.op(owner.op_type, *inputs, outputs=types, **attributes_of(owner)))
        self._owners |= dict.fromkeys(subgraphs_of(owner), g.emitted[-1])
        grown = replacements.pop(position)
        ir.convenience.replace_all_uses_with(results, replacements, replace_graph_outputs=True)
        outer.remove(owner, safe=True)
        return grown

    def _point(self, graph: ir.Graph, before: ir.Node | None) -> None:
        self._g.graph, self._g.insert_before = graph, before
