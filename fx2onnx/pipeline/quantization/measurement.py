"""Measures quantized graphs against the float graph: error, latency, and what each layer does alone."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, outputs_of
from fx2onnx.core.errors import ExportError, InputError
from fx2onnx.passes.quantization.layers import Layer
from fx2onnx.passes.quantization.scheme import Scheme
from fx2onnx.passes.rewriter.driver import emit_like, emitting_before, replace_node
from fx2onnx.pipeline.quantization import progress
from fx2onnx.pipeline.quantization.activations import legalized
from fx2onnx.pipeline.quantization.calls import StoredCall
from fx2onnx.pipeline.quantization.metrics import KL_DIVERGENCE, Metric
from fx2onnx.pipeline.quantization.segments import SegmentedRun, cannot_load, cannot_run
from fx2onnx.pipeline.quantization.spool import Spool, Stored
from fx2onnx.runtime.session import Session, start_session
from fx2onnx.runtime.stopwatch import Stopwatch
from fx2onnx.serialization.samples import spread

_MOST_TIMED_RUNS, _SECONDS_OF_TIMING = 9, 1.0
_MOST_BYTES_OF_A_SMALL_GRAPH = 4 << 20
# Each layer takes a run of its own, so these runs are few and short.
_MOST_CALLS_PER_LAYER, _WEIGHT_BYTES_READ, _TOKENS_PER_LAYER = 8, 1 << 34, 64


class Measured(NamedTuple):
    """A graph's error, and the milliseconds of one call if it could be run whole."""

    error: float
    milliseconds: float | None


