"""Expansions of what a runtime's LSTM, GRU and RNN lack."""

from typing import Any

import numpy as np
import onnx_ir as ir

from fx2onnx.builder import Builder, DType, Type, Value, inputs_of, outputs_of
from fx2onnx.core.onnx_graph import attribute, attributes_of
from fx2onnx.passes.expansions.table import expands
from fx2onnx.passes.rewriter.matching import is_used, operand

_BIASES, _LENGTHS, _INITIAL, _PEEPHOLES = 3, 4, 5, 7  # among the inputs
_SATURATING = 3e4  # its sigmoid is exactly 1, and float16 holds it
_PLAIN_ATTRIBUTES = frozenset(("activations", "direction", "hidden_size", "linear_before_reset"))


@expands("GRU", "LSTM", "RNN", feature="lengths", when=lambda node: operand(node, _LENGTHS))
def run_over_padding(g: Builder, node: ir.Node) -> list[Value | None] | None:
    """Runs forwards over whole rows, and masks the result. The other direction gets each row reversed."""
    if not _is_plain(node) or (node.op_type == "LSTM" and "activations" in node.attributes):
        return None
    inputs, keeps_cell = inputs_of(node), any(map(is_used, outputs_of(node)[2:]))
    (steps, batch, _), (count, _, width) = inputs[0].dims, inputs[2].dims
    lengths, time = g.cast(inputs[_LENGTHS], DType.INT64), g.unsqueeze(g.arange(0, steps), 1)
    mirrored = g.Where(time < lengths, lengths - 1 - time, time)
    is_running = g.unsqueeze(time < lengths, 2)

    def at(rows: Value, times: Value) -> Value:
        return g.GatherElements(rows, g.expand(g.unsqueeze(times, 2), [times.dims[0], *rows.dims[1:]]))

    def direction(index: int) -> list[Value]:
        own: list[Any] = [
            x and g.narrow(x, 0, index, 1) for x in (*inputs[1:_LENGTHS], None, *inputs[_INITIAL:])
        ]
        x = g.Where(is_running, at(inputs[0], mirrored) if index else inputs[0], 0)
        if keeps_cell:  # one more feature shuts the input gate on padding, and opens the forget gate
            gates = np.repeat([-_SATURATING, 0, _SATURATING, 0], int(width)).reshape(1, -1, 1)
            x = g.concat([x, g.cast(~is_running, x.dtype)], 2)
            own[0] = g.concat([own[0], g.constant(gates, x.dtype)], 2)
        settings = attributes_of(node) | {"direction": None}
        settings["activations"] = attribute(node, "activations", [])[index : index + 1] or None
        types = [Type(x.dtype, (steps, 1, batch, width)), *[Type(x.dtype, (1, batch, width))] * 2]
        y, _, *cell = g.op(node.op_type, x, *own, outputs=types[: 2 + keeps_cell], **settings)
        y = g.Where(is_running, g.squeeze(y, 1), 0)
        last = at(y, g.unsqueeze(g.Max(lengths - 1, 0), 0))
        return [g.unsqueeze(at(y, mirrored) if index else y, 1), last, *cell]

    states, *lasts = zip(*map(direction, range(int(count))))
    return [g.concat(states, 1), *(g.concat(last, 0) for last in lasts), None][: len(node.outputs)]


@expands("RNN", feature="relu", when=lambda node: "Relu" in attribute(node, "activations", ()))
def loop_over_time(g: Builder, node: ir.Node) -> list[Value] | None:
    """A Loop for each direction."""
    x, weights, recurrent = inputs_of(node)[:3]
    biases, initial, width = operand(node, _BIASES), operand(node, _INITIAL), recurrent.dims[-1]
    if initial is None or not _is_plain(node) or set(attribute(node, "activations")) != {"Relu"}:
        return None

    def direction(index: int) -> tuple[Value, Value]:
        def in_order(steps: Value) -> Value:
            return g.Gather(steps, x.dims[0] - 1 - g.arange(0, x.dims[0])) if index else steps

        drive = in_order(x) @ g.transpose(g.Gather(weights, index))
        if biases is not None:
            both = g.Gather(biases, index)
            drive = drive + (g.slice(both, 0, 0, width) + g.slice(both, 0, width))
        feedback = g.transpose(g.Gather(recurrent, index))
        last, states = g.loop(
            x.dims[0],
            [g.Gather(initial, index)],
            lambda t, h: [g.Relu(g.Gather(drive, t) + h @ feedback)] * 2,
        )
        return in_order(states), last

    states, lasts = zip(*map(direction, range(int(weights.dims[0]))))
    return [g.stack(states, 1), g.stack(lasts, 0)][: len(node.outputs)]


def _is_plain(node: ir.Node) -> bool:
    """Whether the node is as PyTorch's layers are lowered."""
    is_forwards_first = attribute(node, "direction") != "reverse"
    return is_forwards_first and node.attributes.keys() <= _PLAIN_ATTRIBUTES and not operand(node, _PEEPHOLES)
