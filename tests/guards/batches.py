"""Random batches, sound and corrupt."""

from contextlib import suppress

import numpy as np
import pytest
import torch

import holdall
from holdall import HoldallError

INDICES = [torch.int32, torch.int64]
SIZES = [0, 1, 2, 3, 7, 16, 33]


class Batches:
    """Of one pair of index types, since each is a kernel of its own. The first and last rows come up often."""

    def __init__(self, rng, keys, rows, weighted=True):
        self.rng, self.keys, self.rows, self.dtypes = rng, [*keys], rows, rng.choices(INDICES, k=2)
        self.weighted = weighted

    def good(self, size):
        longest = self.rng.choice([1, 2, 5, 40 if size < 100 else 9])
        offsets = torch.cat([torch.zeros(1), torch.randint(longest + 1, [size * len(self.keys)]).cumsum(0)])
        ids = torch.randint(-1, self.rows + 1, [int(offsets[-1])]).clamp(0, self.rows - 1).to(self.dtypes[0])
        weights = torch.randn(len(ids), requires_grad=True) if self.weighted else None
        return holdall.KeyedJaggedTensor(self.keys, ids, weights, offsets=offsets.to(self.dtypes[1]))

    def sound(self):
        """The last is large enough for threads, for a table of several parts and for pooled memory."""
        return [self.good(size) for size in (*self.rng.sample(SIZES, 3), self.rng.randint(500, 1500))]

    def try_corrupt(self, call):
        """Offsets outside the ids must be refused. Bad ids may be skipped, or be those of a key that no table reads."""
        for size in (*self.rng.sample(SIZES[1:], 3), 700):
            spoil(self.rng, (batch := self.good(size)).values(), self.rows)
            with suppress(HoldallError):
                call(batch)
            spoil(self.rng, (batch := self.good(size)).offsets(), len(batch.values()) + 1)
            with pytest.raises(HoldallError, match="offset"):
                call(batch)
            offsets = (batch := self.good(size)).offsets()
            offsets[1:-1] = offsets[1:-1][torch.randperm(len(offsets) - 2)]
            with suppress(HoldallError):
                call(batch)


def spoil(rng, indices, stop):
    """In place, after any checks that a batch makes of itself."""
    if len(flat := np.asarray(indices).reshape(-1)):
        limits = np.iinfo(flat.dtype)
        wild = [-1, stop, stop + 1, limits.min, limits.max, limits.max // 2 + 1, limits.max // 4 + 1]
        flat[rng.choice([0, -1, rng.randrange(len(flat))])] = rng.choice(wild)
