"""From what a user names, be it a file, a folder or a pattern, to the files."""

import glob
import os
import re
from pathlib import Path
from urllib.parse import unquote

from holdall.errors import InputError

_NOT_DATA = re.compile(
    r"(?i)\..*|_(?!.*\.(csv|tsv|jsonl|parquet)\b).*|(readme|licen[cs]e)(\.(txt|rst|html))?|.*\.(md|crc)"
    r"|manifest\.json|thumbs\.db|desktop\.ini"
)
_PARTITION = re.compile(r"([^\W\d]\w*)=(.*)")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def files_of(given: str) -> list[Path]:
    """In the order that a person would count them: day_2 before day_10."""
    path = Path(given).expanduser()
    if path.is_file():
        return [path]
    if path.exists():
        files = _files_in(path)
    elif glob.escape(given) != given:
        matches = [each for each in map(Path, glob.glob(str(path), recursive=True)) if _is_data(each)]
        files = list({file: None for each in matches for file in ([each] if each.is_file() else _files_in(each))})
    else:
        raise InputError(f"{given} does not exist; check the path")
    if not (files := [file for file in files if file.stat().st_size]):
        raise InputError(f"there is no file with data in {given}; check the path")
    return sorted(
        files, key=lambda file: [int(x) if n % 2 else x for n, x in enumerate(re.split("([0-9]+)", str(file)))]
    )


def partition_of(file: Path, given: str) -> dict[str, str | None]:
    """The columns that folders such as `day=3` stand for. Those above a file or folder that was named do not count."""
    named = Path(given).expanduser()
    folders = file.relative_to(named).parts[:-1] if named.exists() else file.parts[:-1]
    pairs = (found.groups() for folder in folders if (found := _PARTITION.fullmatch(folder)))
    return {name: None if value == _NO_VALUE else unquote(value) for name, value in pairs}


def _files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is a pipe, a device or a broken link; give a file, which can be read twice")
    entries = [each for each in folder.iterdir() if _is_data(each)]
    looping = [
        each for each in entries if each.is_symlink() and folder.resolve().is_relative_to(os.path.realpath(each))
    ]
    return [file for each in entries if each not in looping for file in ([each] if each.is_file() else _files_in(each))]


def _is_data(path: Path) -> bool:
    """Not so what tools leave beside it, such as _SUCCESS, nor a model or its checkpoint."""
    manifest = path / "manifest.json"
    return not _NOT_DATA.fullmatch(path.name) and not (manifest.is_file() and b'"holdall-' in manifest.read_bytes())
