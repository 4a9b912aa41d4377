"""Arrow's many types, brought down to those that the parsers take: scalars, and lists of scalars."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from holdall.data.cells.text import Blame, mask_of, trimmed

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
_SCALARS = (
    *(
        pa.types.is_string,
        pa.types.is_null,
        pa.types.is_boolean,
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
    ),
    *(pa.types.is_timestamp, pa.types.is_date),
)
_SPELLED = (
    *(pa.types.is_large_string, pa.types.is_string_view, pa.types.is_time),
    *(pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view, pa.types.is_fixed_size_binary),
)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def usable(cells: pa.Array, blame: Blame) -> pa.Array:
    """The same values in a type that the parsers take. What has no such form is blamed, and becomes missing."""
    kind = cells.type
    if pa.types.is_dictionary(kind):
        return usable(cells.dictionary_decode(), blame)
    if isinstance(kind, pa.UuidType):
        return pa.array([uuid and str(uuid) for uuid in cells.to_pylist()], pa.string())
    if pa.types.is_float16(kind):
        return cells.cast(pa.float32())
    if any(test(kind) for test in _SCALARS):
        return cells
    if any(test(kind) for test in _SPELLED):
        return _spelled(cells, blame)
    if is_list(kind) and not pa.types.is_nested(kind.value_type):
        lengths = lengths_of(cells)
        return lists_of(usable(cells.flatten(), blame_rows(blame, lengths)), lengths)
    blame(mask_of(cells.is_valid()), lambda _: f"values of type {kind} cannot be read; store them as text or numbers")
    return pa.nulls(len(cells))


def single(cells: pa.Array, blame: Blame) -> pa.Array:
    """Scalars. A list of one stands for its item, since a column of JSON is all lists once any cell is one."""
    if not is_list(cells.type):
        return cells
    lengths = lengths_of(cells)
    blame(lengths > 1, lambda row: f"a list of {lengths[row]} values stands where one value belongs")
    return cells.flatten().take(pa.array(np.cumsum(lengths) - 1, mask=lengths != 1))


def joined(cells: pa.Array, separator: str) -> pa.Array:
    """Lists as text."""
    return pc.binary_join(lists_of(trimmed(cells.flatten()), lengths_of(cells)), separator)


def lengths_of(lists: pa.Array) -> NDArray[np.int64]:
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy(), np.int64)


def lists_of(items: pa.Array, lengths: NDArray[np.integer]) -> pa.Array:
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32), items)


def blame_rows(blame: Blame, lengths: NDArray[np.int64]) -> Blame:
    """The blame for the items of lists, which passes it on to their rows."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return lambda bad, why: blame(
        np.bincount(rows[bad], minlength=len(lengths)) > 0, lambda row: why(int(np.argmax(bad & (rows == row))))
    )


def _spelled(cells: pa.Array, blame: Blame) -> pa.Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        bad = np.array([bool(raw) and raw.decode(errors="ignore").encode() != raw for raw in cells.to_pylist()])
        blame(bad, lambda _: "the bytes are not UTF-8 text; store the column as text, in hex if need be")
        return pc.if_else(bad, None, cells).cast(pa.string())
