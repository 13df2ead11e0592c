"""Padding in every mode. A negative amount crops."""

from collections.abc import Sequence

import torch

from fx2onnx.builder import Builder, Value
from fx2onnx.builder.builder import END
from fx2onnx.core.symbolic import Number, Size, is_static, maximum
from fx2onnx.lowering.registry import lowers

aten = torch.ops.aten

Sides = dict[int, tuple[Size, Size]]  # the amounts before and after, by axis

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


@lowers(aten.pad)
def pad(g: Builder, x: Value, amounts: Sequence[Size], mode: str, fill: Number | None = None) -> Value:
    if mode == "circular":
        return circular_pad(g, x, amounts)
    sides = _sides(x, amounts)
    if mode == "constant" and not is_static(*amounts):
        return _grown(g, x, sides, mode, fill)  # which crops too, in this mode
    # Cropping comes last: a reflection may show what the other side loses.
    return _cropped(g, _grown(g, x, _positive(sides), _MODES[mode], fill), sides)


@lowers(aten.constant_pad_nd)
def constant_pad(g: Builder, x: Value, amounts: Sequence[Size], fill: Number) -> Value:
    return pad(g, x, amounts, "constant", fill)


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(g: Builder, x: Value, amounts: Sequence[Size]) -> Value:
    return pad(g, x, amounts, "reflect")


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(g: Builder, x: Value, amounts: Sequence[Size]) -> Value:
    return pad(g, x, amounts, "replicate")


@lowers(aten._pad_circular)
def circular_pad(g: Builder, x: Value, amounts: Sequence[Size]) -> Value:
    sides = _sides(x, amounts)
    x = _cropped(g, x, sides)
    for axis, (before, after) in _positive(sides).items():
        start = -before if is_static(before) else x.dims[axis] - before
        left = [] if before == 0 else [g.slice(x, axis, start)]
        right = [] if after == 0 else [g.slice(x, axis, 0, after)]
        x = g.concat([*left, x, *right], axis)
    return x


def _sides(x: Value, amounts: Sequence[Size]) -> Sides:
    """Torch lists the last axis first."""
    return dict(zip(reversed(range(x.rank)), zip(amounts[::2], amounts[1::2])))


def _positive(sides: Sides) -> Sides:
    return {axis: (maximum(before, 0), maximum(after, 0)) for axis, (before, after) in sides.items()}


def _grown(g: Builder, x: Value, sides: Sides, mode: str, fill: Number | None) -> Value:
    pads = [sides.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(x.rank)]
    if all(amount == 0 for amount in pads):
        return x
    if fill is None or str(fill) in ("0", "0.0"):  # -0.0 must be spelt out
        return g.Pad(x, pads, mode=None if mode == "constant" else mode)
    return g.Pad(x, pads, g.value(fill, x.dtype))


def _cropped(g: Builder, x: Value, sides: Sides) -> Value:
    for axis, (before, after) in sides.items():
        start, cut = maximum(-before, 0), maximum(-after, 0)
        end = END if cut == 0 else -cut if is_static(cut) else x.dims[axis] - cut
        x = g.slice(x, axis, start, end)
    return x
