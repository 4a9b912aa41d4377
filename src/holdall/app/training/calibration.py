"""Platt scaling: the slope and shift that make a model's logits the likeliest on the held-out rows."""

from math import isfinite
from typing import Any

import numpy as np

from holdall.app.metrics import Labels, Logits, Weights, losses, probabilities

PRIOR = np.array([4.0, 2.0])  # how hard the slope is held at 1 and the shift at 0; it matters only with few rows
EARLIER_PRIOR = np.array([200.0, 100.0])  # likewise at an earlier calibration: as hard as by about a thousand rows
FLATTEST = 1e-3  # a slope must stay positive, or it would turn the ranking round


def calibration(
    logits: Logits, labels: Labels, weights: Weights, earlier: tuple[float, float] | None = None
) -> tuple[float, float]:
    """By Newton's method, on a loss that is convex."""
    (first_slope, first_shift), prior = earlier or (1.0, 0.0), EARLIER_PRIOR if earlier else PRIOR
    logits = logits * first_slope + first_shift
    centre = float(np.average(logits, weights=weights))
    terms = np.stack([logits.astype(np.float64) - centre, np.ones(len(logits))], axis=1)

    def loss(change: Logits) -> float:
        return float(weights @ losses(logits + terms @ change, labels) + prior @ change**2 / 2)

    change = np.zeros(2)
    for _ in range(50):
        scores = probabilities(logits + terms @ change)
        slope = terms.T @ (weights * (scores - labels)) + prior * change
        step = np.linalg.solve((terms.T * (weights * scores * (1 - scores))) @ terms + np.diag(prior), slope)
        while np.abs(step).max() > 1e-9 and (change[0] - step[0] < FLATTEST - 1 or loss(change - step) > loss(change)):
            step /= 2
        if np.abs(step).max() <= 1e-9:
            break
        change -= step
    return float(first_slope * (1 + change[0])), float(first_shift * (1 + change[0]) + change[1] - change[0] * centre)


def calibration_in(document: Any) -> tuple[float, float]:
    """Of a saved model's weights."""
    match document.get("calibration"):
        case [float(slope), float(shift)] if slope > 0 and isfinite(slope + shift):
            return slope, shift
    raise ValueError("its calibration is not a slope and a shift")
