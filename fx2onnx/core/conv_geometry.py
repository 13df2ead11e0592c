"""Where the windows of a convolution or a pooling fall, for meta functions and lowerings alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from fx2onnx.core.symbolic import Size, minimum

# One number for each spatial axis, or one for all.
PerAxis: TypeAlias = Size | Sequence[Size]


@dataclass(frozen=True)
class Window:
    """The window that slides along one axis, which is padded `before` and `after`."""

    kernel: Size
    stride: Size
    before: Size
    after: Size
    dilation: Size

    @property
    def span(self) -> Size:
        """The distance from the window's first element to its last, counting both."""
        return self.dilation * (self.kernel - 1) + 1

    def count(self, size: Size) -> Size:
        """How many windows fit along an axis of this size."""
        return (size + self.before + self.after - self.span) // self.stride + 1

    def covered(self, count: Size) -> Size:
        """The size that this many windows cover, less the padding."""
        return (count - 1) * self.stride + self.span - self.before - self.after


def per_axis(numbers: PerAxis, rank: int) -> list[Size]:
    """One number for each spatial axis, from that or from one for all."""
    listed = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    if len(listed) not in (1, rank):
        raise RuntimeError(f"expected one number or {rank}, but got {listed}")
    return listed * rank if len(listed) == 1 else listed


def convolution_windows(
    kernel: Sequence[Size], stride: PerAxis, padding: PerAxis | str, dilation: PerAxis
) -> list[Window]:
    """The window along each spatial axis of a convolution, from PyTorch's arguments."""
    amounts = 0 if isinstance(padding, str) else padding
    columns = (per_axis(numbers, len(kernel)) for numbers in (stride, amounts, amounts, dilation))
    windows = [Window(*row) for row in zip(kernel, *columns)]
    if padding == "same":
        return [replace(w, before=(w.span - 1) // 2, after=w.span - 1 - (w.span - 1) // 2) for w in windows]
    return windows


def pooling_windows(
    rank: int, kernel: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis, ceil_mode: bool
) -> list[Window]:
    """The window along each spatial axis of a pooling, from PyTorch's arguments.

    `ceil_mode` becomes more padding at the end, the same amount at every size: enough to round the count up,
    but too little for a window to start in.
    """
    stride = kernel if stride in (None, [], ()) else stride
    windows = convolution_windows(per_axis(kernel, rank), stride, padding, dilation)
    if ceil_mode:
        return [replace(w, after=minimum(w.after + w.stride - 1, w.span - 1)) for w in windows]
    return windows


def onnx_pads(windows: Sequence[Window]) -> list[Size]:
    """The padding as ONNX lists it: before each axis, then after each."""
    return [*(window.before for window in windows), *(window.after for window in windows)]
