"""Reads what `torch.save` wrote. Unless the user allows it, no class is imported and no code is run."""

import argparse
import pickle
import re
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fx2onnx.cli.loading.problems import bad_input
from fx2onnx.core.errors import InputError

_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
# These only hold data, and are built as they are.
_BUILT: list[Any] = [
    *(argparse.Namespace, np.dtype, _NUMPY_SCALAR, (_NUMPY_SCALAR, "numpy.core.multiarray.scalar")),
    *{type(np.dtype(code)) for code in np.typecodes["All"]},
]
# Settings and statistics are made of these, and of classes from outside the standard library.
_PLAIN_DATA = re.compile(
    r"(pathlib|collections|datetime|typing|types|decimal|fractions|uuid|numpy\.random)(\.\w+)+"
    r"|numpy\.(ndarray|_?core\.multiarray\._reconstruct)"
    r"|builtins\.(object|bool|int|float|str|list|tuple|dict|frozenset|range|slice)"
)
# Torch fills no subclass of dict, so these become an OrderedDict.
_MAPPINGS = re.compile(r".*(dict|\.CfgNode|\.Munch|\.Box)", re.IGNORECASE)
_MOST_SKIPPED_CLASSES = 200


class Skipped(list[Any]):
    """The placeholder for an object that was not built. It takes, and ignores, whatever a pickle gives it."""

    name = "NumPy"  # of the object's class

    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _AsMapping:
    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


def unpickle(path: Path, role: str, allows_code: bool) -> Any:
    """The file's content. Without `allows_code`, objects other than tensors and plain data are `Skipped`."""
    is_archive = zipfile.is_zipfile(path)
    if allows_code:
        sys.path.insert(0, str(Path.cwd()))  # where the model's classes are likely to be
        return torch.load(path, map_location="cpu", weights_only=False)
    placeholders: dict[str, type] = {}
    while True:
        try:
            with torch.serialization.safe_globals([*_BUILT, *((c, n) for n, c in placeholders.items())]):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
        except pickle.UnpicklingError as error:
            if not (needed := re.search(r"GLOBAL (\S+)", str(error))):  # a test pins this wording
                old = "a plain pickle or data in the format of PyTorch before 1.6"
                what = "pickled data that is damaged or not plain" if is_archive else old
                raise _needs_code(path, role, what) from error
            name = needed[1] if "." in needed[1] else f"builtins.{needed[1]}"
            if name in placeholders or len(placeholders) > _MOST_SKIPPED_CLASSES or not _is_data(name):
                raise _needs_code(path, role, f"pickled {name} objects") from error
            is_mapping = _MAPPINGS.fullmatch(name)
            placeholders[name] = _AsMapping if is_mapping else type("Skipped", (Skipped,), {"name": name})


def require_built(content: Any, path: Path, role: str) -> None:
    """Raises if the content, which is to be used, has a `Skipped` object in it."""
    seen, waiting = set(), [content]
    while waiting:
        if isinstance(value := waiting.pop(), Skipped):
            raise _needs_code(path, role, f"pickled {value.name} objects")
        if isinstance(value, (dict, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            waiting += value.values() if isinstance(value, dict) else value


def _is_data(name: str) -> bool:
    """Whether the name can be skipped. A file that asks to call a function is refused instead."""
    is_class = name.rpartition(".")[2].lstrip("_")[:1].isupper()
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return bool(_PLAIN_DATA.fullmatch(name)) or (is_class and not is_standard)


def _needs_code(path: Path, role: str, what: str) -> InputError:
    remedy = "If you trust it, pass --allow-pickle. Or save only tensors, as in a state_dict()."
    return bad_input(f"The {role} {path} holds {what}, and loading that could run code", remedy)
