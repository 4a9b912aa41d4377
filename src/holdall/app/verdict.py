"""Whether a model's held-out figures are too poor to use, or too good to believe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from holdall.app.metrics import Logits, Metrics, auc, base_logit, log_loss
from holdall.data import Examples, TrainingData
from holdall.data.features import MIN_COUNT

# The held-out rows choose and calibrate the weights, so even noise gains a little on them. This many nats in all make
# their labels 20 times likelier; more would also doubt weak models that are real.
CHANCE_GAIN = 3.0
SUSPICIOUS_AUC = 0.999


@dataclass(frozen=True)
class Verdict:
    held_out: Metrics
    base_logloss: float  # on the held-out rows, of always answering the share of positives
    telltales: list[str]  # columns that each give the label away

    @classmethod
    def of(cls, score: Callable[[Examples], Logits], data: TrainingData) -> Self:
        logits, labels = score(data.examples.take(np.flatnonzero(data.held_out))), data.labels[data.held_out]
        base_logloss = log_loss(np.full(len(labels), base_logit(labels)), labels)
        return cls(Metrics.of(logits, labels), base_logloss, telltale_columns(data))

    @property
    def useless(self) -> bool:
        return (self.base_logloss - self.held_out.logloss) * self.held_out.rows <= CHANCE_GAIN

    @property
    def suspicious(self) -> bool:
        return self.held_out.auc >= SUSPICIOUS_AUC


def telltale_columns(data: TrainingData) -> list[str]:
    """The columns that each tell the held-out rows apart alone, as a copy of the label does however it is spelled."""
    rows, training = len(data.labels), ~data.held_out
    labels, columns = data.labels[training], []
    for place, feature in enumerate(data.encoding.features.values()):
        # Group the rows by the first value in their bag. Empty bags and rare values are group 0.
        offsets = data.examples.offsets[place * rows : (place + 1) * rows + 1]
        filled = np.diff(offsets) > 0
        groups = np.zeros(rows, np.int64)
        groups[filled] = 1 + np.unique_inverse(data.examples.values[offsets[:-1][filled]]).inverse_indices
        groups[np.bincount(groups, training)[groups] < MIN_COUNT] = 0
        positives, counts = (np.bincount(groups[training], w, groups.max() + 1) for w in (labels, None))
        rates = (positives + labels.mean()) / (counts + 1)  # a group that training never saw gets the base rate
        if auc(rates[groups[data.held_out]], data.labels[data.held_out]) >= SUSPICIOUS_AUC:
            columns.append(feature.column)
    return list(dict.fromkeys(columns))
