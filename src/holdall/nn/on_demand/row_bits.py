"""Which rows of a table with no id map are in use."""

import numpy as np
from numpy.typing import NDArray

from holdall.kernels.cpu.initialize import Claim, claim_rows
from holdall.kernels.numbers import Numbers


class RowBits:
    """A bit for each row, the lowest of each byte first. `packed` is the "initialized" of an index."""

    def __init__(self, rows: int) -> None:
        self._rows, self.packed = rows, np.zeros(-(-rows // 8), np.uint8)

    def clear(self) -> None:
        self.packed = np.zeros(len(self.packed), np.uint8)

    def count(self) -> int:
        return int(np.bitwise_count(self.packed).sum())

    def used(self, start: int, stop: int) -> Numbers:
        """Those between two multiples of 8."""
        if not (bits := self.packed[start // 8 : stop // 8]).any():
            return np.zeros(0, np.int64)
        return start + np.flatnonzero(np.unpackbits(bits, bitorder="little")[: self._rows - start])

    def unused(self, rows: Numbers) -> Numbers:
        return rows[self.packed[rows >> 3] >> (rows & 7) & 1 == 0]  # type: ignore[no-any-return]

    def claim(self, rows: Numbers) -> Numbers:
        """Mark them as used, and give those that were not, once each."""
        fresh = np.empty_like(rows)
        job = Claim.new(used=self.packed.ctypes.data, rows=rows.ctypes.data, count=len(rows), fresh=fresh.ctypes.data)
        claim_rows.compiled(None).launch(job)
        return fresh[: job.fresh_count].copy()

    def release(self, rows: Numbers) -> None:
        np.bitwise_and.at(self.packed, rows >> 3, ~(1 << (rows & 7)).astype(np.uint8))


def bits_for(rows: Numbers | slice, count: int) -> NDArray[np.uint8]:
    """`packed`, for `count` rows of which these are in use."""
    used = np.zeros(count, np.bool_)
    used[rows] = True
    return np.packbits(used, bitorder="little")
