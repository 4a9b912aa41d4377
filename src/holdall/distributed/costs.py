"""What a table asks of the ranks that hold it: memory, and the cost of a step, counted in bytes moved in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from holdall.distributed.placement import COLUMN_WISE, REPLICATED, ROW_WISE
from holdall.errors import InputError
from holdall.kernels.formula import Extent
from holdall.kernels.rules import trace
from holdall.optim.base import FusedOptimizer

WIRE = 4  # what a byte costs to send or receive. More keeps tables whole and replicates more; less evens out lookups
UNFUSED = 4  # how much dearer a row is to update when its columns must agree on a sum
SMALLEST_READ = 64  # a cache line


class Training(NamedTuple):
    """What the optimizer's rule needs."""

    per_element: int  # state variables
    per_row: int
    sums_rows: bool
    takes_sums: bool  # whether it can work from a gradient that has been summed, as a replica's is

    @staticmethod
    def of(optimizer: Callable[..., Any]) -> "Training":
        built = optimizer([torch.zeros(1, device="cpu")]) if callable(optimizer) else None
        if not isinstance(built, FusedOptimizer):
            raise InputError("optimizer must be a class of holdall.optim, or a functools.partial of one")
        rule = trace(built._settings(group := built.param_groups[0])[0])
        per_row = sum(variable.old.extent == Extent.ROW for variable in rule.state)
        sums_rows = bool(rule.reductions or group["max_norm"])
        return Training(len(rule.state) - per_row, per_row, sums_rows, group["max_gradient"] is None)


class Demand(NamedTuple):
    """One table, in a step of the whole job."""

    rows: int
    width: int
    itemsize: int
    bags: float
    ids: float
    pools: bool
    training: Training

    def blocks(self, kind: str, count: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The memory and the cost of each of so many."""
        rows, width = np.full(count, float(self.rows)), np.full(count, float(self.width))
        share = np.full(count, 1 / count if kind == REPLICATED else 1.0)  # of the ids
        if kind == ROW_WISE:
            rows = _cut(self.rows, count)
            share = rows / self.rows
        elif kind == COLUMN_WISE:
            width = _cut(self.width, count)
        state = 4 * (self.training.per_element * width + self.training.per_row)
        row_bytes = width * self.itemsize
        # A row is read by the lookup, and then read and written along with its state.
        update = 2 * np.maximum(row_bytes + state, SMALLEST_READ)
        update *= UNFUSED if kind == COLUMN_WISE and self.training.sums_rows else 1
        work = self.ids * share * (np.maximum(row_bytes, SMALLEST_READ) + update)
        if kind == REPLICATED:  # its gradient is averaged as a dense one, with a mark for each row
            gradient = 4 * rows * (width + 1)
            return rows * (row_bytes + state) + 2 * gradient, work + 2 * WIRE * gradient
        vectors, lengths = (self.bags, self.bags) if self.pools else (self.ids * share, 0)
        return rows * (row_bytes + state), work + WIRE * 4 * (self.ids * share + lengths + 2 * vectors * width)


def _cut(size: int, count: int) -> NDArray[np.float64]:
    step = -(-size // count)
    return np.clip(size - step * np.arange(count, dtype=np.float64), 0, step)
