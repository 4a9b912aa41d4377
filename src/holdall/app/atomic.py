"""Writes that a reader sees whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from holdall.errors import InputError


def require_writable(path: Path) -> None:
    """Raise now, not after the work, unless `path` can be made along with any folders above it."""
    path = path.resolve()
    folder = path if path.is_dir() else next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}, since {folder} is not a folder you may write to; choose another --out")


def temporary_beside(path: Path) -> Path:
    """A hidden, unused name on the same file system, which a rename needs in order to be atomic."""
    return path.with_name(f".holdall-{secrets.token_hex(6)}.tmp")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block finishes, and leaves no trace if it does not."""
    path = path.resolve()  # write through a link, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_beside(path)
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
