"""The ROC and calibration curves of weighted rows. Rows with equal scores are never parted."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

ROC_STEPS = 400  # to a side of the chart: more make a larger page, fewer stray by more than a pixel
MOST_BINS = 12  # more show a finer shape, with wider intervals
RARE_ROWS_A_BIN = 5  # rows of the rarer class, on average; with fewer, a bin shows only noise
Z_95 = 1.959964


@dataclass(frozen=True)
class Ranking:
    """The distinct scores of the rows that have weight, rising, and what each class has at each."""

    scores: Floats  # [scores]
    weights: Floats  # [2, scores]: negatives, then positives
    squares: Floats  # [2, scores]: sums of squared weights
    rare_rows: int

    @classmethod
    def of(cls, scores: NDArray[np.floating], labels: NDArray[np.bool_], weights: NDArray[np.floating]) -> Self:
        kept = (weights > 0) & np.isfinite(scores)
        distinct, places = np.unique_inverse(scores[kept].astype(np.float64))
        labels, weights = labels[kept], weights[kept].astype(np.float64)
        weights = weights / weights.max(initial=0)  # so that their squares neither overflow nor vanish
        sums, squares = (
            np.stack([np.bincount(places, w * side, len(distinct)) for side in (~labels, labels)], dtype=np.float64)
            for w in (weights, weights**2)
        )
        return cls(distinct, sums, squares, int(min(labels.sum(), (~labels).sum())))


@dataclass(frozen=True)
class Bin:
    predicted: float
    observed: float
    low: float  # the 95% interval of what was observed
    high: float


def roc(ranking: Ranking) -> tuple[Floats, Floats]:
    """False and true positive rates, less the points too near a neighbour to see. Needs both classes."""
    passed = np.pad(ranking.weights[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
    false, true = passed / passed[:, -1:]
    # Both ends of any segment that crosses a step are kept, so a long tie stays exactly the line it is.
    crossing = np.diff(np.floor((false + true) * ROC_STEPS)) > 0
    kept = np.append(True, crossing) | np.append(crossing, True)
    return false[kept], true[kept]


def calibration(ranking: Ranking) -> list[Bin]:
    """Bins of about equal weight, from the lowest scores to the highest."""
    count = min(max(ranking.rare_rows // RARE_ROWS_A_BIN, 2), MOST_BINS)
    weights = ranking.weights.sum(axis=0)
    places = np.minimum((weights.cumsum() - weights / 2) / weights.sum() * count, count - 1).astype(np.int64)
    return [summarize(ranking, places == place) for place in np.unique(places)]


def summarize(ranking: Ranking, chosen: NDArray[np.bool_]) -> Bin:
    weights, squares = ranking.weights[:, chosen], ranking.squares[:, chosen].sum(axis=1)
    negative, positive = weights.sum(axis=1)
    total = negative + positive
    rate = positive / total
    # How many unweighted rows would know the rate as well. Kish's count serves only a bin of one class: where weights
    # follow the label, as after sampling negatives, it is many times too small.
    variance = (squares[0] * rate**2 + squares[1] * (1 - rate) ** 2) / total**2
    rows = rate * (1 - rate) / variance if 0 < rate < 1 and variance > 0 else total**2 / squares.sum()
    return Bin(float((ranking.scores[chosen] * weights).sum() / total), float(rate), *wilson(rate, rows))


def wilson(rate: float, rows: float) -> tuple[float, float]:
    """Wilson's interval, which keeps its width where no row is positive."""
    pull = Z_95**2 / rows
    centre = (rate + pull / 2) / (1 + pull)
    reach = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return float(np.clip(centre - reach, 0, rate)), float(np.clip(centre + reach, rate, 1))
