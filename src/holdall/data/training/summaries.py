"""Two summaries of a stream, each in bounded memory. Neither depends on how the stream was cut into batches."""

from collections.abc import Callable
from math import ceil, sqrt

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from holdall.kernels.cpu.columns import count_hashes

SKETCHED = 1 << 14  # hashes; the error of an estimate is about one over the root of this


class Reservoir:
    """All rows or, if they are more than `most`, a random half to whole of that many, in their order.

    Each row draws a ticket, and those below a bar stay. The bar halves whenever too many have.
    """

    def __init__(self, most: int) -> None:
        self._most, self._bar, self._random = most, 1.0, np.random.default_rng(0)
        self._kept: list[pa.RecordBatch] = []
        self._tickets = np.zeros(0)

    def offer(self, count: int, take: Callable[[NDArray[np.int64]], pa.RecordBatch]) -> None:
        drawn = self._random.random(count)
        if len(rows := np.flatnonzero(drawn < self._bar)) or not self._kept:
            self._kept.append(take(rows))
            self._tickets = np.concatenate([self._tickets, drawn[rows]])
        while len(self._tickets) > self._most:
            self._bar /= 2
            staying = self._tickets < self._bar
            pieces = np.split(staying, np.cumsum([*map(len, self._kept)]))
            self._kept = [
                pa.concat_batches([kept.filter(piece) for kept, piece in zip(self._kept, pieces, strict=False)])
            ]
            self._tickets = self._tickets[staying]

    def rows(self) -> pa.RecordBatch:
        return pa.concat_batches(self._kept)


class Sketch:
    """How many distinct hashes there are, and how many of them occur twice or more.

    It counts just those that start with `level` zero bits. So below SKETCHED, its figures are exact.
    """

    def __init__(self) -> None:
        self._level, self._room = 0, SKETCHED
        self._keys, self._counts = np.zeros(2 * SKETCHED, np.uint64), np.zeros(2 * SKETCHED, np.uint8)

    def add(self, hashes: NDArray[np.integer]) -> None:
        while len(hashes):
            bar = 2 ** (64 - self._level) - 1
            done, self._room = count_hashes(hashes.view(np.uint64), bar, self._keys, self._counts, self._room)
            hashes = hashes[done:]
            if not self._room:
                hashes = np.concatenate([np.repeat(self._keys, self._counts), hashes.view(np.uint64)])
                self._level, self._room, self._counts[:] = self._level + 1, SKETCHED, 0

    @property
    def distinct(self) -> int:
        return SKETCHED - self._room << self._level

    @property
    def repeated(self) -> int:
        return self._twice << self._level

    @property
    def most_repeated(self) -> int:
        """A bound that chance does not pass: six standard deviations, and room for a few that it missed."""
        return ceil(self._twice + 6 * sqrt(self._twice) + 30) << self._level if self._level else self._twice

    @property
    def _twice(self) -> int:
        return int(np.count_nonzero(self._counts == 2))
