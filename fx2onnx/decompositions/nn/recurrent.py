"""Recurrent layers and packed sequences. Torch's meta functions for them unroll the sequence, or read it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from fx2onnx.capture.function_mode import overrides
from fx2onnx.capture.shapes.meta_registry import data_dependent_size, register_meta
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.capture.tracer.tracer import Tracer, active_tracer

aten = torch.ops.aten
_NETWORKS = (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)


def _results(x: Tensor, initial: Tensor | Sequence[Tensor], bidirectional: bool) -> tuple[Tensor, ...]:
    states = [initial] if isinstance(initial, Tensor) else initial
    features = states[0].shape[2] * (2 if bidirectional else 1)
    return x.new_empty([*x.shape[:-1], features]), *(state.new_empty(state.shape) for state in states)


@register_meta(*(network.input for network in _NETWORKS))
def _on_padded(x: Tensor, initial: Any, *settings: Any) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = settings
    y, *last = _results(x.transpose(0, 1) if batch_first else x, initial, bidirectional)
    return y.transpose(0, 1) if batch_first else y, *last


@register_meta(*(network.data for network in _NETWORKS))
def _on_packed(data: Tensor, batch_sizes: Tensor, initial: Any, *settings: Any) -> tuple[Tensor, ...]:
    return _results(data, initial, bidirectional=settings[-1])


@register_meta(aten._pack_padded_sequence)
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    torch._check(lengths.shape[0] == x.shape[0 if batch_first else 1], lambda: "each sequence needs a length")
    return x.new_empty([data_dependent_size(x), *x.shape[2:]]), lengths.new_empty([data_dependent_size(x)])


@register_meta(aten._pad_packed_sequence)
def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Any, total: Any
) -> tuple[Tensor, Tensor]:
    steps = batch_sizes.shape[0] if isinstance(total, int) and total <= 0 else total
    batch = data_dependent_size(data)
    padded = data.new_empty([steps, batch, *data.shape[1:]])
    return padded.transpose(0, 1) if batch_first else padded, batch_sizes.new_empty([batch])


def _with_known_batch(tracer: Tracer, x: Tensor, axis: int, batch_sizes: Tensor) -> Tensor:
    """x narrowed to the batch size, if the model did the packing. Torch reads that from the data."""
    node = tracer.argument(batch_sizes)
    if node.target is not operator.getitem or node.args[0].target is not aten._pack_padded_sequence.default:
        return x
    lengths = node.args[0].args[1]
    return x.narrow(axis, 0, tracer.shape_env.wrap(lengths.meta["type"].shape[0]))


@overrides(torch._pad_packed_sequence)
def _pad_packed(tracer: Tracer, data: Tensor, batch_sizes: Tensor, batch_first: bool, *rest: Any) -> Any:
    """Records the operator directly, since torch would specialize its `int` total length."""
    tracer.cut_gradients(data)
    x, lengths = tracer.record(aten._pad_packed_sequence.default, (data, batch_sizes, batch_first, *rest), {})
    return (
        _with_known_batch(tracer, x, 0 if batch_first else 1, batch_sizes),
        _with_known_batch(tracer, lengths, 0, batch_sizes),
    )


def _register_packed(op: OpOverload) -> None:
    @register_decomposition(op)
    def network(data: Tensor, batch_sizes: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        tracer = active_tracer()
        y, *last = tracer.record(op, (data, batch_sizes, *arguments), {})
        return y, *(_with_known_batch(tracer, state, 1, batch_sizes) for state in last)


for _network in _NETWORKS:
    _register_packed(_network.data)
