"""The connectionist temporal classification loss, as a loop over time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fx2onnx.capture.tracer.python_data import tensor_of
from fx2onnx.capture.tracer.registry import register_decomposition
from fx2onnx.decompositions.nn.losses import MEAN, NONE
from fx2onnx.decompositions.tensor.iteration import iterate

aten = torch.ops.aten
Lengths = Tensor | Sequence[Any]


def _vector(lengths: Lengths) -> Tensor:
    return (lengths if isinstance(lengths, Tensor) else tensor_of(list(lengths))).flatten().long()


def _states(targets: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """For each sequence, its labels with blanks before, between and after them."""
    if targets.ndim == 1:
        width, starts = lengths.amax().item(), lengths.cumsum(0) - lengths
        torch._check(width >= 0)
    else:
        width, starts = targets.shape[1], torch.arange(targets.shape[0]) * targets.shape[1]
    states = torch.arange(2 * width + 1)
    is_label = (states % 2 == 1) & (states < 2 * lengths[:, None])
    labels = F.pad(targets.flatten().long(), [1, 0], value=blank)
    return labels[torch.where(is_label, starts[:, None] + states // 2 + 1, 0)]


def _earlier(x: Tensor, by: int, fill: float) -> Tensor:
    return F.pad(x, [by, 0], value=fill).narrow(1, 0, x.shape[1])


@register_decomposition(aten.ctc_loss)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    frames = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    durations, lengths = _vector(input_lengths)[:, None], _vector(target_lengths)
    states = _states(targets, lengths, blank)
    may_skip, places = states != _earlier(states, 2, blank), torch.arange(states.shape[1])

    def advance(time: Any, paths: Tensor) -> tuple[Tensor]:
        skipping = torch.where(may_skip, _earlier(paths, 2, -math.inf), -math.inf)
        arriving = torch.stack([paths, _earlier(paths, 1, -math.inf), skipping]).logsumexp(0)
        return (torch.where(durations > time, arriving + frames.select(0, time).gather(1, states), paths),)

    start = torch.where(places == 0, 0, -math.inf).to(frames.dtype).expand(states.shape)
    (paths,) = iterate(frames.shape[0], advance, start)
    last = 2 * lengths[:, None]
    losses = -torch.where((places == last) | (places == last - 1), paths, -math.inf).logsumexp(1)
    if zero_infinity:
        losses = torch.where(losses == math.inf, 0, losses)
    if reduction == NONE:
        return losses if log_probs.ndim == 3 else losses.select(0, 0)
    return (losses / lengths.clamp(min=1)).mean() if reduction == MEAN else losses.sum()
