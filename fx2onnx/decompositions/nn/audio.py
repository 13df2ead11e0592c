"""Operators that torchaudio implements in C++."""

from typing import Any

import torch
from torch import Tensor

from fx2onnx.capture.control_flow.structured import Iteration, loop
from fx2onnx.capture.tracer.registry import LIBRARY_DECOMPOSITIONS


def recursive_filter(x: Tensor, coefficients: Tensor, padded: Tensor) -> Tensor:
    """The feedback part of `lfilter`. It writes to `padded`, whose first samples are the earlier outputs.

    The signals are [batch, channel, time], and each channel's coefficients start with the oldest sample's.
    """
    delay = coefficients.shape[1] - 1
    outputs = padded.narrow(2, delay, x.shape[2])
    samples = (x - outputs * coefficients[:, delay:]).permute(2, 0, 1)

    def step(time: Any, recent: Tensor) -> Iteration:
        y = samples[time] - (recent * coefficients[:, :delay]).sum(2)
        return Iteration([torch.cat([recent, y.unsqueeze(2)], 2).narrow(2, 1, delay).clone()], [y])

    _, (filtered,) = loop(x.shape[2], [padded.narrow(2, 0, delay).clone()], step)
    outputs.copy_(filtered.permute(1, 2, 0))
    return padded


LIBRARY_DECOMPOSITIONS["torchaudio::_lfilter_core_loop"] = recursive_filter
