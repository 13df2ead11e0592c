"""Runs a graph a few layers at a time, over all calls, so that only those layers' weights are in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from fx2onnx.core.errors import InputError, Problem, UnsupportedError, brief
from fx2onnx.pipeline.quantization.calls import StoredCall
from fx2onnx.pipeline.quantization.spool import Spool, Stored
from fx2onnx.runtime.probe import Probe, RunFailure, nodes_between, read_from_outside

_MOST_BYTES = 16 << 20  # of the weights of a segment that has several layers
_MOST_RESULTS = 16  # since each is on disk once for each call


@dataclass
class _Segment:
    reads: dict[ir.Value, None] = field(default_factory=dict)  # inputs, and earlier segments' results
    gives: dict[ir.Value, None] = field(default_factory=dict)  # what is wanted, or read by later ones
    bytes: int = 0


class SegmentedRun:
    """One run of a graph on several calls, for the `wanted` values. What passes between segments is on disk.

    Calls that share the stored inputs of a segment share its work too.
    """

    def __init__(self, model: ir.Model, calls: Sequence[StoredCall], wanted: Sequence[ir.Value]) -> None:
        self._model, self._calls, self._wanted = model, calls, dict.fromkeys(wanted)
        self._known = [dict(zip(model.graph.inputs, call.inputs)) for call in calls]
        self._segments = _cut(model.graph, self._wanted)
        self._last_reader = {value: segment for segment in self._segments for value in segment.reads}

    def by_value(self) -> Iterator[tuple[ir.Value, list[Stored]]]:
        """Each wanted value as soon as it is computed, with its content in each call."""
        for segment in self._segments:
            self._advance(segment)
            for value in segment.gives:
                if value in self._wanted:
                    yield value, [known[value] for known in self._known]
            self._forget(segment, keeps_wanted=False)

    def by_call(self, advance: Callable[[int, int], None]) -> Iterator[list[Any]]:
        """The wanted values of each call. `advance` is told how many segments are done, of how many."""
        *earlier, last = self._segments
        for done, segment in enumerate(earlier, 1):
            self._advance(segment)
            self._forget(segment, keeps_wanted=True)
            advance(done, len(self._segments))
        with closing(self._open(last)) as probe:
            for call, known in zip(self._calls, self._known):
                results = _run(probe, last, call, known)
                yield [results[value] if value in results else known[value]() for value in self._wanted]

    def _advance(self, segment: _Segment) -> None:
        spool, done = Spool(), dict[tuple[Stored, ...], dict[ir.Value, Stored]]()
        with closing(self._open(segment)) as probe:
            for call, known in zip(self._calls, self._known):
                if (inputs := tuple(known[value] for value in segment.reads)) not in done:
                    done[inputs] = {x: spool.put(y) for x, y in _run(probe, segment, call, known).items()}
                known |= done[inputs]

    def _forget(self, segment: _Segment, keeps_wanted: bool) -> None:
        for value in (*segment.reads, *segment.gives):
            if self._last_reader.get(value, segment) is segment and not (
                keeps_wanted and value in self._wanted
            ):
                for known in self._known:
                    known.pop(value, None)

    def _open(self, segment: _Segment) -> Probe:
        first = {value: self._known[0][value]() for value in segment.reads}
        try:
            return Probe(self._model, first, list(segment.gives), optimize=True)
        except RunFailure as failure:
            raise cannot_load(failure) from None


def cannot_load(error: Exception) -> UnsupportedError:
    """The error for a graph that has to be run and that the runtime refuses."""
    what = f"Quantization runs the graph in ONNX Runtime, which cannot load it: {brief(error)}"
    return UnsupportedError.of(Problem(what, None, "Leave `calibration` out, and pass verify=False."))


def cannot_run(call: StoredCall, error: Exception) -> InputError:
    """The error for a call on which the graph fails."""
    what = f"The graph fails on {call.description}: {brief(error)}"
    return InputError.of(
        Problem(what, None, "Give calls that the model runs on, with sizes that fit together.")
    )


def _run(probe: Probe, segment: _Segment, call: StoredCall, known: dict[ir.Value, Stored]) -> dict[Any, Any]:
    try:
        return probe.run({value: known[value]() for value in segment.reads})
    except RunFailure as failure:
        raise cannot_run(call, failure) from None


def _cut(graph: ir.Graph, wanted: dict[ir.Value, None]) -> list[_Segment]:
    """The segments, in order. What is computed from constants alone is computed in each that reads it."""
    needed, segments = nodes_between((), list(wanted)), [_Segment()]
    made_in: dict[ir.Value, _Segment | None] = dict.fromkeys(graph.inputs)
    constant_bytes: dict[ir.Value, int] = {}
    for node in filter(needed.__contains__, graph):
        read = dict.fromkeys(read_from_outside(node))
        weights = sum(
            constant_bytes.get(x, 0) if x.const_value is None else x.const_value.nbytes for x in read
        )
        if made_in.keys().isdisjoint(read):
            constant_bytes |= dict.fromkeys(node.outputs, weights)
            continue
        segment = segments[-1]
        is_full = segment.bytes and weights and segment.bytes + weights > _MOST_BYTES
        if is_full or len(segment.gives) >= _MOST_RESULTS:
            segments.append(segment := _Segment())
        segment.bytes += weights
        for value in read:
            if (maker := made_in.get(value, segment)) is not segment:
                segment.reads[value] = None
                if maker is not None:
                    maker.gives[value] = None
        made_in |= dict.fromkeys(node.outputs, segment)
        segment.gives |= dict.fromkeys(value for value in node.outputs if value in wanted)
    rest = [value for value in wanted if made_in.get(value) is None]  # inputs and constants
    segments[-1].reads |= dict.fromkeys(value for value in rest if value in made_in)
    segments[-1].gives |= dict.fromkeys(rest)
    return segments
