"""Whether a model's held-out figures are too poor to use, or too good to believe."""

import numpy as np

from holdall.app.metrics import Metrics, auc
from holdall.data import TrainingData

# The held-out rows choose and calibrate the weights, so even noise gains a little on them. This many nats in all make
# their labels 20 times likelier; more would also doubt weak models that are real.
CHANCE_GAIN = 3.0
SUSPICIOUS_AUC = 0.999


def beats_base_rate(held_out: Metrics, base_logloss: float) -> bool:
    return (base_logloss - held_out.logloss) * held_out.rows > CHANCE_GAIN


def telltale_columns(data: TrainingData) -> list[str]:
    """The columns that each tell the held-out rows apart alone, as a copy of the label does however it is spelled."""
    rows, training = len(data.labels), ~data.held_out
    labels, columns = data.labels[training], []
    for place, feature in enumerate(data.encoding.features.values()):
        # Group the rows by the first table row of their bag. Empty bags are the last group.
        offsets = data.examples.offsets[place * rows : (place + 1) * rows + 1]
        filled = np.diff(offsets) > 0
        groups = np.full(rows, feature.table_rows)
        groups[filled] = data.examples.values[offsets[:-1][filled]]
        positives, counts = (np.bincount(groups[training], w, feature.table_rows + 1) for w in (labels, None))
        rates = (positives + labels.mean()) / (counts + 1)  # a group that training never saw gets the base rate
        if auc(rates[groups[data.held_out]], data.labels[data.held_out]) >= SUSPICIOUS_AUC:
            columns.append(feature.column)
    return list(dict.fromkeys(columns))
