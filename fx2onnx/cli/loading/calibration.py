"""Calibration calls from what `--calibration` names."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fx2onnx.cli.loading.problems import bad_input
from fx2onnx.cli.loading.tensor_files import read_tensors
from fx2onnx.core.pytree import leaves, map_leaves
from fx2onnx.core.signature import Call
from fx2onnx.serialization.samples import SampleFiles, read_image, spread


class Normalization(NamedTuple):
    """What a model takes for pixels from 0 to 1: `(pixels - mean) / deviation`, by channel."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]


NORMALIZATIONS = {
    "imagenet": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": Normalization((0.0,), (1.0,)),
    "signed": Normalization((0.5,), (0.5,)),
    "bytes": Normalization((0.0,), (1 / 255,)),
}


def sample_files(path: str) -> SampleFiles:
    """The files at the path. Raises at once if it does not exist."""
    return SampleFiles(Path(path), partial(read_tensors, role="calibration file"))


def normalization_named(name: str) -> Normalization:
    """The normalization that `--pixels` names."""
    if name not in NORMALIZATIONS:
        raise bad_input(f"--pixels cannot be {name!r}", f"Use one of {', '.join(NORMALIZATIONS)}.")
    return NORMALIZATIONS[name]


def calls_from(
    files: SampleFiles, example: Call, bind: Callable[[Any, Path], Call], normalization: Normalization | None
) -> Iterator[Call]:
    """Calls like the example, from images or from tensors, which `bind` gives to the parameters."""
    kind, paths = files.find("tensors", "images")
    if kind == "images":
        return _in_batches(map(_image_reader(files.path, example, normalization), paths), example)
    assert files.read_tensors is not None
    contents = ((files.read_tensors(path), path) for path in paths)
    takes_list = any(isinstance(x, list) for x in (*example.args, *example.kwargs.values()))
    calls = (
        bind(item, path)
        for content, path in contents
        for item in (spread(content) if isinstance(content, list) and not takes_list else [content])
    )
    return _in_batches(calls, example)


def _image_reader(path: Path, example: Call, normalization: Normalization | None) -> Callable[[Path], Call]:
    tensors = _tensors_of(example)
    if len(tensors) != 1 or tensors[0].ndim not in (3, 4) or tensors[0].shape[-3] not in (1, 3):
        what = f"{path} holds images, and the model does not take one tensor [..., 1 or 3, height, width]"
        raise bad_input(
            what, "Prepare them as the model takes them, and save them with numpy.savez or torch.save."
        )
    like = tensors[0]
    normalization = normalization or (NORMALIZATIONS["bytes"] if like.dtype == torch.uint8 else None)
    if normalization is None:
        remedy = "Say so with --pixels: imagenet, unit (0 to 1), signed (-1 to 1) or bytes (0 to 255)."
        raise bad_input(
            f"{path} holds images, and how the model wants their pixels scaled is not known", remedy
        )
    channels, height, width = like.shape[-3:]
    mean, deviation = (torch.tensor(x).view(-1, 1, 1) for x in normalization)
    if channels == 1:
        mean, deviation = mean.mean(), deviation.mean()

    def read(file: Path) -> Call:
        image = read_image(file)
        from PIL import ImageOps

        pixels = np.array(ImageOps.fit(image, (width, height)).convert("RGB" if channels == 3 else "L"))
        x = (torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1) / 255 - mean) / deviation
        return _with_tensors(example, [(x if like.is_floating_point() else x.round()).to(like.dtype)])

    return read


def _in_batches(calls: Iterable[Call], example: Call) -> Iterator[Call]:
    """The calls with the example's batch size. A file may hold one sample, a batch, or all that there are."""
    wanted = _tensors_of(example)
    sizes = {len(x) for x in wanted if x.ndim}
    size = sizes.pop() if len(sizes) == 1 else 0
    waiting: list[Call] = []

    def batch() -> Call:
        samples = map(_tensors_of, itertools.islice(itertools.cycle(waiting), size))
        columns = zip(zip(*samples), wanted)
        call = _with_tensors(waiting[0], [torch.stack(xs) if like.ndim else xs[0] for xs, like in columns])
        waiting.clear()
        return call

    for call in (part for whole in calls for part in _split(whole, wanted, size)):
        if not size or _extra_axes(call, wanted) != -1:
            yield call
            continue
        if waiting and [x.shape for x in _tensors_of(call)] != [x.shape for x in _tensors_of(waiting[0])]:
            yield batch()
        waiting.append(call)
        if len(waiting) == size:
            yield batch()
    if waiting:
        yield batch()


def _split(call: Call, wanted: list[Tensor], size: int) -> list[Call]:
    """The call along its first axis, if that counts calls, or samples in another number than `size`."""
    tensors, extra = _tensors_of(call), _extra_axes(call, wanted)
    counts = {len(x) for x in tensors if x.ndim}
    if len(counts) != 1 or not (extra == 1 or (extra == 0 and size and counts != {size})):
        return [call]
    return [_with_tensors(call, [x[i] if x.ndim else x for x in tensors]) for i in spread(range(*counts))]


def _extra_axes(call: Call, wanted: list[Tensor]) -> int | None:
    """How many more axes than the example's each of the call's tensors has, if that is one number."""
    tensors = _tensors_of(call)
    extras = {x.ndim - like.ndim for x, like in zip(tensors, wanted) if like.ndim}
    return extras.pop() if len(extras) == 1 and len(tensors) == len(wanted) else None


def _tensors_of(call: Call) -> list[Tensor]:
    return [x for _, x in leaves(_ordered(call)) if isinstance(x, Tensor)]


def _with_tensors(call: Call, tensors: Iterable[Tensor]) -> Call:
    remaining = iter(tensors)
    args, kwargs = map_leaves(lambda _, x: next(remaining) if isinstance(x, Tensor) else x, _ordered(call))
    return Call(args, kwargs)


def _ordered(call: Call) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    return call.args, dict(sorted(call.kwargs.items()))
