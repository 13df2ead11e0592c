"""Whether a path can be written, and what to tell the user when it cannot."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fx2onnx.core.errors import Problem, SaveError

_FREE_SPACE = "Free some space, or choose a path on another disk."
_OTHER_PLACE = "Choose a path that you may write to."
_REMEDIES = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Choose a disk that takes larger files, or raise the limit on file size.",
    errno.ENOENT: "Create its folder first, or choose another path.",
    errno.ENOTDIR: "Part of the path is a file, not a folder. Choose another path.",
    errno.EISDIR: "Give the name of a file, such as model.onnx.",
    errno.ELOOP: "The path is a link that leads back to itself. Remove it, or choose another path.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
}


def check_destination(destination: str | bytes | os.PathLike[str]) -> None:
    """Raises the SaveError that saving there would, so that it can come before the slow work."""
    path = path_of(destination)
    with as_save_error(destination):
        if path.is_dir() or os.fsdecode(destination).endswith(("/", os.sep)):
            raise OSError(errno.EISDIR, "It names a folder")
        with suppress(FileNotFoundError):
            path.stat()  # fails on a loop of links and on too long a name, which `exists` may hide
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "The file is read-only")
        if not is_device(path):
            tempfile.TemporaryFile(dir=real_path(path).parent).close()


def path_of(destination: str | bytes | os.PathLike[str]) -> Path:
    """The destination as a path. Raises SaveError if no file can have that name."""
    try:
        if b"\0" in os.fsencode(destination):
            raise ValueError("it holds a null character")
    except (TypeError, ValueError) as error:
        raise SaveError.of(
            Problem(f"Cannot write {destination!r}: {error}", None, "Give another path.")
        ) from None
    return Path(os.fsdecode(destination))


def real_path(path: Path) -> Path:
    """The file behind any links: replacing that one keeps the links working."""
    return Path(os.path.realpath(path))


def is_device(path: Path) -> bool:
    """Whether the path is a pipe or a device, such as /dev/null, which must never be replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextmanager
def as_save_error(destination: object) -> Iterator[None]:
    """Turns an OSError in the block into a SaveError with a remedy."""
    try:
        yield
    except SaveError:
        raise
    except OSError as cause:
        what = f"Cannot write {destination}: {cause.strerror or cause}"
        error = SaveError.of(Problem(what, None, _REMEDIES.get(cause.errno or 0, _OTHER_PLACE)))
        error.errno = cause.errno
        raise error from cause
