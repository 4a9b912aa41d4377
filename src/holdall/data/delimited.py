"""CSV and TSV files, plain or compressed.

pyarrow reads the rows, all as text: what a cell means is decided later, so no id is ever mistaken for a number.
The standard library reads the header and, once something is known to be wrong, finds the line.
"""

import codecs
import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv as arrow_csv

from holdall.data.cells import holds_byte
from holdall.data.source import Source
from holdall.errors import InputError

SEPARATORS = ",\t;|"  # the earlier wins a tie
SNIFFED_ROWS = 50
BLOCK_BYTES = 4 << 20  # a batch's share of the file, and so also the longest row

Record = tuple[int, list[str]]  # the line that a row starts on, from 1, and its cells


class DelimitedSource(Source):
    def __init__(self, path: Path, compression: str | None) -> None:
        self.path = path
        self._compression = compression
        with self._open() as (_, stream):
            head = stream.read(1024)
        self._encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
        if "\0" in head.decode(self._encoding, errors="ignore"):
            raise InputError(f"{path} is not a text file that holdall reads; save it as UTF-8 CSV, TSV or Parquet")
        self._separator = max(SEPARATORS, key=self._fit)
        self._header_line, header = next(self._records(self._separator), (0, []))
        if not header:
            raise InputError(f"{path} is empty; it needs a header that names the columns, then the rows")
        self.names = [name.strip() or f"column {place}" for place, name in enumerate(header, 1)]
        self._check_record(self._header_line, header)

    def locate(self, row: int) -> str:
        line, _ = next(islice(self._records(self._separator), row + 1, None))
        return f"line {line}"

    def _read(self, names: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        if len(list(islice(self._records(self._separator), 2))) < 2:
            return  # pyarrow refuses a lone header that has no line end
        places = [self.names.index(name) for name in names]
        size, checked = self.path.stat().st_size, False
        with self._open() as (file, stream):
            try:
                for blocks, batch in enumerate(self._arrow_reader(stream), 1):
                    # A line break in a cell is legal, but is also how a stray quote swallows the rows after it.
                    if not checked and any(holds_byte(cells, b"\n\r") for cells in batch.columns):
                        self._check_records()
                        checked = True
                    done = min(blocks * BLOCK_BYTES, file.tell()) / size  # the file is read ahead of the batches
                    yield batch.select(places).rename_columns(list(names)), done
            except (pa.ArrowInvalid, UnicodeError) as error:
                self._check_records()
                raise InputError(f"{self.path} cannot be read as a table ({error})") from None

    def _arrow_reader(self, stream: pa.NativeFile) -> arrow_csv.CSVStreamingReader:
        keys = [str(place) for place in range(len(self.names))]  # the real names may repeat
        return arrow_csv.open_csv(
            stream,
            arrow_csv.ReadOptions(
                column_names=keys,
                skip_rows=self._header_line - 1,
                skip_rows_after_names=1,
                block_size=BLOCK_BYTES,
                encoding=self._encoding,
            ),
            arrow_csv.ParseOptions(
                delimiter=self._separator, newlines_in_values=True, ignore_empty_lines=len(keys) > 1
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )

    @contextmanager
    def _open(self) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
        """The file, and its bytes once decompressed. pyarrow closes both when its read-ahead lets go of them."""
        try:
            file = pa.OSFile(str(self.path))
            yield file, pa.input_stream(file, compression=self._compression)
        except OSError as error:
            raise InputError(f"{self.path} is damaged or cut short; copy it again ({error})") from None

    def _fit(self, separator: str) -> tuple[bool, float, int]:
        """How well a separator explains the first rows: it splits the header, rows agree, and into many cells."""
        widths = [len(cells) for _, cells in islice(self._records(separator), SNIFFED_ROWS)]
        if not widths or widths[0] == 1:
            return False, 0.0, 0
        return True, widths.count(widths[0]) / len(widths), widths[0]

    def _records(self, separator: str, *, strict: bool = False) -> Iterator[Record]:
        """The header, then the same rows as pyarrow yields. A blank line is a row only under a one-name header."""
        csv.field_size_limit(max(csv.field_size_limit(), BLOCK_BYTES))
        encoding, errors = ("utf-8-sig", "surrogateescape") if self._encoding == "utf-8" else ("utf-16", "replace")
        with self._open() as (_, stream), io.TextIOWrapper(stream, encoding, errors, newline="") as text:
            reader = csv.reader(text, delimiter=separator, strict=strict)
            line, width = 1, 0
            try:
                for cells in reader:
                    width = width or len(cells)
                    if cells or width == 1:
                        yield line, cells or [""]
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{self.path}, line {line}: a quote is not closed where its cell ends, or the row is too long "
                    f'({error}); write a quote inside a quoted cell as ""'
                ) from None

    def _check_records(self) -> None:
        """Raise for the first malformed row, if there is one."""
        for line, cells in self._records(self._separator, strict=True):
            self._check_record(line, cells)

    def _check_record(self, line: int, cells: list[str]) -> None:
        if len(cells) != len(self.names):
            found = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
            raise InputError(
                f"{self.path}, line {line}: {found} where the header on line {self._header_line} has "
                f"{len(self.names)}; mend the line, and quote any cell that holds {self._separator!r}"
            )
        try:
            "".join(cells).encode()  # bytes that did not decode became lone surrogates, which do not encode
        except UnicodeEncodeError:
            raise InputError(f"{self.path}, line {line}: the text is not UTF-8; save the file as UTF-8") from None
