"""Arrays on their way to a file, a piece at a time: a table is never copied whole."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

PIECE_BYTES = 2**22


def pieces(array: NDArray[Any]) -> Iterator[memoryview]:
    """Its bytes in row-major order, whatever its strides."""
    rows = array.reshape(-1) if array.flags.c_contiguous else array
    step = max(1, PIECE_BYTES // max(1, rows[:1].nbytes))
    for start in range(0, len(rows), step):
        yield np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data


class Blob(NamedTuple):
    """Arrays one after another in a file."""

    arrays: Sequence[NDArray[Any]]
    offsets: Sequence[int]
    size: int

    @staticmethod
    def of(arrays: Sequence[NDArray[Any]], alignment: int) -> "Blob":
        offsets, end = [], 0
        for array in arrays:
            offsets.append(end + -end % alignment)
            end = offsets[-1] + array.nbytes
        return Blob(arrays, offsets, end)

    def write(self, file: BinaryIO) -> None:
        for array, offset in zip(self.arrays, self.offsets, strict=True):
            file.write(bytes(offset - file.tell()))
            file.writelines(pieces(array))
