"""Rounds weights to int8 by channel, for kernels that multiply them by uint8 activations.

Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, and saturates. The usual cure is
to drop a bit of every weight. It is enough that each pair of weights sums to at most 128, since
255 * 128 < 2 ** 15: then no input can saturate, and every CPU gives the same result.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fx2onnx.passes.quantization.rounding import Inputs, Moments, round_in_order
from fx2onnx.passes.quantization.scheme import Format

INTEGERS, WEIGHTS = "int8", "int8 weights"  # the formats: with integer kernels, and with float ones
MOST_TERMS = (2**31 - 2**29) // (255 * 64)  # of a sum, so that it fits int32 beside its bias
LARGEST_BIAS = 2**29 - 2**8

_LARGEST, _LARGEST_PAIR = 127, 128
_MOST_CORRELATION = 0.9
_WORK_PER_ELEMENT = 40  # of converting an activation to and from floats, in multiply-adds


@dataclass(frozen=True)
class IntegerWeight:
    """A weight as `codes * steps`, for inputs divided by channel. Errors are relative and squared."""

    codes: Callable[[], Tensor]  # int8, in the layout that its operator takes
    steps: Tensor  # of each output
    weight_error: float
    activation_error: float
    work: float  # on all calibration calls, in multiply-adds

    def formats(self, float_bytes: int, all_work: float, *, has_kernel: bool) -> list[Format]:
        """The layer with integer kernels if it can have them, and then with only its weight in int8."""
        size = float_bytes // 4 + 4 * len(self.steps)
        formats = (
            [Format(INTEGERS, size, (self.weight_error + self.activation_error) ** 0.5)] if has_kernel else []
        )
        return [
            *formats,
            Format(WEIGHTS, size, self.weight_error**0.5, self.work / all_work if has_kernel else 0),
        ]


def work_of(multiply_adds: int, elements: int) -> float:
    """About the time of a layer that reads and writes so many elements, in multiply-adds."""
    return multiply_adds + _WORK_PER_ELEMENT * elements


def finest_steps(weight: Tensor, *, is_paired: bool = True) -> Tensor:
    """For each output of a weight [taps, inputs, outputs], the least step at which nothing is clipped."""
    steps = weight.abs().amax((0, 1)) / _LARGEST
    if is_paired and weight.shape[1] % 2:  # runtimes differ in what they pair the last input with
        steps *= 2 * _LARGEST / _LARGEST_PAIR
    elif is_paired:
        steps = steps.maximum((weight[:, ::2] + weight[:, 1::2]).abs().amax((0, 1)) / _LARGEST_PAIR)
    return steps.clamp(min=2.0**-60)


def neighbouring_taps(kernel: Sequence[int], dilations: Sequence[int], correlation: float) -> Inputs:
    """The taps of a kernel as inputs, whose correlation falls off with their distance."""
    base = min(max(correlation, 0.0), _MOST_CORRELATION)
    axes = (torch.arange(size) * dilation for size, dilation in zip(kernel, dilations))
    moments = functools.reduce(torch.kron, (base ** (x[:, None] - x).abs().float() for x in axes))
    return Inputs(Moments(moments, sys.maxsize))


def round_levels(
    levels: Tensor, inputs: Inputs | None, taps: Inputs | None = None, *, is_paired: bool = True
) -> Tensor:
    """The levels [taps, inputs, outputs] as int8, with each error made up for by those rounded later.

    The second moments of a convolution's patches are taken to be the Kronecker product of those of its taps
    and its channels. That needs far fewer samples and far less work than the patches themselves.
    """
    codes = torch.zeros_like(levels)
    order = torch.arange(len(levels)) if taps is None else taps.order
    for position, tap in enumerate(order):
        wanted, earlier = levels[tap], order[:position]
        if taps is not None and position:
            wanted = wanted + torch.tensordot(
                taps.feedback[position, :position], levels[earlier] - codes[earlier], 1
            )
        codes[tap] = _round_tap(wanted, inputs, is_paired)
    return codes.to(torch.int8)


def relative_errors(
    weight: Tensor, steps: Tensor, noise: Tensor, energy: Tensor, inputs: Inputs | None, taps: Inputs | None
) -> tuple[float, float]:
    """The expected squared errors of the result, as shares of it: from the steps, and from the inputs' noise.

    `noise` and `energy` are mean squares that broadcast against the weight [taps, inputs, outputs].
    """
    squares = weight.square().sum(0)
    signal = float((squares * energy).sum()) or 1.0
    left = [1.0 if x is None else float(x.costs.mean()) for x in (inputs, taps)]
    rounding = float((energy * steps.square() / 12).sum()) * len(weight) * left[0] * left[1]
    return rounding / signal, float((squares * noise).sum()) / signal


def _round_tap(levels: Tensor, inputs: Inputs | None, is_paired: bool) -> Tensor:
    count = len(levels)
    limit = _LARGEST_PAIR // 2 if is_paired and count % 2 else _LARGEST
    has_pairs = is_paired and count % 2 == 0
    if inputs is None:
        codes = levels.round().clamp_(-limit, limit)
        if has_pairs:
            codes[1::2].clamp_(-_LARGEST_PAIR - codes[::2], _LARGEST_PAIR - codes[::2])
        return codes
    ordered = levels[inputs.order]
    codes = torch.zeros_like(ordered)
    q, order = codes.numpy(), inputs.order.numpy()

    def round_input(j: int, row: np.ndarray) -> np.ndarray:
        np.minimum(np.maximum(np.rint(row, out=row), -limit, out=row), limit, out=row)
        if has_pairs:  # a partner that is still to be rounded is 0
            partner = q[order[j] ^ 1]
            np.minimum(np.maximum(row + partner, -_LARGEST_PAIR), _LARGEST_PAIR, out=row)
            row -= partner
        q[order[j]] = row
        return row

    round_in_order(ordered, inputs, round_input)
    return codes
