"""Tells files apart by their content, whatever their suffix, and reads those that hold tensors."""

import enum
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fx2onnx.cli.loading.pickles import Skipped, unpickle
from fx2onnx.cli.loading.problems import bad_input, existing_file, failing_as

_ZIP_STARTS = (b"PK\3\4", b"PK\5\6")  # the second is that of an empty archive
_PICKLE_STARTS = tuple(pickle.PROTO + bytes([protocol]) for protocol in range(2, 6))
_FORMATS = "It must be whole, and written by torch.save, safetensors, numpy.savez or numpy.save."


class Format(enum.Enum):
    """What wrote a file."""

    TORCHSCRIPT = "a TorchScript model"
    EXPORTED_PROGRAM = "a program saved by torch.export"
    PICKLE = "written by torch.save"
    SAFETENSORS = "safetensors"
    NPZ = "written by numpy.savez"
    NPY = "written by numpy.save"


def format_of(path: Path, role: str) -> Format:
    """The format of an existing file. Raises if it has none that is known; `role` names it in the error."""
    with failing_as(f"Cannot read the {role} {path}", _FORMATS):
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(_ZIP_STARTS):
            with zipfile.ZipFile(path) as archive:
                return _format_of_archive(archive.namelist())
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return Format.NPY
    if start[8:9] == b"{":
        return Format.SAFETENSORS
    if start.startswith(_PICKLE_STARTS):
        return Format.PICKLE
    if start.startswith(b"version https://git-lfs"):
        raise bad_input(f"The {role} {path} is only a Git LFS pointer", "Fetch it with `git lfs pull`.")
    raise bad_input(f"The {role} {path} {'is in no known format' if start else 'is empty'}", _FORMATS)


def read_tensors(path: Path, role: str, allows_code: bool = False) -> Any:
    """A tensor, or lists and dicts of tensors and plain values, on the CPU. Some may be `Skipped`."""
    path = existing_file(path, role)
    with failing_as(f"Cannot read the {role} {path}", _FORMATS):
        match found := format_of(path, role):
            case Format.NPZ:
                with np.load(path, allow_pickle=allows_code) as arrays:
                    return {name: _member_of(arrays, name) for name in arrays}
            case Format.NPY:
                return _from_numpy(np.load(path, allow_pickle=allows_code))
            case Format.SAFETENSORS:
                return safetensors.torch.load_file(path)
            case Format.PICKLE:
                return unpickle(path, role, allows_code)
    remedy = "Give it as SOURCE to export it, or save its state_dict()."
    raise bad_input(f"The {role} {path} is {found.value}", remedy)


def _format_of_archive(members: list[str]) -> Format:
    if all(member.endswith(".npy") for member in members):
        return Format.NPZ
    inside_the_root = {member.split("/", 1)[-1] for member in members}
    if inside_the_root & {"archive_format", "serialized_exported_program.json"}:
        return Format.EXPORTED_PROGRAM
    return Format.TORCHSCRIPT if "constants.pkl" in inside_the_root else Format.PICKLE


def _member_of(arrays: Any, name: str) -> Any:
    with arrays.zip.open(f"{name}.npy") as member:
        is_first_version = np.lib.format.read_magic(member) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        is_pickled = read(member)[2].hasobject
    return Skipped() if is_pickled and not arrays.allow_pickle else _from_numpy(arrays[name])


def _from_numpy(array: np.ndarray) -> Any:
    """A tensor, or Python's values for text, dates and the like."""
    if array.dtype.kind not in "biufc":
        return array.tolist()
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
