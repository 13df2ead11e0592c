"""LSTM, GRU and RNN as ONNX's own operators, on padded or packed sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fx2onnx.builder import Builder, DType, Type, Value
from fx2onnx.lowering.attention import dropped
from fx2onnx.lowering.packing import lengths_of, packed, padded
from fx2onnx.lowering.registry import lowers

aten = torch.ops.aten


@dataclass(frozen=True)
class _Cell:
    op_type: str
    gates: tuple[int, ...]  # PyTorch's gates, in ONNX's order
    activation: str | None = None


class _Weights(NamedTuple):
    """The weights of one direction of one layer."""

    input: Value
    hidden: Value
    biases: Sequence[Value]
    projection: Value | None


def _directions(parameters: Sequence[Value], count: int, has_biases: bool) -> list[_Weights]:
    each, known = len(parameters) // count, 4 if has_biases else 2
    groups = [parameters[start : start + each] for start in range(0, len(parameters), each)]
    return [_Weights(p[0], p[1], p[2:known], p[known] if each > known else None) for p in groups]


def _layer(
    g: Builder,
    cell: _Cell,
    x: Value,
    lengths: Value | None,
    states: Sequence[Value],
    weights: Sequence[_Weights],
) -> tuple[Value, ...]:
    """The outputs as [time, batch, features], then the last states."""
    count, batch, width = len(weights), x.dims[1], states[0].dims[2]

    def reordered(*parameters: Value) -> Value:
        return g.concat([g.narrow(p, 0, gate * width, width) for p in parameters for gate in cell.gates], 0)

    attributes: dict[str, Any] = {"linear_before_reset": 1} if cell.op_type == "GRU" else {}
    if cell.activation:
        attributes["activations"] = [cell.activation] * count
    y, *last = g.op(
        cell.op_type,
        x,
        g.stack([reordered(w.input) for w in weights], 0),
        g.stack([reordered(w.hidden) for w in weights], 0),
        g.stack([reordered(*w.biases) for w in weights], 0) if weights[0].biases else None,
        lengths and g.cast(lengths, DType.INT32),
        *states,
        hidden_size=width,
        direction="bidirectional" if count == 2 else None,
        outputs=[Type(x.dtype, (x.dims[0], count, batch, width)), *(state.typed for state in states)],
        **attributes,
    )
    if count == 1:
        return g.squeeze(y, 1), *last
    return g.reshape(g.transpose(y, 1, 2), [x.dims[0], batch, count * width]), *last


def _projected_direction(
    g: Builder, x: Value, lengths: Value | None, states: Sequence[Value], weights: _Weights, backwards: bool
) -> tuple[Value, ...]:
    steps, width = x.dims[0], states[1].dims[1]
    drive = x @ g.transpose(weights.input)
    if weights.biases:
        drive = drive + (weights.biases[0] + weights.biases[1])

    def step(index: Value, hidden: Value, memory: Value) -> list[Value]:
        time = (steps - 1) - index if backwards else index
        gates = g.Gemm(hidden, weights.hidden, g.Gather(drive, time), transB=1)
        admit, keep, candidate, emit = (g.narrow(gates, 1, gate * width, width) for gate in range(4))
        new_memory = g.Sigmoid(keep) * memory + g.Sigmoid(admit) * g.Tanh(candidate)
        new_hidden = g.Gemm(g.Sigmoid(emit) * g.Tanh(new_memory), weights.projection, transB=1)
        if lengths is not None:
            running = g.unsqueeze(lengths > time, 1)
            new_hidden, new_memory = (
                g.Where(running, new_hidden, hidden),
                g.Where(running, new_memory, memory),
            )
        return [new_hidden, new_memory, new_hidden]

    *last, y = g.loop(steps, states, step)
    return g.Gather(y, g.arange(steps - 1, -1, -1)) if backwards else y, *last


def _projected_layer(
    g: Builder, x: Value, lengths: Value | None, states: Sequence[Value], weights: Sequence[_Weights]
) -> tuple[Value, ...]:
    """ONNX's LSTM has no projection, so this one is a Loop."""
    results = [
        _projected_direction(g, x, lengths, [g.Gather(state, index) for state in states], own, bool(index))
        for index, own in enumerate(weights)
    ]
    outputs, *last = zip(*results)
    return g.concat(outputs, 2), *(g.stack(state, 0) for state in last)


def _network(
    g: Builder,
    cell: _Cell,
    x: Value,
    lengths: Value | None,
    initial: Value | Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Value, ...]:
    count = 2 if bidirectional else 1
    weights = _directions(parameters, layers * count, has_biases)
    finals = []
    for first in range(0, layers * count, count):
        x = dropped(g, x, dropout) if first and training else x
        states = [
            g.narrow(s, 0, first, count) for s in ([initial] if isinstance(initial, Value) else initial)
        ]
        own = weights[first : first + count]
        if own[0].projection is None:
            x, *last = _layer(g, cell, x, lengths, states, own)
        else:
            x, *last = _projected_layer(g, x, lengths, states, own)
        finals.append(last)
    return x, *(g.concat(state, 0) for state in zip(*finals))


def _lower(operator: Any, cell: _Cell) -> None:
    @lowers(operator.input)
    def on_padded(g: Builder, x: Value, *arguments: Any) -> tuple[Value, ...]:
        *settings, batch_first = arguments
        y, *last = _network(g, cell, g.transpose(x, 0, 1) if batch_first else x, None, *settings)
        return g.transpose(y, 0, 1) if batch_first else y, *last

    @lowers(operator.data)
    def on_packed(g: Builder, data: Value, batch_sizes: Value, *settings: Any) -> tuple[Value, ...]:
        y, *last = _network(g, cell, padded(g, data, batch_sizes), lengths_of(g, batch_sizes), *settings)
        return packed(g, y, batch_sizes), *last


_lower(aten.lstm, _Cell("LSTM", (0, 3, 1, 2)))
_lower(aten.gru, _Cell("GRU", (1, 0, 2)))
_lower(aten.rnn_tanh, _Cell("RNN", (0,), "Tanh"))
_lower(aten.rnn_relu, _Cell("RNN", (0,), "Relu"))
