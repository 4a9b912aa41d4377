"""A file of named columns, read as a stream of Arrow batches, and errors that point into it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from holdall.errors import InputError

T = TypeVar("T")

NAMES_SHOWN = 12  # enough to recognise a header, few enough for one line


class BadCell(Exception):
    """A cell cannot be read. `Batch.read` adds the file, line and column that its raiser does not know."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


class Source(ABC):
    """A table on disk. It can be read any number of times."""

    path: Path
    names: list[str]

    @abstractmethod
    def locate(self, row: int) -> str:
        """Where a person finds this row, counted from 0: "line 7" or "row 6". May be slow."""

    @abstractmethod
    def _read(self, names: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        """These columns, batch by batch, each with the share of the file read so far."""

    def batches(self, names: Sequence[str]) -> Iterator["Batch"]:
        """Every row of these columns, in order. No batch is empty."""
        self.require(names)
        first_row = 0
        for columns, done in self._read(names):
            if columns.num_rows:
                yield Batch(self, columns, first_row, done)
                first_row += columns.num_rows

    def require(self, names: Sequence[str]) -> None:
        """Raise unless each name belongs to exactly one column."""
        for name in names:
            if name not in self.names:
                raise InputError(f"{self.path} has no column {name!r}; {self._suggest(name)}")
            if self.names.count(name) > 1:
                raise InputError(f"{self.path} has more than one column named {name!r}; rename all but one")

    def _suggest(self, name: str) -> str:
        folded = {other.casefold(): other for other in self.names}
        if close := get_close_matches(name.casefold(), folded, n=1, cutoff=0.8):
            return f"did you mean {folded[close[0]]!r}?"
        shown = ", ".join(quote(other) for other in self.names[:NAMES_SHOWN])
        more = len(self.names) - NAMES_SHOWN
        return f"its header names {shown}" + (f" and {more} more" if more > 0 else "")


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a source."""

    source: Source
    columns: pa.RecordBatch
    first_row: int
    done: float  # the share of the file read so far, for progress bars

    def __len__(self) -> int:
        return int(self.columns.num_rows)

    def read(self, name: str, parse: Callable[[pa.Array], T]) -> T:
        """Parse one column, and say where if a cell is bad."""
        try:
            return parse(self.columns[name])
        except BadCell as bad:
            place = self.source.locate(self.first_row + bad.index)
            raise InputError(f"{self.source.path}, {place}, column {name!r}: {bad}") from None


def quote(text: str, limit: int = 40) -> str:
    """A piece of a user's file, fit for a one-line message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
