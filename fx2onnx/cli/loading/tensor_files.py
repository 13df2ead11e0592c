"""Reads files of tensors by their content, whatever their suffix, and never runs pickled code."""

import argparse
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fx2onnx.cli.loading.problems import bad_input, existing_file, failing_as

_ZIP_STARTS = (b"PK\3\4", b"PK\5\6")  # the second is that of an empty archive
_PICKLE_STARTS = tuple(pickle.PROTO + bytes([protocol]) for protocol in range(2, 6))
_FORMATS = "It must be whole, and written by torch.save, safetensors, numpy.savez or numpy.save."


def read_tensors(path: Path, role: str) -> Any:
    """A tensor, or lists and dicts of tensors and plain values, on the CPU."""
    path = existing_file(path, role)
    with failing_as(f"Cannot read the {role} {path}", _FORMATS):
        with path.open("rb") as file:
            start = file.read(64)
        members = []
        if start.startswith(_ZIP_STARTS):
            with zipfile.ZipFile(path) as archive:
                members = archive.namelist()
            if all(member.endswith(".npy") for member in members):
                with np.load(path) as arrays:
                    return {name: _from_numpy(array) for name, array in arrays.items()}
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return _from_numpy(np.load(path))
        if not members and start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        if any(member.endswith("/constants.pkl") for member in members):
            raise bad_input(f"The {role} {path} is a TorchScript model", "Save its state_dict() instead.")
        if members or start.startswith(_PICKLE_STARTS):
            return _from_torch_save(path, role, is_archive=bool(members))
    if start.startswith(b"version https://git-lfs"):
        raise bad_input(f"The {role} {path} is only a Git LFS pointer", "Fetch it with `git lfs pull`.")
    raise bad_input(f"The {role} {path} {'is in no known format' if start else 'is empty'}", _FORMATS)


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _from_torch_save(path: Path, role: str, *, is_archive: bool) -> Any:
    # Training scripts often store their settings and best score beside the weights; these are inert.
    numpy_scalar = np.float64(0).__reduce__()[0]
    inert: list[Any] = [argparse.Namespace, np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType]
    inert += [np.dtypes.Int64DType, numpy_scalar, (numpy_scalar, "numpy.core.multiarray.scalar")]
    try:
        with torch.serialization.safe_globals(inert):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except pickle.UnpicklingError as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):  # only to name the class; a test pins it
            what = f"pickled {needed[1]} objects"
        elif is_archive:
            what = "pickled data that is damaged or not plain"
        else:
            what = "a plain pickle or data in the format of PyTorch before 1.6"
        raise bad_input(
            f"The {role} {path} holds {what}, and loading that could run code",
            "Save only tensors, for example with torch.save(model.state_dict(), path).",
        ) from error
