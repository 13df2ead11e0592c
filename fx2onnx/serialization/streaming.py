"""Writes planned parts to a stream, holding one weight at a time."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np

from fx2onnx.core.arrays import contiguous
from fx2onnx.core.errors import Problem, SaveError
from fx2onnx.serialization.layout import Part, TensorData

_CHUNK_BYTES = 8 << 20

Progress = Callable[[int, int], None]


class Writer:
    """Writes the files of one model, and reports the bytes done over all of them."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._done = 0
        self._total = total
        self._progress = progress

    def write(self, parts: Iterable[Part], stream: BinaryIO) -> None:
        """Writes one file's parts in order."""
        for part in parts:
            for chunk in _chunks_of(part) if isinstance(part, TensorData) else [memoryview(part)]:
                _write_whole(chunk, stream)
                self._done += len(chunk)
                if self._progress:
                    self._progress(self._done, self._total)


def _write_whole(chunk: memoryview, stream: BinaryIO) -> None:
    written = stream.write(chunk)
    # Only an unbuffered stream may take less than it is given.
    while isinstance(stream, io.RawIOBase) and written < len(chunk):
        written += stream.write(chunk[written:])


def _chunks_of(weight: TensorData) -> Iterator[memoryview]:
    array = _read(weight)
    if array.nbytes != len(weight):
        what = f"Weight {weight.name!r} has {array.nbytes} bytes, but its type and shape need {len(weight)}"
        raise SaveError.of(Problem(what, None, "If it was changed after the export, export again."))
    for block in _contiguous_blocks(array) if array.size else ():
        yield block.reshape(-1).view(np.uint8).data


def _read(weight: TensorData) -> np.ndarray:
    """A view of the weight where it is in this machine's memory; otherwise computed or fetched now."""
    try:
        if weight.tensor.dtype.bitwidth < 8:  # unpacked in NumPy, packed in ONNX
            return np.frombuffer(weight.tensor.tobytes(), np.uint8)
        return weight.tensor.numpy()
    except Exception as error:
        what = f"Weight {weight.name!r} cannot be read: {error}"
        remedy = "Give the model real weights, on a device that holds data, and export again."
        raise SaveError.of(Problem(what, None, remedy)) from error


def _contiguous_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The elements in row-major order, so that a transposed or expanded weight is never copied whole."""
    if array.nbytes <= _CHUNK_BYTES:
        yield contiguous(array)
    elif len(array) == 1:
        yield from _contiguous_blocks(array[0])
    else:
        rows = max(1, _CHUNK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            yield from _contiguous_blocks(array[start : start + rows])
