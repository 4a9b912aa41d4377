"""The label column: two classes, in any of their usual spellings."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from holdall.data.cells import as_text
from holdall.data.source import BadCell, Source, quote
from holdall.errors import InputError

POSITIVE = ("1", "+1", "yes", "true", "y", "t")
NEGATIVE = ("0", "-1", "no", "false", "n", "f")
ADVICE = "labels are 0/1, -1/1, yes/no or true/false"


class LabelReader:
    """Reads the batches of one file's label column as booleans.

    It remembers whether negatives were spelled 0 or -1: a file with both has three classes, or unlabelled rows.
    """

    def __init__(self) -> None:
        self._negative: str | None = None

    def __call__(self, cells: pa.Array) -> NDArray[np.bool_]:
        text = as_text(cells)
        spelling = pc.index_in(pc.ascii_lower(text), pa.array(POSITIVE + NEGATIVE))
        if spelling.null_count:
            index = pc.index(spelling.is_null(), True).as_py()
            if found := text[index].as_py():
                raise BadCell(index, f"{quote(found)} is not a label; {ADVICE}")
            raise BadCell(index, "the label is missing; fill it in or remove the row")
        firsts = sorted((pc.index(text, negative).as_py(), negative) for negative in ("0", "-1"))
        for index, negative in firsts:
            if index >= 0:
                self._negative = self._negative or negative
                if negative != self._negative:
                    raise BadCell(index, f"the labels include both 0 and -1; {ADVICE}")
        return np.asarray(spelling.to_numpy() < len(POSITIVE))


def require_both_classes(source: Source, name: str, labels: NDArray[np.bool_], *, at_least: int) -> None:
    if len(labels) == 0:
        raise InputError(f"{source.path} names its columns but has no rows; give a file with data")
    positives = int(labels.sum())
    if min(positives, len(labels) - positives) < at_least:
        raise InputError(
            f"{source.path}, column {name!r}: {positives:,} positive and {len(labels) - positives:,} negative "
            f"labels; give a file with at least {at_least} of each"
        )
