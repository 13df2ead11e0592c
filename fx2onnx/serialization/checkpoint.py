"""Safetensors checkpoints, read one tensor at a time for a model on the meta device.

The files are read, not mapped: a mapping would count against a limit on memory as a whole.

`safetensors.safe_open` is not used. In 0.8, even with `backend="pread"` (which 0.7 lacks), opening takes
address space for the whole file, and a slice costs as much as its whole tensor. Reading a 200 MiB float32
tensor as float16 then peaks at 308 MiB, against 126 MiB for the chunks here.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from fx2onnx.core.dtypes import onnx_dtype
from fx2onnx.core.errors import InputError, Problem
from fx2onnx.core.tensors import as_real, identity_of

_CHUNK_ELEMENTS = 1 << 21
_LONGEST_HEADER = 100 << 20
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}


@dataclass(frozen=True)
class ComputedTensor:
    """A tensor that is made from a checkpoint's entries whenever it is needed."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    compute: Callable[[], torch.Tensor]

    def lazily(self) -> ir.TensorProtocol:
        """The tensor as ONNX stores it."""
        shape = ir.Shape([*self.shape, 2] if self.dtype.is_complex else self.shape)
        return ir.LazyTensor(lambda: TorchTensor(as_real(self.compute())), onnx_dtype(self.dtype), shape)


class ConvertedCheckpoint(dict[str, ComputedTensor]):
    """A checkpoint as a model's library loads it: renamed, cast and merged. Tied tensors have one entry."""


Checkpoint: TypeAlias = str | os.PathLike[str] | ConvertedCheckpoint


@dataclass(frozen=True)
class StoredTensor:
    """The place, dtype and shape of one tensor in a safetensors file."""

    file: Path
    modified: int  # the file's mtime, in nanoseconds, when its header was read
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def lazily(self, dtype: torch.dtype) -> ir.TensorProtocol:
        """The tensor in that dtype, read anew whenever it is needed."""
        return ComputedTensor(dtype, self.shape, partial(self.read, dtype)).lazily()

    def digest(self) -> bytes:
        """The SHA-256 of the tensor's bytes."""
        state = hashlib.sha256()
        for chunk in self._chunks():
            state.update(chunk.view(torch.uint8).numpy().data)
        return state.digest()

    def read(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The tensor, converted chunk by chunk so that it is never held in two dtypes."""
        tensor = torch.empty(self.shape, dtype=dtype or self.dtype, device="cpu")
        for part, chunk in zip(tensor.view(-1).split(_CHUNK_ELEMENTS), self._chunks()):
            part.copy_(chunk)
        return tensor

    def _chunks(self) -> Iterator[torch.Tensor]:
        count = math.prod(self.shape)
        with self.file.open("rb") as stream:
            if os.fstat(stream.fileno()).st_mtime_ns != self.modified:
                raise OSError(f"{self.file} has changed since the export")
            stream.seek(self.offset)
            for start in range(0, count, _CHUNK_ELEMENTS):
                chunk = torch.empty(min(_CHUNK_ELEMENTS, count - start), dtype=self.dtype, device="cpu")
                if stream.readinto(chunk.view(torch.uint8).numpy().data) != chunk.nbytes:
                    raise OSError(f"{self.file} is cut short")
                yield chunk


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file, of an index of shards, or of a folder that holds either."""
    stored: dict[str, StoredTensor] = {}
    file = Path(path).expanduser().absolute()
    try:
        for file in _shards(file):  # noqa: B020
            entries = dict(_entries(file))
            if repeated := stored.keys() & entries.keys():
                raise ValueError(f"another file holds {min(repeated)} too")
            stored |= entries
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        what = f"Cannot read weights from {file}: {getattr(error, 'strerror', None) or error}"
        remedy = "Give a safetensors file, the JSON index of its shards, or their folder."
        raise InputError.of(Problem(what, None, remedy)) from error
    return stored


def streamed_weights(
    tensors: Mapping[str, torch.Tensor], stored: Mapping[str, StoredTensor]
) -> dict[str, ir.TensorProtocol]:
    """The model's tensors that the checkpoint holds, lazy and by name. Tied ones need one entry."""
    weights, faults = dict[str, Any](), list[str]()
    for names in _tied_names(tensors):
        tensor, found = tensors[names[0]], {name: stored[name] for name in names if name in stored}
        faults += _incompatibilities(tensor, found)
        if found:
            weights |= dict.fromkeys(names, next(iter(found.values())).lazily(tensor.dtype))
    if faults:
        remedy = "Build the model as it was when the checkpoint was saved."
        problems = [*(Problem(fault, None, "") for fault in faults[:-1]), Problem(faults[-1], None, remedy)]
        raise InputError.of(*problems, headline="The checkpoint does not fit the model")
    return weights


def converted_weights(
    tensors: Mapping[str, torch.Tensor], checkpoint: ConvertedCheckpoint
) -> dict[str, ir.TensorProtocol]:
    """As `streamed_weights`, for a checkpoint that was converted for this very model."""
    weights = dict[str, Any]()
    for names in _tied_names(tensors):
        if entry := next((checkpoint[name] for name in names if name in checkpoint), None):
            weights |= dict.fromkeys(names, entry.lazily())
    return weights


def _tied_names(tensors: Mapping[str, torch.Tensor]) -> Iterable[list[str]]:
    tied: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.layout == torch.strided:
            tied.setdefault(identity_of(tensor), []).append(name)
    return tied.values()


def _incompatibilities(tensor: torch.Tensor, found: Mapping[str, StoredTensor]) -> Iterator[str]:
    for name, entry in found.items():
        is_quantized = entry.dtype.itemsize == 1 or not entry.dtype.is_floating_point
        if entry.shape != tensor.shape:
            yield f"{name} is {list(entry.shape)} in the checkpoint but {list(tensor.shape)} in the model"
        elif entry.dtype != tensor.dtype and tensor.is_floating_point() and is_quantized:
            yield f"{name} is {entry.dtype} in the checkpoint but {tensor.dtype} in the model"
    if len(found) > 1 and len({entry.digest() for entry in found.values()}) > 1:
        yield f"{' and '.join(found)} differ in the checkpoint but are tied in the model"


def _shards(path: Path) -> Iterable[Path]:
    if path.is_dir():
        usual = [path / "model.safetensors", path / "model.safetensors.index.json"]
        path = next(filter(Path.exists, usual), path)
    if path.suffix == ".json":
        return [
            path.parent / name for name in sorted({*json.loads(path.read_bytes())["weight_map"].values()})
        ]
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise ValueError("it holds no safetensors file")
    return files


def _entries(file: Path) -> Iterator[tuple[str, StoredTensor]]:
    with file.open("rb") as stream:
        status, length = os.fstat(stream.fileno()), int.from_bytes(stream.read(8), "little")
        if not 0 < length <= min(_LONGEST_HEADER, status.st_size):
            raise ValueError("it is not in the safetensors format")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} has the dtype {entry['dtype']}, which cannot be streamed")
        dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        if end > status.st_size or end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"it is damaged or cut short at {name}")
        yield name, StoredTensor(file, status.st_mtime_ns, start, dtype, shape)
