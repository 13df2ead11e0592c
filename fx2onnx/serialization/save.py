"""Chooses between one file and a file with an external data file, and writes them."""

import io
import itertools
import math
import mmap
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from fx2onnx.core.errors import Problem, SaveError
from fx2onnx.serialization.atomic import replacing
from fx2onnx.serialization.destination import as_save_error, check_destination, is_device, path_of, real_path
from fx2onnx.serialization.layout import Layout, Part, reference_to, size_of
from fx2onnx.serialization.streaming import Progress, Writer

# Protobuf's parsers count in 32 signed bits, and look a little way ahead.
_LARGEST_FILE = 2**31 - 1024


def save_model(
    model: ir.Model | Layout,
    destination: str | os.PathLike[str] | BinaryIO,
    *,
    external_data: bool | None = None,
    data_file_name: str | None = None,
    largest_file: int | None = None,
    progress: Progress | None = None,
) -> None:
    """Writes `model`, leaving whatever was at `destination` as it was unless all goes well.

    Args:
        model: The model, or the layout that has been planned for it.
        external_data: Whether the weights go to an external data file. By default they do only past 2 GB.
        data_file_name: A file name in the model's folder, by default the model's name plus ".data".
        largest_file: The most bytes in a file, if a runtime has a limit. Further data files end in _1, _2...
        progress: Called with the bytes written so far and their total.
    """
    layout = model if isinstance(model, Layout) else Layout(model)
    whole = layout.single_file()
    too_large = size_of(whole) > _LARGEST_FILE
    if too_large and external_data is False:
        what = f"The model takes {size_of(whole) / 2**30:.1f} GB, and one ONNX file holds at most 2 GB"
        raise _refusal(what, "Leave external_data unset, so that the weights go to an external data file.")
    needs_data_file = (
        size_of(whole) > (largest_file or _LARGEST_FILE) if external_data is None else external_data
    )

    if not isinstance(destination, str | bytes | os.PathLike):
        with as_save_error("to the stream"):
            _save_to_stream(whole, destination, needs_data_file, progress)
        return
    check_destination(destination)
    path = path_of(destination)
    with as_save_error(destination):
        if is_device(path):
            with path.open("wb") as stream:
                _save_to_stream(whole, stream, needs_data_file, progress)
            return
        file = real_path(path)
        numbered = partial(_numbered, _data_file_of(file, data_file_name))
        graph, weights = (
            layout.with_data_files(lambda index: numbered(index).name, largest_file or math.inf)
            if needs_data_file
            else (whole, [])
        )
        data_files = {numbered(index): parts for index, parts in enumerate(weights)}
        for data_file in data_files:
            _check_data_file(path, data_file)
        unused = map(numbered, itertools.count(len(data_files)))
        stale = list(itertools.takewhile(partial(_keeps_weights_in, file), unused))
        _write_files({file: graph, **data_files}, progress)
        for data_file in stale:
            with suppress(OSError):  # the new model is in place and does not need it gone
                data_file.unlink()


def _save_to_stream(
    parts: list[Part], stream: BinaryIO, needs_data_file: bool, progress: Progress | None
) -> None:
    if isinstance(stream, io.TextIOBase) or not hasattr(stream, "write"):
        what = f"Cannot write a model to a {type(stream).__name__}"
        raise _refusal(what, "Give a path, or a file opened with mode 'wb'.")
    if getattr(stream, "closed", False) is True:
        raise _refusal("Cannot write a model to a closed file", "Give a path, or a file that is still open.")
    if needs_data_file:
        what = (
            "A stream cannot have an external data file, which external_data=True and models over 2 GB need"
        )
        raise _refusal(what, "Save to the path of an ordinary file.")
    Writer(size_of(parts), progress).write(parts, stream)
    if isinstance(stream, io.BufferedIOBase):
        stream.flush()  # so that a full disk shows now


def _write_files(files: dict[Path, list[Part]], progress: Progress | None) -> None:
    writer = Writer(sum(map(size_of, files.values())), progress)
    with replacing(list(files)) as streams:
        for parts, stream in zip(files.values(), streams):
            writer.write(parts, stream)


def _data_file_of(file: Path, name: str | None) -> Path:
    if name is None:
        return file.with_name(f"{file.name}.data")
    if name in ("", "..", file.name) or Path(name).name != name:
        remedy = "Give a file name without a folder, other than the model's own."
        raise _refusal(f"{name!r} cannot be the name of the data file", remedy)
    return file.with_name(name)


def _numbered(data_file: Path, index: int) -> Path:
    return data_file.with_name(f"{data_file.name}_{index}") if index else data_file


def _check_data_file(path: Path, data_file: Path) -> None:
    check_destination(data_file)
    if real_path(path.parent) != data_file.parent:
        what = f"{path} is a link into another folder, so runtimes would not find its data file"
        raise _refusal(what, f"Save to {real_path(path)}, or remove the link.")


def _keeps_weights_in(file: Path, data_file: Path) -> bool:
    """Whether `data_file` belongs to the model now at `file`. If not, it may be another model's."""
    try:
        if not data_file.is_file():
            return False
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(reference_to(data_file.name)) >= 0
    except (OSError, ValueError):  # no model there, or an empty file
        return False


def _refusal(what: str, remedy: str) -> SaveError:
    return SaveError.of(Problem(what, None, remedy))
