"""Small files for the tests of reading and encoding."""

import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from holdall.data import open_source, prepare


def write(path, content):
    """Text or bytes as they are; columns in the format that the name ends in."""
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(content), path)
    else:
        arrow_csv.write_csv(pa.table(content), path)
    return path


def read(path):
    source = open_source(path)
    return [row for batch in source.batches(source.names) for row in batch.columns.to_pylist()]


def prepared(path, *, label="y", drop=(), seed=0):
    return prepare(open_source(path), label, drop=drop, seed=seed, progress=lambda *_: None)
