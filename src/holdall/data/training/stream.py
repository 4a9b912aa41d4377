"""The second pass and all later ones: the source is encoded into a cache, and read from there in shuffled windows."""

from collections.abc import Callable, Generator, Iterator
from itertools import pairwise
from math import ceil, inf
from pathlib import Path
from zlib import crc32

import numpy as np
import pyarrow as pa

from holdall.data.batch import BadRows, Batch
from holdall.data.cells.text import Mask
from holdall.data.encoding import LABEL, WEIGHT, Encoding, Rows
from holdall.data.source import Progress, Source
from holdall.data.targets import Classes, Targets
from holdall.data.training import survey as surveying
from holdall.data.training.cache import Cache
from holdall.data.training.split import Split
from holdall.data.training.summaries import Reservoir
from holdall.data.training.survey import Survey
from holdall.errors import InputError

WINDOW_VALUES = 8_000_000  # in the rows that are shuffled together; more mix better, and take 16 bytes each
WINDOW_CHUNKS = (4, 64)
JUDGING_ROWS = 200_000  # of more held-out rows, a sample is kept
DRIFT = 2.0  # a window whose odds of a positive are off by this factor would pull the model astray


class Stream:
    """The rows of one job. Training may start on the first windows while the rest are still being parsed."""

    def __init__(
        self, encoding: Encoding, survey: Survey, split: Split, *, weight: str | None, skip: bool, values_a_row: float
    ) -> None:
        self._encoding, self._survey, self._split, self._weight = encoding, survey, split, weight
        self._mean_weight = survey.classes.weights.sum() / survey.rows
        self._held, self._held_classes, self._held_where = Reservoir(JUDGING_ROWS), Classes(), "the held-out rows"
        self.bad_rows = BadRows(skip=skip)
        self.training_rows = 0  # so far
        self.held_out_checksum = 0  # of rows from another source
        self._chunks = len(survey.positives)
        most = int(np.clip(WINDOW_VALUES / values_a_row // surveying.CHUNK_ROWS, *WINDOW_CHUNKS))
        self.windows = ceil(self._chunks / most)  # in an epoch

    @property
    def held_out_rows(self) -> int:
        """So far."""
        return int(self._held_classes.rows.sum())

    def hold_out(self, source: Source, progress: Progress) -> None:
        """Judge by another source's rows. It needs no weights."""
        weight = self._weight if self._weight and source.has(self._weight) else None
        targets = Targets(self._encoding.label, weight)
        for batch in source.batches([*self._encoding.kinds, *targets.columns]):
            rows, _, _ = self._encoded(batch, targets, self._mean_weight if weight else 1.0)
            self._keep(rows.filter(self.bad_rows.good_of(batch)))
            progress("Reading the validation rows", batch.done)
        self._held_classes.require(1, str(source), "give another --valid")
        for array in self._encoding.examples(held := self._held.rows()):
            self.held_out_checksum = crc32(array.data, self.held_out_checksum)
        self.held_out_checksum = crc32(np.asarray(held[LABEL]).data, self.held_out_checksum)

    def start(self, source: Source, folder: Path) -> None:
        self._cache = Cache(self._in_chunks(self._training_rows(source)), folder)

    def close(self) -> None:
        self._cache.close()

    def check(self) -> None:
        self._cache.check()

    def window(self, epoch: int, number: int, seed: int, progress: Progress) -> Rows:
        """Shuffled. In the first epoch the windows follow the source, unless its order has to do with the label."""
        order = np.arange(self._chunks)
        if epoch or self._drifts():
            np.random.default_rng([seed, epoch]).shuffle(order)
        chunks = np.sort(np.array_split(order, self.windows)[number])
        self._cache.wait(chunks[-1] + 1, self._waiting(progress))
        rows = pa.concat_batches([*map(self._cache.read, chunks)])
        return rows.take(np.random.default_rng([seed, epoch, number, 1]).permutation(len(rows)))

    def held_out(self, progress: Progress) -> Rows:
        """They may lie anywhere in the source, so this waits for all of it."""
        self._cache.wait(inf, self._waiting(progress))
        self._held_classes.require(1, self._held_where, "give more rows, or a --valid file")
        if not self.training_rows:
            raise InputError(f"no row is left to learn from; {'; '.join(self.bad_rows.warnings()[:2])}")
        rows = self._held.rows()
        Classes().add(np.asarray(rows[LABEL]), np.asarray(rows[WEIGHT])).require(1, self._held_where, "give --valid")
        return rows

    def _waiting(self, progress: Progress) -> Callable[[], None]:
        return lambda: progress("Encoding", len(self._cache) / self._chunks)

    def _drifts(self) -> bool:
        windows = np.array_split(np.array(self._survey.positives), self.windows)
        rows = np.array([len(each) for each in windows]) * surveying.CHUNK_ROWS
        rows[-1] -= rows.sum() - self._survey.rows
        positives = np.array([each.sum() for each in windows])
        odds = np.log((positives + 10) / (rows - positives + 10))  # the 10 keeps rare classes from seeming to drift
        return bool(np.abs(odds - np.median(odds)).max() > np.log(DRIFT) or np.ptp(odds) > 2 * np.log(DRIFT))

    def _encoded(self, batch: Batch, targets: Targets, mean_weight: float) -> tuple[Rows, Mask, Mask]:
        """And the labels, and which rows the survey counted."""
        labels, weights = targets.read(batch)
        counted = ~batch.bad()
        rows = self._encoding.encode(batch).append_column(LABEL, pa.array(labels))
        return (
            rows.append_column(WEIGHT, pa.array((weights / np.float64(mean_weight)).astype(np.float32))),
            labels,
            counted,
        )

    def _keep(self, held: Rows) -> None:
        self._held.offer(len(held), held.take)
        self._held_classes.add(np.asarray(held[LABEL]), np.asarray(held[WEIGHT]))

    def _training_rows(self, source: Source) -> Generator[tuple[Rows, np.ndarray]]:
        """Batch by batch, each with the row numbers that the survey gave them."""
        targets, passed = Targets(self._encoding.label, self._weight), 0
        names = dict.fromkeys([*self._encoding.kinds, *targets.columns, *filter(None, [self._split.column])])
        for batch in source.batches([*names]):
            rows, labels, counted = self._encoded(batch, targets, self._mean_weight)
            held = self._split.choose(batch, labels, counted)
            good = self.bad_rows.good_of(batch)
            self._keep(rows.filter(good & held))
            self.training_rows += int((good & ~held).sum())
            numbers = passed + np.cumsum(counted) - 1
            passed += int(counted.sum())
            if passed > self._survey.rows:
                break
            yield rows.filter(good & ~held), numbers[good & ~held]
        if passed != self._survey.rows:
            raise InputError(f"{source} changed while it was being read; train once it is complete")

    def _in_chunks(self, batches: Iterator[tuple[Rows, np.ndarray]]) -> Generator[Rows]:
        """A chunk has what is left of so many of the survey's rows, so it does not depend on the format."""
        pieces: list[Rows] = []
        made = 0
        for rows, numbers in batches:
            ends = (
                np.arange(made + 1, numbers[-1] // surveying.CHUNK_ROWS + 1 if len(rows) else 0) * surveying.CHUNK_ROWS
            )
            cuts = [0, *np.searchsorted(numbers, ends)]
            for start, end in pairwise(cuts):
                yield pa.concat_batches([*pieces, rows[start:end]])
                pieces, made = [], made + 1
            pieces.append(rows[cuts[-1] :])
        yield pa.concat_batches(pieces)
        for _ in range(made + 1, self._chunks):
            yield pieces[0][:0]
