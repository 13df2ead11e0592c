"""A convolution written out in gathers, multiplications and additions, since PyTorch has no such form."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fx2onnx.core.conv_geometry import Window, convolution_windows, per_axis

CONVOLUTIONS = frozenset(
    f"aten::{name}"
    for name in (
        *("conv1d", "conv2d", "conv3d", "convolution", "_convolution", "_convolution_mode"),
        *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    )
)
_AXES = {1: ["times"], 2: ["rows", "columns"], 3: ["planes", "rows", "columns"]}


def equivalent_of(name: str, given: Mapping[str, Any]) -> str:
    """Source code for `convolution(x, weight, bias)` with this call's settings. Tensors come as types."""
    kernel = given["weight"].shape[2:]
    windows = convolution_windows(kernel, given["stride"], given["padding"], given["dilation"])
    is_batched = len(given["input"].shape) == len(kernel) + 2
    body = [] if is_batched else ["x = x[None]"]
    if given.get("transposed", "transpose" in name):
        body += _as_plain_convolution(windows, given["groups"])
        windows = list(map(_reversed, windows, per_axis(given["output_padding"], len(kernel))))
    body += _gathers(windows)
    body += _products(len(kernel), given["groups"])
    bias = "" if given["bias"] is None else f" + bias[:{', None' * len(kernel)}]"
    body += [f"y = torch.stack(channels, dim=1){bias}", "return y" if is_batched else "return y[0]"]
    header = f"def convolution(x, weight, bias{'' if bias else '=None'}):"
    return "\n".join(["import torch", "", header, *(f"    {line}" for line in body)])


def _as_plain_convolution(windows: Sequence[Window], groups: int) -> Iterator[str]:
    yield "# A transposed convolution is a plain one of the spread-out input, with the kernels reversed."
    if any(window.stride != 1 for window in windows):
        sizes = ", ".join(f"(x.shape[{axis}] - 1) * {w.stride} + 1" for axis, w in enumerate(windows, 2))
        yield f"spread = x.new_zeros(*x.shape[:2], {sizes})"
        yield f"spread[:, :, {', '.join(f'::{window.stride}' for window in windows)}] = x"
        yield "x = spread"
    yield f"weight = weight.unflatten(0, ({groups}, -1)).transpose(1, 2).flatten(0, 1)"
    yield f"weight = weight.flip({list(range(2, 2 + len(windows)))})"


def _reversed(window: Window, output_padding: Any) -> Window:
    margin = window.span - 1
    before, after = margin - window.before, margin - window.after + output_padding
    return Window(window.kernel, 1, before, after, window.dilation)


def _gathers(windows: Sequence[Window]) -> Iterator[str]:
    if any(pads := [amount for w in reversed(windows) for amount in (w.before, w.after)]):
        yield f"x = torch.nn.functional.pad(x, {pads})"
    yield "# Gather: along each axis, an index for every [output position, kernel position]."
    names = _AXES[len(windows)]
    for axis, (name, w) in enumerate(zip(names, windows), start=2):
        starts = f"torch.arange(0, x.shape[{axis}] - {w.span - 1}, {w.stride})"
        yield f"{name} = {starts}[:, None] + torch.arange(0, {w.span}, {w.dilation})"
    yield "patches = x" + "".join(f"[{':, ' * (2 + 2 * done)}{name}]" for done, name in enumerate(names))


def _products(rank: int, groups: int) -> Iterator[str]:
    yield "# Multiply every patch by a kernel, and add over the input channels and the kernel positions."
    yield "channels = []"
    if groups == 1:
        yield "for kernel in weight:"
    else:
        yield "for index, kernel in enumerate(weight):"
        yield f"    group = patches.chunk({groups}, dim=1)[index * {groups} // len(weight)]"
    yield f"    products = {'patches' if groups == 1 else 'group'} * kernel[:{', None, :' * rank}]"
    yield f"    channels.append(products.sum({list(range(1, 2 * rank + 2, 2))}))"
