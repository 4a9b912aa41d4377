"""The label and the weight of each row."""

import numpy as np
from numpy.typing import NDArray

from holdall.data.batch import Batch
from holdall.data.cells.labels import Label, LabelReader, as_weights
from holdall.data.cells.text import Mask
from holdall.errors import InputError


class Targets:
    """Reads them from the batches of one pass over a source."""

    def __init__(self, label: Label, weight: str | None) -> None:
        self._labels, self._weight = LabelReader(label), weight
        self.columns = [label.column, *filter(None, [weight])]

    @property
    def label(self) -> Label:
        return self._labels.label

    def read(self, batch: Batch) -> tuple[Mask, NDArray[np.float32]]:
        labels = batch.read(self.label.column, self._labels, numeric=self.label.positive is None)
        if self._weight is None:
            return labels, np.ones(len(batch), np.float32)
        return labels, batch.read(self._weight, as_weights, numeric=True)


class Classes:
    """How many negative and positive rows there are, and how much they weigh."""

    def __init__(self) -> None:
        self.rows, self.weights = np.zeros(2, np.int64), np.zeros(2)

    def add(self, labels: Mask, weights: NDArray[np.float32]) -> "Classes":
        self.rows += np.bincount(labels, minlength=2)
        self.weights += np.bincount(labels, weights, minlength=2)
        return self

    def require(self, at_least: int, where: str, advice: str) -> None:
        negative, positive = self.rows
        if min(self.rows) < at_least:
            raise InputError(
                f"{where}: {positive:,} positive and {negative:,} negative labels, "
                f"where it takes at least {at_least} of each; {advice}"
            )
        if not self.weights.all():
            raise InputError(f"{where}: all rows of one class have the weight 0; check --weight")
