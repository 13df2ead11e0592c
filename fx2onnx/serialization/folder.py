"""Writes a folder of graphs, which replaces what an earlier export left all together or not at all."""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import onnx_ir as ir

from fx2onnx.core.errors import Problem, SaveError
from fx2onnx.serialization.atomic import swap
from fx2onnx.serialization.destination import as_save_error, path_of, real_path
from fx2onnx.serialization.layout import Layout, size_of
from fx2onnx.serialization.streaming import Progress, Writer

# Lists what an export wrote, so that the next one can tell its leftovers from the user's own files.
_MANIFEST = ".fx2onnx.json"
# A browser reads a file into one ArrayBuffer, and Chrome's largest is a little under 2 GiB.
_LARGEST_FILE = 2_000_000_000


@contextmanager
def replacing_folder(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """An empty folder, whose files go to `destination` when the block ends without an error."""
    folder = real_path(path_of(destination))
    if not os.fspath(destination) or (os.path.exists(folder) and not folder.is_dir()):
        what = f"Cannot write {os.fspath(destination)!r}: it is not a folder"
        raise SaveError.of(Problem(what, None, "Give the name of a folder."))
    # Inside the folder if there is one, as that may be a disk of its own.
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    draft = nearest / f".fx2onnx.{secrets.token_hex(6)}.new"
    try:
        with as_save_error(destination):
            draft.mkdir()
        yield draft
        with as_save_error(destination):
            names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
            (draft / _MANIFEST).write_text(json.dumps(names, indent=2))
            if folder.exists():
                _move_into(folder, draft, names)
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def save_sharing_weights(graphs: Mapping[Path, ir.Model], progress: Progress) -> list[Path]:
    """Writes graphs that have the same weights into a draft. Returns their external data files, if any.

    Those lie beside the last graph, which is in the others' folder or below it. They are never links,
    which `onnx.load` and OpenVINO refuse. A graph without them is a link if it is the first one again.
    """
    first, last = next(iter(graphs)), list(graphs)[-1]

    def data_file(index: int) -> Path:
        return last.with_name(f"{last.name}_data_{index}" if index else f"{last.name}_data")

    def location(folder: Path, index: int) -> str:
        return data_file(index).relative_to(folder).as_posix()

    layouts = {model: Layout(model) for model in set(graphs.values())}
    files = {path: layouts[model].single_file() for path, model in graphs.items()}
    links, data_files = [path for path in graphs if path != first and graphs[path] is graphs[first]], []
    if size_of(files[first]) > _LARGEST_FILE:
        for path, model in graphs.items():
            files[path], weights = layouts[model].with_data_files(
                partial(location, path.parent), _LARGEST_FILE
            )
        links, data_files = [], [data_file(index) for index in range(len(weights))]
        files |= zip(data_files, weights)

    writer = Writer(sum(size_of(parts) for path, parts in files.items() if path not in links), progress)
    for path, parts in files.items():
        path.parent.mkdir(exist_ok=True)
        if path in links:
            _link(path, first)
        else:
            with path.open("xb") as stream:
                writer.write(parts, stream)
    return data_files


def _link(path: Path, target: Path) -> None:
    try:
        path.symlink_to(os.path.relpath(target, path.parent))
    except OSError:  # Windows and some disks have no links
        shutil.copyfile(target, path)


def _move_into(folder: Path, draft: Path, names: list[str]) -> None:
    leftovers = _written_before(folder) - {folder / name for name in names}
    # Graphs leave first and arrive last, so that none is ever beside another export's weights.
    names = sorted([*names, _MANIFEST], key=lambda name: not name.endswith(".onnx"))
    paths = [folder / name for name in names]
    if taken := next((path for path in paths if path.is_dir()), None):
        raise OSError(errno.EEXIST, f"{taken} is a folder")
    missing = sorted({path.parent for path in paths if not path.parent.is_dir()})
    try:
        for parent in missing:
            parent.mkdir(parents=True)
        swap([draft / name for name in names], paths)
    except BaseException:
        for parent in reversed(missing):
            with suppress(OSError):
                parent.rmdir()
        raise
    for path in leftovers:
        with suppress(OSError):  # the new model is in place and does not need it gone
            path.unlink()


def _written_before(folder: Path) -> set[Path]:
    try:
        paths = {folder / name for name in json.loads((folder / _MANIFEST).read_bytes())}
        return {
            path for path in paths if real_path(path.parent) == path.parent and path.is_relative_to(folder)
        }
    except (OSError, ValueError, TypeError):
        return set()
