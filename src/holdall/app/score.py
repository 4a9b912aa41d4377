"""The scoring jobs. Both stream the file through one `Scorer`, so they cannot disagree."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from holdall.app.metrics import Logits, Metrics, probabilities
from holdall.app.saved import TrainedModel
from holdall.data import Batch, Examples, LabelReader, Progress, open_source, require_both_classes
from holdall.errors import InputError
from holdall.graph.stored.atomic import replacing, require_writable

NEARLY_ALL = 0.9  # rare ids and outliers seldom get this far; ids spelled another way and other units do


@dataclass(frozen=True)
class Scored:
    rows: int
    mostly_unseen: dict[str, float]  # column -> the share of its ids that the model has no row for
    mostly_missing: dict[str, float]  # column of numbers -> the share of its rows that have none
    mostly_outside: dict[str, float]  # column -> the share of its numbers outside the training range


class _Tally:
    """For each column, how many of its values are odd in one way."""

    def __init__(self) -> None:
        self._odd, self._total = Counter[str](), Counter[str]()

    def add(self, column: str, odd: int, total: int) -> None:
        self._odd[column] += odd
        self._total[column] += total

    def nearly_all(self) -> dict[str, float]:
        shares = {column: odd / self._total[column] for column, odd in self._odd.items() if odd}
        return {column: share for column, share in shares.items() if share > NEARLY_ALL}


class Scorer:
    """A saved model and a file that has the columns it needs."""

    def __init__(self, model: Path, data: Path, *, labelled: bool) -> None:
        self._path, self._model = model, TrainedModel.load(model)
        self.encoding = self._model.encoding
        self.source = open_source(data)
        self._columns = self.encoding.columns + ([self.encoding.label] if labelled else [])
        self.source.require(self._columns)
        self._rows = 0
        self._unseen, self._missing, self._outside = _Tally(), _Tally(), _Tally()

    def logits(self, progress: Progress) -> Iterator[tuple[Batch, Logits]]:
        for batch in self.source.batches(self._columns):
            encoded = self.encoding.encode(batch)
            for (table, feature), cells in zip(self.encoding.features.items(), encoded, strict=True):
                if feature.kind == "number":
                    self._missing.add(feature.column, cells.missing, len(batch))
                    self._outside.add(feature.column, cells.outside, len(batch) - cells.missing)
                else:
                    self._unseen.add(feature.column, self._model.count_unseen(table, cells.values), len(cells.values))
            self._rows += len(batch)
            logits = self._model.logits(Examples.join(encoded))
            if not np.isfinite(logits).all():
                raise InputError(f"{self._path} is not a usable model: its scores are not finite; train it again")
            yield batch, logits
            progress("Scoring", batch.done)

    def summary(self) -> Scored:
        return Scored(self._rows, self._unseen.nearly_all(), self._missing.nearly_all(), self._outside.nearly_all())


def evaluate(model: Path, data: Path, *, progress: Progress = lambda *_: None) -> tuple[Metrics, Scored]:
    scorer = Scorer(model, data, labelled=True)
    label, read_labels = scorer.encoding.label, LabelReader()
    logits, labels = [], [np.zeros(0, np.bool_)]
    for batch, batch_logits in scorer.logits(progress):
        logits.append(batch_logits)
        labels.append(batch.read(label, read_labels))
    every_label = np.concatenate(labels)
    require_both_classes(scorer.source, label, every_label, at_least=1)
    return Metrics.of(np.concatenate(logits), every_label), scorer.summary()


def predict(model: Path, data: Path, *, out: Path, progress: Progress = lambda *_: None) -> Scored:
    """Write a CSV file with one `score` a row of `data`, in order."""
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is a folder, pipe or device; give --out the name of a file")
    if out.exists() and data.exists() and out.samefile(data):
        raise InputError(f"{out} is the file being scored; choose another --out")
    if out.suffix.lower() in {".parquet", ".gz", ".zst", ".bz2", ".json", ".safetensors", ".xlsx"}:
        raise InputError(f"scores are written as plain CSV, which {out} would disguise; end --out in .csv")
    require_writable(out)
    scorer = Scorer(model, data, labelled=False)
    with replacing(out) as file:
        file.write(b"score\n")  # pyarrow would put it in quotes
        for _, logits in scorer.logits(progress):
            scores = pa.table({"score": probabilities(logits).astype(np.float32)})
            arrow_csv.write_csv(scores, file, arrow_csv.WriteOptions(include_header=False))
    return scorer.summary()
