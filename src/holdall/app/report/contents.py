"""What a report is made from. Any string here may be a user's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Check:
    """One point of the learning curves."""

    epoch: float
    training_loss: float | None  # None before any step
    held_out_loss: float
    held_out_auc: float


@dataclass(frozen=True)
class Column:
    name: str
    read_as: str  # such as "number + id" or "left out"
    reason: str
    importance: float | None  # the rise in held-out log loss when the column is shuffled; None if left out


@dataclass(frozen=True)
class Table:
    column: str
    kind: str
    rows: int  # in use
    capacity: int  # the rows that it would have if each id in the data had one
    width: int
    format: str
    bytes: int  # as saved
    coverage: float | None  # the share of held-out ids that have a row; None for a table of numbers


@dataclass(frozen=True)
class Report:
    label: str
    facts: Sequence[tuple[str, str]]  # such as ("Data", "clicks.csv")
    warnings: Sequence[str]
    checks: Sequence[Check]
    best_epoch: float
    auc: float
    logloss: float
    base_logloss: float
    scores: NDArray[np.floating]  # [held-out rows] probabilities
    labels: NDArray[np.bool_]  # [held-out rows]
    weights: NDArray[np.floating]  # [held-out rows]; some may be 0
    columns: Sequence[Column]
    tables: Sequence[Table]
