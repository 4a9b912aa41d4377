"""Tell a file's format from its first bytes, since names are often wrong."""

from pathlib import Path

from holdall.data.delimited import DelimitedSource
from holdall.data.parquet import ParquetSource
from holdall.data.source import Source
from holdall.errors import InputError

COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2", b"\x04\x22\x4d\x18": "lz4"}
UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\xfd7zXZ": "an xz archive",
    b"ARROW1": "an Arrow file",
    b'{"': "JSON",
    b"[{": "JSON",
}


def open_source(path: Path) -> Source:
    """Open a CSV, TSV or Parquet file and read its column names."""
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path")
    if not path.is_file():
        raise InputError(f"{path} is a folder or a pipe; give one CSV, TSV or Parquet file")
    with path.open("rb") as file:
        magic = file.read(8)
    if magic.startswith(b"PAR1"):
        return ParquetSource(path)
    if what := _match(magic, UNREADABLE):
        raise InputError(f"{path} is {what}; save its table as CSV, TSV or Parquet")
    return DelimitedSource(path, _match(magic, COMPRESSIONS))


def _match(magic: bytes, meanings: dict[bytes, str]) -> str | None:
    return next((meaning for start, meaning in meanings.items() if magic.startswith(start)), None)
