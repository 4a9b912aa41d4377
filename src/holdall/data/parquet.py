"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from holdall.data.source import Source
from holdall.errors import InputError

BATCH_ROWS = 65_536  # larger batches spread Python's cost over more rows, and take more memory


class ParquetSource(Source):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self._stored_names: list[str] = file.schema_arrow.names
        self.names = [name.strip() for name in self._stored_names]

    def locate(self, row: int) -> str:
        return f"row {row + 1}"

    def _read(self, names: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        stored = [self._stored_names[self.names.index(name)] for name in names]
        with self._open() as file:
            rows = 0
            for batch in file.iter_batches(BATCH_ROWS, columns=stored):
                rows += batch.num_rows
                yield batch.select(stored).rename_columns(list(names)), rows / max(file.metadata.num_rows, 1)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self.path, page_checksum_verification=True) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{self.path} is a damaged Parquet file; write or copy it again ({error})") from None
