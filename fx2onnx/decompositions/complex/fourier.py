"""torch.fft, STFT and ISTFT at any size, in terms of the three transforms that have lowerings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx2onnx.capture.function_mode import overrides
from fx2onnx.capture.shapes.meta_registry import register_meta
from fx2onnx.capture.tracer.registry import register_decomposition

aten = torch.ops.aten
Sizes = Sequence[Any] | None

# What a forward transform divides by, as a power of the length's square root. Its inverse makes that up to 2.
_NORMALIZATIONS = {None: 0, "backward": 0, "ortho": 1, "forward": 2}


def _with_size(x: Tensor, axis: int, size: Any) -> list[Any]:
    return [size if index == axis else own for index, own in enumerate(x.shape)]


register_meta(aten._fft_c2c)(lambda z, *options: z.new_empty(z.shape))


@register_meta(aten._fft_r2c)
def _spectrum(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    shape = _with_size(x, dims[-1], x.shape[dims[-1]] // 2 + 1) if onesided else x.shape
    return x.new_empty(shape, dtype=x.dtype.to_complex())


@register_meta(aten._fft_c2r)
def _signal(z: Tensor, dims: Sequence[int], normalization: int, length: Any) -> Tensor:
    return z.new_empty(_with_size(z, dims[-1], length), dtype=z.dtype.to_real())


def _resized(x: Tensor, axis: int, length: Any) -> Tensor:
    """The tensor cut, or padded with zeros, to this length along an axis."""
    if not statically_known_true(length <= x.shape[axis]):
        x = F.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, torch.sym_max(length - x.shape[axis], 0)])
    return x if statically_known_true(length == x.shape[axis]) else x.narrow(axis, 0, length)


def _axes_and_lengths(x: Tensor, sizes: Sizes, dims: Sizes) -> tuple[list[int], list[Any]]:
    """The axes to transform, and their lengths. A length is None where it is left to the input."""
    if dims is None:
        dims = range(-(x.ndim if sizes is None else len(sizes)), 0)
    lengths = [None if isinstance(n, int) and n == -1 else n for n in sizes or [None] * len(dims)]
    if len(lengths) != len(dims) or not all(-x.ndim <= axis < x.ndim for axis in dims):
        raise RuntimeError(f"a tensor of {x.ndim} dimensions has no transform of sizes {sizes} along {dims}")
    return [axis % x.ndim for axis in dims], lengths


def _prepared(x: Tensor, axes: Sequence[int], lengths: Sequence[Any]) -> Tensor:
    for axis, length in zip(axes, lengths):
        x = x if length is None else _resized(x, axis, length)
    return x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype())


def _whole(x: Tensor, sizes: Sizes, dims: Sizes, scale: int, forward: bool, onesided: bool = False) -> Tensor:
    axes, lengths = _axes_and_lengths(x, sizes, dims)
    x = _prepared(x, axes, lengths)
    if x.is_complex() or not axes:
        return aten._fft_c2c(x.to(x.dtype.to_complex()), axes, scale, forward)
    z = aten._fft_r2c(x, axes, scale, onesided)
    return z if forward else z.conj_physical()


def _from_half(x: Tensor, sizes: Sizes, dims: Sizes, scale: int, forward: bool) -> Tensor:
    axes, lengths = _axes_and_lengths(x, sizes, dims)
    length = lengths[-1]
    if length is None:
        length = 2 * (x.shape[axes[-1]] - 1)
    x = _prepared(x, axes, [*lengths[:-1], length // 2 + 1])
    z = x.to(x.dtype.to_complex())
    return aten._fft_c2r(z.conj() if forward else z, axes, scale, length)


def _register(name: str, transform: Callable[..., Tensor], forward: bool) -> None:
    def along_many(x: Tensor, sizes: Sizes = None, dims: Sizes = None, norm: str | None = None) -> Tensor:
        if norm not in _NORMALIZATIONS:
            raise RuntimeError(f"Invalid normalization mode: {norm!r}")
        return transform(
            x, sizes, dims, _NORMALIZATIONS[norm] if forward else 2 - _NORMALIZATIONS[norm], forward
        )

    def along_two(x: Tensor, sizes: Sizes = None, dims: Sizes = (-2, -1), norm: str | None = None) -> Tensor:
        return along_many(x, sizes, dims, norm)

    def along_one(x: Tensor, size: Any = None, dim: int = -1, norm: str | None = None) -> Tensor:
        return along_many(x, [size], [dim], norm)

    for suffix, decomposition in (("", along_one), ("2", along_two), ("n", along_many)):
        register_decomposition(getattr(aten, f"fft_{name}{suffix}"))(decomposition)


_to_half = functools.partial(_whole, onesided=True)
_register("fft", _whole, forward=True)
_register("ifft", _whole, forward=False)
_register("rfft", _to_half, forward=True)
_register("ihfft", _to_half, forward=False)
_register("hfft", _from_half, forward=True)
_register("irfft", _from_half, forward=False)


def _rolled_by_half(direction: int, x: Tensor, dims: Sizes = None) -> Tensor:
    axes = list(range(x.ndim) if dims is None else dims)
    return x.roll([direction * (x.shape[axis] // 2) for axis in axes], axes) if axes else x.clone()


register_decomposition(aten.fft_fftshift)(functools.partial(_rolled_by_half, 1))
register_decomposition(aten.fft_ifftshift)(functools.partial(_rolled_by_half, -1))


@register_decomposition(aten.fft_fftfreq)
def fftfreq(n: Any, d: float = 1.0, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    bins = torch.arange(n)
    return torch.where(bins < (n + 1) // 2, bins, bins - n).to(dtype or torch.get_default_dtype()) / (n * d)


@register_decomposition(aten.fft_rfftfreq)
def rfftfreq(n: Any, d: float = 1.0, dtype: torch.dtype | None = None, **placement: Any) -> Tensor:
    return torch.arange(n // 2 + 1).to(dtype or torch.get_default_dtype()) / (n * d)


def _without_tracer(function: Callable[..., Tensor], tracer: Any, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if kwargs.get("out") is not None else function(*args, **kwargs)


# Their schemas take a plain int, which would specialize a dynamic size.
overrides(torch.fft.fftfreq)(functools.partial(_without_tracer, fftfreq))
overrides(torch.fft.rfftfreq)(functools.partial(_without_tracer, rfftfreq))


def _centred_window(x: Tensor, window: Tensor | None, length: int | None, n_fft: int) -> Tensor:
    length = length or n_fft
    if window is None:
        window = torch.ones(length, dtype=x.dtype.to_real())
    left = (n_fft - length) // 2
    return window if length == n_fft else F.pad(window, [left, n_fft - length - left])


@register_decomposition(aten.stft.default)
def stft(
    x: Tensor,
    n_fft: int,
    hop: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    if align_to_window:
        x = F.pad(x, [(n_fft - (win_length or n_fft)) // 2] * 2)
    frames = x.unfold(-1, n_fft, hop or n_fft // 4) * _centred_window(x, window, win_length, n_fft)
    is_half = not frames.is_complex() if onesided is None else onesided
    z = _whole(frames, None, [-1], int(normalized), True, is_half).mT
    return z if (frames.is_complex() if return_complex is None else return_complex) else torch.view_as_real(z)


@register_decomposition(aten.stft.center)
def centred_stft(
    x: Tensor,
    n_fft: int,
    hop: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    *options: Any,
) -> Tensor:
    if center:
        x = F.pad(x.unsqueeze(0), [n_fft // 2] * 2, pad_mode).squeeze(0)
    return stft(x, n_fft, hop, win_length, window, *options)


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """Adds up frames that start `hop` apart. Rows of `hop` samples move together."""
    *batch, count, width = frames.shape
    rows = -(-width // hop)
    pieces = _resized(frames, frames.ndim - 1, rows * hop).reshape(*batch, count * rows, hop)
    places = (torch.arange(count)[:, None] + torch.arange(rows)).flatten()
    total = frames.new_zeros(*batch, count + rows - 1, hop).index_add(-2, places, pieces)
    return total.flatten(-2)


@register_decomposition(aten.istft)
def istft(
    z: Tensor,
    n_fft: int,
    hop: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor:
    hop, scale = hop or n_fft // 4, 2 - normalized
    if return_complex:
        frames = _whole(z.mT, [n_fft], [-1], scale, forward=False)
    else:
        frames = _from_half(z.mT, [n_fft], [-1], scale, forward=False)  # any other half is ignored
    window = _centred_window(z, window, win_length, n_fft)
    count = z.shape[-1]
    signal = _overlapped(frames * window, hop) / _overlapped((window * window).expand(count, n_fft), hop)
    start = n_fft // 2 if center else 0
    available = n_fft + hop * (count - 1) - start
    if length is None:
        return signal.narrow(-1, start, available - start)
    return _resized(signal.narrow(-1, start, available), signal.ndim - 1, length)


@overrides(torch.istft, Tensor.istft)
def _istft_to_a_dynamic_length(tracer: Any, *args: Any, **kwargs: Any) -> Any:
    """The schema takes a plain int, which would specialize the length."""
    if not any(isinstance(arg, torch.SymInt) for arg in (*args, *kwargs.values())):
        return NotImplemented
    given = {{"input": "z", "hop_length": "hop"}.get(name, name): arg for name, arg in kwargs.items()}
    return istft(*args, **given)
