"""Encoded rows, laid out as a model takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from holdall.kernels.numbers import starts_of


@dataclass(frozen=True)
class Encoded:
    """What one feature makes of some rows: a bag of hashes each or, for a number, a table row and a dense input."""

    values: NDArray[np.int64]  # [lengths.sum()]
    lengths: NDArray[np.int32]  # [rows]
    dense: NDArray[np.float32] | None = None  # [rows]
    missing: int = 0  # rows that have no number
    outside: int = 0  # numbers below or above all those of training


@dataclass(frozen=True)
class Examples:
    """Rows of features. Bags are feature-major: that of feature f and row r is number `f * len(self) + r`."""

    dense: NDArray[np.float32]  # [rows, number features], or one column of zeros where there are none
    values: NDArray[np.int64]  # [offsets[-1]]
    offsets: NDArray[np.int64]  # [features * rows + 1]

    @classmethod
    def join(cls, features: Sequence[Encoded]) -> Self:
        rows = len(features[0].lengths)
        dense = [feature.dense for feature in features if feature.dense is not None] or [np.zeros(rows, np.float32)]
        values = np.concatenate([feature.values for feature in features])
        return cls(np.stack(dense, axis=1), values, starts_of(*(feature.lengths for feature in features)))

    def __len__(self) -> int:
        return len(self.dense)

    def take(self, rows: NDArray[np.int64]) -> Self:
        """These rows, in this order."""
        bags = (np.arange(0, len(self.offsets) - 1, len(self) or 1)[:, None] + rows).ravel()
        starts = self.offsets[bags]
        lengths = self.offsets[bags + 1] - starts
        offsets = starts_of(lengths)
        # Each value moves by as much as the start of its bag does.
        sources = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        return type(self)(self.dense[rows], self.values[sources], offsets)
