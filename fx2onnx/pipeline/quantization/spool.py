"""Keeps tensors in a temporary file, so that memory does not grow with their number."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch

from fx2onnx.core.errors import Problem, SaveError

# Reads a value back: a tensor, a list of them, a number or None.
Stored: TypeAlias = Callable[[], Any]

_MOST_BYTES_IN_MEMORY = 1 << 20


class Spool:
    """A temporary file without a name. It is gone once nothing that was put in it is referred to."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, prefix="fx2onnx-")  # noqa: SIM115
        self._lock, self._end = threading.Lock(), 0
        weakref.finalize(self, self._file.close)

    def put(self, value: Any) -> Stored:
        """Writes the value. Returns the function that reads it back."""
        if isinstance(value, (list, tuple)):
            items = [self.put(item) for item in value]
            return lambda: [item() for item in items]
        if not isinstance(value, torch.Tensor):
            return lambda: value
        with self._lock:
            start, self._end = self._end, self._end + value.nbytes
            try:
                self._file.seek(start)
                self._file.write(_bytes_of(value.contiguous()))
                self._file.flush()
            except OSError as error:
                what = f"Quantization cannot write to {tempfile.gettempdir()}: {error.strerror}"
                raise SaveError.of(Problem(what, None, "Set TMPDIR to a folder with more room.")) from error
        return partial(self._read, start, value.shape, value.dtype)

    def _read(self, start: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        with self._lock:
            self._file.seek(start)
            self._file.readinto(_bytes_of(tensor))
        return tensor


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    flat = tensor.as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data
