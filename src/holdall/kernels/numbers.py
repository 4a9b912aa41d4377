"""The vectors of int64 that ids, rows and offsets are on the host."""

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


def starts_of(*lengths: NDArray[np.integer | np.bool_]) -> Numbers:
    """Where each of n runs starts, then where the last one ends: [n + 1]. The lengths may come in pieces."""
    starts = np.concatenate([[0], *lengths], dtype=np.int64)
    return np.cumsum(starts, out=starts)
