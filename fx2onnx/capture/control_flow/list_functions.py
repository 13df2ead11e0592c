"""Torch's functions that make one tensor of a list, for lists whose length varies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.control_flow.lists import TracedList


def _cat(items: TracedList, dim: int = 0, axis: int = 0) -> Tensor:
    return items.joined(dim or axis, stack=False)


def _stack(items: TracedList, dim: int = 0, axis: int = 0) -> Tensor:
    return items.joined(dim or axis, stack=True)


def _vstack(items: TracedList) -> Tensor:
    rank = len(items.typed.shape)
    joined = items.joined(0, stack=rank < 2)
    return joined if rank else joined.unsqueeze(1)


def _hstack(items: TracedList) -> Tensor:
    rank = len(items.typed.shape)
    return items.joined(int(rank > 1), stack=not rank)


def _pad_sequence(items: TracedList, batch_first: bool, padding_value: float, side: str = "right") -> Tensor:
    lengths, padded = TracedList.of(items.tracer, []), TracedList.of(items.tracer, [])
    lengths.append_each(items.length(), lambda index: items.at(index).shape[0])
    longest: Any = torch.sym_max(lengths.as_tensor().amax().item(), 0)

    def padded_at(index: Any) -> Tensor:
        item = items.at(index)
        filler = item.new_full([longest - item.shape[0], *item.shape[1:]], padding_value)
        return torch.cat([item, filler] if side == "right" else [filler, item]).narrow(0, 0, longest)

    padded.append_each(items.length(), padded_at)
    return padded.joined(0 if batch_first else 1, stack=True)


JOINS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _cat),
    **dict.fromkeys((torch.vstack, torch.row_stack), _vstack),
    torch.stack: _stack,
    torch.hstack: _hstack,
    torch._C._nn.pad_sequence: _pad_sequence,
}
