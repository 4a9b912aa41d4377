"""How good a model's logits are."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.floating]
Labels = NDArray[np.bool_]


@dataclass(frozen=True)
class Metrics:
    auc: float
    logloss: float
    rows: int

    @classmethod
    def of(cls, logits: Logits, labels: Labels) -> Self:
        """The labels must include both classes."""
        return cls(auc(logits, labels), log_loss(logits, labels), len(labels))


def auc(logits: Logits, labels: Labels) -> float:
    """The chance that a positive row outscores a negative one, a tie counting as half."""
    positives, negatives = np.sort(logits[labels]), np.sort(logits[~labels])
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def log_loss(logits: Logits, labels: Labels) -> float:
    """In nats a row. Taken from logits, so that a confident mistake needs no clipping."""
    return float(np.logaddexp(0, np.where(labels, -logits, logits), dtype=np.float64).mean())


def probabilities(logits: Logits) -> NDArray[np.float64]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits, dtype=np.float64)))


def base_logit(labels: Labels) -> float:
    """The best answer that ignores every column."""
    return float(np.log(labels.sum() / (~labels).sum()))
