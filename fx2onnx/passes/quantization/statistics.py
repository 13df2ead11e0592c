"""What a value held during calibration, by channel, in a size that does not depend on the number of calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fx2onnx.builder import Value
from fx2onnx.passes.quantization.rounding import Inputs, Moments
from fx2onnx.passes.quantization.scheme import Calibrator

_PEAKS = 4
_SAMPLES_PER_TENSOR, _VECTORS = 512, 256
# A channel that is less dense than this gets headroom. A normal distribution after Relu has 0.32.
_DENSE = 0.5


class Channels(NamedTuple):
    """A value, and its axis of channels: 1 for a convolution, and -1 for a matrix product."""

    value: Value
    axis: int


@dataclass(frozen=True)
class Statistics:
    """The peaks of each channel, and sums over a sample of its elements."""

    tensors: int
    elements: int  # of one channel
    samples: int  # likewise
    highs: Tensor  # [_PEAKS, channels]: the largest maxima of a tensor, largest first, and at least 0
    lows: Tensor  # the same of the negated tensors
    sums: Tensor  # [4, channels]: of x, |x|, x * x and x != 0
    products: Sequence[Callable[[], Tensor]]  # terms of x.T @ x, if that was asked for
    vectors: Sequence[Callable[[], Tensor]]  # likewise, a few of the sampled vectors as columns
    correlation: float  # between neighbours along the last axis

    @property
    def mean(self) -> Tensor:
        """The mean of each channel."""
        return self.sums[0] / self.samples

    @property
    def energy(self) -> Tensor:
        """The mean square of each channel."""
        return self.sums[2] / self.samples

    @property
    def activity(self) -> Tensor:
        """The share of each channel that is not 0, which is the share that rounding changes."""
        return self.sums[3] / self.samples

    @property
    def margin(self) -> float:
        """The factor by which other data may exceed the peaks, which is large if few have been seen."""
        return 1 + max(1 / self.tensors, 6 / self.elements**0.5)

    def inputs(self, factors: Tensor) -> Inputs:
        """What rounding needs of the value, once it is divided by these factors."""
        total = sum((read() for read in self.products), torch.zeros(()))
        return Inputs(Moments(total / factors / factors[:, None], self.samples))

    def expected_peaks(self) -> tuple[Tensor, Tensor]:
        """`lows` and `highs` as other data may have them.

        A channel that seldom fires has not shown its range, and gains little from a fine step. So it gets
        headroom, up to the range of the whole value.
        """
        density = self.sums[1].square() / (self.sums[2] * self.samples)
        headroom = (_DENSE / density.nan_to_num(0.0)).sqrt().clamp(1, 1e6)
        is_silent = self.highs[0] + self.lows[0] == 0

        def extended(peaks: Tensor) -> Tensor:
            extended = (peaks * headroom).clamp(max=peaks.max())
            extended[0, is_silent] = peaks.max()
            return extended * self.margin

        return extended(self.lows), extended(self.highs)

    def reach(self) -> Tensor:
        """The magnitude that each channel is expected to reach, as a share of the largest. None is tiny."""
        lows, highs = self.expected_peaks()
        reach = torch.maximum(lows[0], highs[0])
        reach += 0.1 * reach.mean()
        return reach / reach.max()


def gather_statistics(wanted: Mapping[Channels, bool], calibrator: Calibrator) -> dict[Channels, Statistics]:
    """The statistics of these values, with `products` for those that map to True.

    A value is left out if it says nothing of its range: if no call computes it, or it is all 0 or not finite.
    """
    found = {}
    for value, tensors in calibrator.activations([channels.value for channels in wanted], "Calibrating"):
        for channels in (Channels(value, 1), Channels(value, -1)):
            if channels in wanted and (seen := _observe(tensors, channels, wanted[channels], calibrator)):
                found[channels] = seen
    return found


def merged(parts: Sequence[Statistics]) -> Statistics:
    """The statistics of several values with the same channels, as if they were one."""
    return Statistics(
        sum(part.tensors for part in parts),
        sum(part.elements for part in parts),
        sum(part.samples for part in parts),
        _largest(*(part.highs for part in parts)),
        _largest(*(part.lows for part in parts)),
        torch.stack([part.sums for part in parts]).sum(0),
        [read for part in parts for read in part.products],
        [read for part in parts for read in part.vectors],
        sum(part.correlation for part in parts) / len(parts),
    )


def _observe(
    tensors: Iterable[Tensor], channels: Channels, has_products: bool, calibrator: Calibrator
) -> Statistics | None:
    width = int(channels.value.dims[channels.axis])
    highs, lows, sums = torch.zeros(_PEAKS, width), torch.zeros(_PEAKS, width), torch.zeros(4, width)
    count, elements, samples, neighbours, vectors = 0, 0, 0, torch.zeros(2), torch.zeros(width, 0)
    for x, sample in _sampled(tensors, channels.axis):
        count, elements, samples = count + 1, elements + x.shape[1], samples + sample.shape[1]
        highs, lows = _largest(highs, x.amax(1)[None]), _largest(lows, -x.amin(1)[None])
        sums += torch.stack([part.sum(1) for part in (sample, sample.abs(), sample.square(), sample != 0)])
        some = x[:: -(-width // 8)]
        neighbours += torch.stack([(some[:, 1:] * some[:, :-1]).sum(), some.square().sum()])
        if vectors.shape[1] < _VECTORS:
            vectors = torch.cat([vectors, sample[:, :: -(-4 * sample.shape[1] // _VECTORS)]], 1)
    if not (sums[2].any() and all(x.isfinite().all() for x in (highs, lows, sums))):
        return None
    products, kept = [], []
    if has_products:
        moments = Moments.of(sample.T for _, sample in _sampled(tensors, channels.axis))
        products, kept = [calibrator.store(moments.total)], [calibrator.store(vectors)]
    correlation = float((neighbours[0] / neighbours[1]).nan_to_num(0.0))
    return Statistics(count, elements, samples, highs, lows, sums, products, kept, correlation)


def _sampled(tensors: Iterable[Tensor], axis: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor that is not empty as [channels, elements], with the same sample of those every time."""
    generator = torch.Generator().manual_seed(0)
    for tensor in filter(Tensor.numel, tensors):
        x = tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)
        chosen = torch.randint(x.shape[1], (_SAMPLES_PER_TENSOR,), generator=generator).sort().values
        yield x, x[:, chosen] if x.shape[1] > _SAMPLES_PER_TENSOR else x


def _largest(*peaks: Tensor) -> Tensor:
    return torch.cat(peaks).topk(_PEAKS, 0).values
