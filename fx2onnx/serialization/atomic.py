"""Replaces a set of files all together or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(paths: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Streams whose content takes the place of `paths` when the block ends without an error.

    The first path is the one that readers open, and it may refer to the others.
    """
    drafts = [_beside(path, "new") for path in paths]
    try:
        with ExitStack() as stack:
            streams: list[BinaryIO] = [stack.enter_context(draft.open("xb")) for draft in drafts]
            yield streams
            for stream, draft, path in zip(streams, drafts, paths):
                if path.exists():
                    shutil.copymode(path, draft)
                    # Waiting for the disk is slow, and needed only when a power cut could cost a good file.
                    stream.flush()
                    os.fsync(stream.fileno())
        if len(paths) == 1:
            os.replace(drafts[0], paths[0])
        else:
            swap(drafts, paths)
    finally:
        _remove(drafts)


def swap(drafts: Sequence[Path], paths: Sequence[Path]) -> None:
    """Moves drafts into place. The first leaves first and arrives last, so no reader mixes old with new."""
    backups = [_beside(path, "old") for path in paths]
    moves = list(zip(drafts, paths, backups))
    try:
        for _, path, backup in moves:
            if os.path.lexists(path):
                os.rename(path, backup)
        for draft, path, _ in reversed(moves):
            os.replace(draft, path)
    finally:
        # Ctrl-C can come between any two steps, so the disk says how far they got.
        if os.path.lexists(drafts[0]):
            for draft, path, backup in reversed(moves):
                if not os.path.lexists(draft):
                    path.unlink()
                if os.path.lexists(backup):
                    os.rename(backup, path)
        _remove(backups)


def _beside(path: Path, suffix: str) -> Path:
    """An unused name on the same disk, short enough whatever the length of `path`'s own."""
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(6)}.{suffix}")


def _remove(paths: Sequence[Path]) -> None:
    try:
        for path in paths:
            path.unlink(missing_ok=True)
    except KeyboardInterrupt:  # it must not cut short the cleaning up
        _remove(paths)
        raise
