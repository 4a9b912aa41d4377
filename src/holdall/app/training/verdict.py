"""Whether a model's held-out figures are too poor to use, or too good to believe."""

import numpy as np

from holdall.app.metrics import Labels, Metrics
from holdall.data.encoding import Encoding, Rows
from holdall.data.features import MIN_COUNT

# The held-out rows choose and calibrate the weights, so even noise gains a little on them. This many nats in all make
# their labels 20 times likelier; more would also doubt weak models that are real.
CHANCE_GAIN = 3.0
SUSPICIOUS_AUC = 0.999


def warnings_of(held_out: Metrics, base_logloss: float, telltales: list[str]) -> list[str]:
    if (base_logloss - held_out.logloss) * held_out.rows <= CHANCE_GAIN:
        return [
            "on the held-out rows the model is no better, beyond chance, than always giving the base rate; "
            "it needs more rows, or columns that bear on the label"
        ]
    advice = "alone gives the label away; unless it is known before the label is, --drop it"
    if not telltales and held_out.auc >= SUSPICIOUS_AUC:
        return ["the held-out rows are told apart almost perfectly; if a column gives the label away, --drop it"]
    return [f"column {column!r} {advice}" for column in telltales]


def telltale_columns(encoding: Encoding, rows: Rows, labels: Labels) -> list[str]:
    """Those that each tell the rows apart alone, as a copy of the label does however it is spelled."""
    judged = np.random.default_rng(0).random(len(rows)) < 0.2  # the others say what each value goes with
    if len(np.unique(labels[judged])) < 2:
        return []
    columns = []
    for table, feature in encoding.features.items():
        # Group the rows by the first value in their bag. Empty bags and rare values are group 0.
        values, lengths, *_ = feature.inputs(rows[table])
        lengths = np.ones(len(rows), np.int64) if lengths is None else lengths
        groups = np.zeros(len(rows), np.int64)
        groups[lengths > 0] = 1 + np.unique_inverse(values[(lengths.cumsum() - lengths)[lengths > 0]]).inverse_indices
        groups[np.bincount(groups, ~judged)[groups] < MIN_COUNT] = 0
        positives, counts = (np.bincount(groups[~judged], w, groups.max() + 1) for w in (labels[~judged], None))
        rates = (positives + labels.mean()) / (counts + 1)  # a group that was never seen gets the base rate
        if Metrics.of(rates[groups[judged]], labels[judged]).auc >= SUSPICIOUS_AUC:
            columns.append(feature.column)
    return list(dict.fromkeys(columns))
