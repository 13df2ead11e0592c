"""Dynamically quantized recurrent layers.

Torch chooses a scale for the state at each step, which ONNX's LSTM and GRU cannot, so these are loops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.control_flow.structured import Iteration, loop
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import active_tracer
from fx2onnx.decompositions.quantized.layers import linear_dynamic
from fx2onnx.decompositions.quantized.packed import unpacked

aten, quantized = torch.ops.aten, torch.ops.quantized

# From the products with the input and with the hidden state, and the states, to the next states.
Cell = Callable[..., Sequence[Tensor]]


def _lstm(of_input: Tensor, of_hidden: Tensor, hidden: Tensor, memory: Tensor) -> Sequence[Tensor]:
    admit, forget, candidate, emit = (of_input + of_hidden).chunk(4, -1)
    memory = forget.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(of_input: Tensor, of_hidden: Tensor, hidden: Tensor) -> Sequence[Tensor]:
    reset, update, new = zip(of_input.chunk(3, -1), of_hidden.chunk(3, -1))
    candidate = (new[0] + new[1] * torch.add(*reset).sigmoid()).tanh()
    return [(hidden - candidate) * torch.add(*update).sigmoid() + candidate]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda of_input, of_hidden, hidden: [(of_input + of_hidden).tanh()],
    "rnn_relu": lambda of_input, of_hidden, hidden: [(of_input + of_hidden).relu()],
}


def one_step(cell: Cell, x: Tensor, state: Any, for_input: Any, for_hidden: Any, *biases: Tensor) -> Any:
    """The packed parameters hold the biases too."""
    states = [state] if isinstance(state, Tensor) else state
    product = functools.partial(linear_dynamic, reduce_range=True)
    results = cell(product(x, for_input), product(states[0], for_hidden), *states)
    return results[0] if isinstance(state, Tensor) else tuple(results)


def _products(parameters: Any) -> list[Callable[[Tensor], Tensor]]:
    kind, _, _, flags, layers = parameters.__getstate__()[0]
    if kind not in ("quantized_dynamic", "quantized_fp16"):
        active_tracer().abort("A recurrent layer is quantized in an old format.", "Quantize the model again.")
    return [functools.partial(linear_dynamic, packed=layer, reduce_range=any(flags)) for layer in layers]


def _scan(cell: Cell, x: Tensor, states: Sequence[Tensor], parameters: Any) -> tuple[Tensor, list[Tensor]]:
    of_input, of_hidden = unpacked(_products, parameters)
    inputs = of_input(x)  # with one scale for all steps, as in torch

    def step(index: Any, *carried: Tensor) -> Iteration:
        results = cell(inputs.select(0, index), of_hidden(carried[0]), *carried)
        return Iteration(list(results), [results[0]])

    last, (outputs,) = loop(x.shape[0], [state.clone() for state in states], step)
    return outputs, last


def network(
    cell: Cell,
    x: Tensor,
    initial: Any,
    parameters: Sequence[Any],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    bidirectional: bool,
    batch_first: bool,
    **storage: Any,
) -> tuple[Tensor, ...]:
    states, directions = [initial] if isinstance(initial, Tensor) else initial, 1 + bidirectional
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        x = aten.dropout(x, dropout, is_training and layer > 0)
        outputs = []
        for is_reversed, index in enumerate(range(layer * directions, (layer + 1) * directions)):
            own = [state[index] for state in states]
            y, last = _scan(cell, x.flip(0) if is_reversed else x, own, parameters[index])
            outputs.append(y.flip(0) if is_reversed else y)
            finals.append(last)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))


for _name, _cell in _CELLS.items():
    register_decomposition(getattr(quantized, f"quantized_{_name}_cell_dynamic").default)(
        functools.partial(one_step, _cell)
    )
register_decomposition(aten.quantized_lstm.input)(functools.partial(network, _lstm))
register_decomposition(aten.quantized_gru.input)(functools.partial(network, _gru))


@register_decomposition(aten.quantized_lstm.data, aten.quantized_gru.data)
def packed_network(*args: Any, **kwargs: Any) -> None:
    active_tracer().abort(
        "A quantized recurrent layer is given a packed sequence.",
        "Pass it padded, or leave the layer in float.",
    )
