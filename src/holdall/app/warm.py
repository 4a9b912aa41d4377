"""The warming job: compile now what a deployment would compile on its first call."""

from pathlib import Path

from holdall.app.saved import open_model
from holdall.codegen import cache
from holdall.kernels.cpu.columns import find_bytes, find_places
from holdall.kernels.cpu.hashing import hash_strings


def warm(path: Path) -> Path:
    """Returns the folder that now holds the kernels."""
    with cache.insisting() as folder:
        model, encoding = open_model(path)
        model._native  # noqa: B018
        if encoding:
            for kernel in (hash_strings, find_bytes, find_places):
                kernel.compiled(None)
    return folder
