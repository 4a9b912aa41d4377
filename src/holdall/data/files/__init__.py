"""Open whatever holds a table. A file's format is told from its first bytes, since names are often wrong."""

import os
import re
from pathlib import Path
from typing import Any

from holdall.data.files.columnar import InMemory, Parquet
from holdall.data.files.delimited import Delimited
from holdall.data.files.json_lines import JsonLines
from holdall.data.files.options import Expected, Reading
from holdall.data.files.paths import files_of, partition_of
from holdall.data.files.text import TextFile, starting
from holdall.data.source import Part, Source
from holdall.errors import InputError

__all__ = ["Expected", "Reading", "open_source", "paths_in"]

UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\xfd7zXZ": "an xz archive",
    b"ARROW1": "an Arrow file",
}
FORMATS = "CSV, TSV, JSON Lines or Parquet"


def paths_in(data: Any) -> list[str]:
    """None if `data` is a table in memory."""
    items = data if isinstance(data, list | tuple) else [data]
    return [*map(os.fspath, items)] if all(isinstance(each, str | os.PathLike) for each in items) else []


def open_source(data: Any, expected: Expected, reading: Reading) -> Source:
    """`data` is one or more files, folders or patterns, or else an Arrow table or a DataFrame."""
    if not (paths := paths_in(data)):
        part = InMemory(data, expected)
        return Source(part.title, [part], reading.decimal)
    parts: dict[Path, Part] = {}
    for given in paths:
        for file in files_of(given):
            if file.resolve() in parts:
                raise InputError(f"{file} is given twice; name each file once")
            parts[file.resolve()] = opened = _open(file, expected, reading)
            opened.constants = partition_of(file, given)
    title = paths[0] + (f" and {len(paths) - 1:,} more" if paths[1:] else "")
    return Source(title, [*parts.values()], reading.decimal)


def _open(path: Path, expected: Expected, reading: Reading) -> Part:
    with path.open("rb") as stream:
        magic = stream.read(8)
    if magic.startswith(b"PAR1"):
        return Parquet(path)
    if what := starting(magic, UNREADABLE):
        raise InputError(f"{path} is {what}; save its table as {FORMATS}")
    file = TextFile(path, reading.encoding)
    head = file.head()
    if "\0" in head[:1024]:
        raise InputError(f"{path} is not a text file that holdall reads; save it as {FORMATS}")
    if re.match(r'\s*\[\s*\{\s*"|\s*\{[ \t]*[\r\n]\s*"', head):
        raise InputError(f"{path} is one JSON document; write it as JSON Lines, with each row on a line of its own")
    objects = [bool(re.match(r'\s*\{\s*["}].*(?<=\})\s*$', line)) for line in head.split("\n", 20)[:20] if line.strip()]
    if re.match(r'\s*\{\s*["}]', head) or 2 * sum(objects) > len(objects):  # the first line may be a bad row
        return JsonLines(file)
    return Delimited(file, head, expected, reading)
