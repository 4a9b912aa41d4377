"""A feature is one way to read a column, fitted to the training rows. Each has an embedding table."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from holdall.data.cells import Ids, as_ids, as_lists, as_numbers
from holdall.data.examples import Encoded

Kind = Literal["number", "id", "list"]

QUANTILES = 32  # more follow a sharper curve; fewer leave more rows to learn each step from
MIN_COUNT = 2  # a row fitted to a single example only memorises it, and such ids are most of a click log's


@dataclass(frozen=True)
class NumberFeature:
    """A number as its place among the training rows' quantiles, so neither scale nor outliers matter.

    The place is a dense input, and its whole part picks a table row. A missing number has the last row.
    """

    kind: ClassVar[Kind] = "number"
    column: str
    knots: NDArray[np.float64]  # finite and strictly increasing; at least one

    @classmethod
    def fit(cls, column: str, numbers: NDArray[np.float64]) -> Self:
        return cls(column, quantile_knots(numbers))

    @property
    def table_rows(self) -> int:
        return len(self.knots) + 1

    def read(self, cells: pa.Array) -> Encoded:
        return self.encode(as_numbers(cells))

    def encode(self, numbers: NDArray[np.float64]) -> Encoded:
        count, missing = len(self.knots), np.isnan(numbers)
        rows = np.where(missing, count, np.searchsorted(self.knots[:-1], numbers))
        dense = np.where(missing, 0.0, np.interp(numbers, self.knots, np.linspace(-1.0, 1.0, count)).clip(-1, 1))
        return Encoded(
            rows,
            np.ones(len(numbers), np.int32),
            dense.astype(np.float32),
            missing=int(missing.sum()),
            outside=int(((numbers < self.knots[0]) | (numbers > self.knots[-1])).sum()),
        )


@dataclass(frozen=True)
class IdFeature:
    """An id, or a list of them, as 64-bit hashes. It is the table's id map that gives them rows."""

    kind: Literal["id", "list"]
    column: str

    def read(self, cells: pa.Array) -> Encoded:
        return self.encode(as_lists(cells) if self.kind == "list" else as_ids(cells))

    def encode(self, ids: Ids) -> Encoded:
        return Encoded(ids.hashes, ids.lengths)


Feature = NumberFeature | IdFeature


def quantile_knots(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """The distinct values found at evenly spaced ranks, or all of them where they are few."""
    values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    if len(values) <= QUANTILES + 1:
        return values
    # A value that fills most rows, such as 0, needs one knot and would otherwise take most of them.
    ranks = np.cumsum(np.minimum(counts, max(1, (counts.sum() - counts.max()) // QUANTILES)))
    return np.unique(values[np.searchsorted(ranks, np.linspace(0, ranks[-1], QUANTILES + 1))])