class Judge:
    """Compares graphs with the float graph on some calls. Its results are computed once and kept on disk.

    With `in_segments`, no graph is loaded whole, and none is timed.
    """

    def __init__(self, reference: ir.Model, calls: Sequence[StoredCall], *, in_segments: bool) -> None:
        self.metric = Metric.of(reference.graph)
        self._reference, self._calls, self.in_segments = reference, calls, in_segments
        weights = (value.const_value for value in reference.graph.initializers.values())
        # Threads that sleep between operators would add to the latency. A small graph hardly uses them.
        self._spins = (
            sum(weight.nbytes for weight in weights if weight is not None) > _MOST_BYTES_OF_A_SMALL_GRAPH
        )

    @property
    def float_milliseconds(self) -> float | None:
        """The latency of the float graph."""
        return self._expected[1]

    @cached_property
    def times_one_token(self) -> bool:
        """Whether what is timed is one token of a language model, and not a whole call."""
        has_cache = any(value.name and "past" in value.name for value in self._reference.graph.inputs)
        return has_cache and self._shortened(self._calls[0], 1) is not self._calls[0]

    def measure(self, model: ir.Model) -> Measured:
        """The error and the latency of a graph with the float graph's inputs and outputs."""
        expected, latency = self._expected[0], list[float]()
        pairs = ((got, expected[index]()) for index, got in enumerate(self._outputs(model, latency)))
        return Measured(self.metric.error(pairs), next(iter(latency), None))

    def error_of(self, run: Callable[[list[Any]], Sequence[Any]]) -> float:
        """The error of a graph that `run` runs elsewhere, from its inputs in order to its outputs."""
        results = (run([read() for read in call.inputs]) for call in self._calls)
        counted = ([outputs[index] for index in self.metric.outputs] for outputs in results)
        return self.metric.error(zip(counted, (read() for read in self._expected[0])))

    def layer_errors(
        self, g: Builder, scheme: Scheme, formats: Mapping[Layer, str], calls: Sequence[StoredCall]
    ) -> dict[Layer, float]:
        """The error of the outputs if one layer alone has its format, for each of these layers of a draft.

        Each layer gets a switch. Runs that differ in a switch share all the work before it.
        """
        count = _WEIGHT_BYTES_READ // max(1, len(formats) * sum(layer.float_bytes for layer in formats))
        chosen = spread(calls, min(max(count, 1), _MOST_CALLS_PER_LAYER))
        with g.active():
            for layer, name in formats.items():
                _add_switch(g, scheme, layer.refreshed(), name)
        model = legalized(g)
        try:
            return self._switched(
                model, list(formats), [self._shortened(c, _TOKENS_PER_LAYER) for c in chosen]
            )
        except InputError:  # the model does not take shorter calls
            return self._switched(model, list(formats), chosen)

    def _switched(self, model: ir.Model, layers: list[Layer], calls: list[StoredCall]) -> dict[Layer, float]:
        off, on = (Spool().put(torch.tensor(state)) for state in (False, True))
        runs = [
            StoredCall(call.description, [*call.inputs, *(on if other is layer else off for other in layers)])
            for layer in (None, *layers)
            for call in calls
        ]
        progress.begin("Finding the layers that hurt most")
        results = SegmentedRun(model, runs, self._counted(model)).by_call(progress.advance)
        expected = [next(results) for _ in calls]
        return {layer: self.metric.error((next(results), wanted) for wanted in expected) for layer in layers}

    @cached_property
    def _expected(self) -> tuple[list[Stored], float | None]:
        spool, latency = Spool(), list[float]()
        stored = [spool.put(results) for results in self._outputs(self._reference, latency)]
        return stored, next(iter(latency), None)

    def _counted(self, model: ir.Model) -> list[ir.Value]:
        return [model.graph.outputs[index] for index in self.metric.outputs]

    def _outputs(self, model: ir.Model, latency: list[float]) -> Iterator[list[Any]]:
        """The outputs that count, for each call. Then the latency is appended, if the graph runs whole."""
        progress.begin("Measuring the float graph" if model is self._reference else "Measuring the error")
        if self.in_segments:
            yield from SegmentedRun(model, self._calls, self._counted(model)).by_call(progress.advance)
            return
        try:
            session = Session(model, partial(start_session, spins=self._spins))
        except ExportError:
            raise
        except Exception as error:
            raise cannot_load(error) from None
        with closing(session):
            for done, call in enumerate(self._calls, 1):
                results = _run(session, model, call)
                yield [results[index] for index in self.metric.outputs]
                progress.advance(done, len(self._calls))
            first = self._calls[0]
            latency.append(
                _milliseconds(session, model, self._shortened(first, 1) if self.times_one_token else first)
            )

    def _shortened(self, call: StoredCall, tokens: int) -> StoredCall:
        """The start of a language model's call, if that is only tokens and an empty cache. Else the call."""
        inputs = []
        for read, declared in zip(call.inputs, self._reference.graph.inputs):
            x, shape = read(), declared.shape
            if self.metric.name != KL_DIVERGENCE or not isinstance(x, torch.Tensor) or shape is None:
                return call
            if x.numel() and (x.ndim != 2 or x.is_floating_point() or isinstance(shape[1], int)):
                return call
            inputs.append(x[:, :tokens] if x.numel() else x)
        return StoredCall(call.description, [*map(Spool().put, inputs)])


def _feeds(model: ir.Model, call: StoredCall) -> dict[str, Any]:
    return {value.name or "": read() for value, read in zip(model.graph.inputs, call.inputs)}


def _run(session: Session, model: ir.Model, call: StoredCall) -> list[Any]:
    try:
        return session.run(_feeds(model, call))
    except InputError as error:
        raise cannot_run(call, error) from None


def _milliseconds(session: Session, model: ir.Model, call: StoredCall) -> float:
    feeds, seconds = _feeds(model, call), list[float]()
    while len(seconds) < _MOST_TIMED_RUNS and sum(seconds) < _SECONDS_OF_TIMING:
        stopwatch = Stopwatch()
        session.run(feeds)
        seconds.append(stopwatch.seconds)
    return 1000 * statistics.median(seconds)


def _add_switch(g: Builder, scheme: Scheme, layer: Layer, name: str) -> None:
    """Adds an input that chooses between the layer in this format and the layer as it is."""
    switch = g.input(f"%switch{layer.key}", Type(DType.BOOL, ()))

    def narrow(node: ir.Node) -> Any:
        results = scheme.emit(g, layer, node, name)
        return [results] if isinstance(results, Value) else results

    def wide(node: ir.Node) -> Any:
        return emit_like(g, node, *inputs_of(node), outputs=[value.typed for value in outputs_of(node)])

    for node in layer.nodes:
        with emitting_before(g, node):
            replace_node(g, node, g.cond(switch, partial(narrow, node), partial(wide, node)), "switch")
