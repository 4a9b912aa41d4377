"""What a column of Arrow cells means as numbers, ids or lists of ids, however its file stored them.

A saved model depends on these rules. A change to the text that an id is hashed from needs a new `HASH` version.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from holdall.data.source import BadCell, quote
from holdall.kernels.cpu.hashing import xxh64

HASH = {"name": "xxh64", "seed": 0, "version": 1}
LIST_SEPARATOR = "|"
NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
# Only numbers have these spellings. As an id, "NA" may well be Namibia.
NO_NUMBER = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N", "?", "-")

_ROUNDED_ID = r"^-?\d(\.\d+)?[eE]\+\d+$"  # what a spreadsheet makes of a long id
_SHOUTED_BOOLEANS = ("True", "TRUE", "False", "FALSE")


@dataclass(frozen=True)
class Ids:
    """The ids of some rows, each row's after those of the row before."""

    hashes: NDArray[np.int64]  # [lengths.sum()]
    lengths: NDArray[np.int32]  # [rows]


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_scalar(kind: pa.DataType) -> bool:
    """Whether cells of this type have one obvious spelling. Times, for one, have many."""
    if pa.types.is_dictionary(kind):
        return is_scalar(kind.value_type)
    return not (pa.types.is_nested(kind) or pa.types.is_temporal(kind) or isinstance(kind, pa.BaseExtensionType))


def as_text(cells: pa.Array) -> pa.Array:
    """One spelling for each value: no padding, 7 for 7.0, true for True, and "" where it is missing."""
    cells = _scalars(cells)
    if pa.types.is_floating(cells.type):
        exact = pc.and_(pc.equal(cells, pc.floor(cells)), pc.invert(_too_large(cells)))
        whole = pc.if_else(exact, cells, None).cast(pa.int64()).cast(pa.string())
        return pc.coalesce(whole, pc.if_else(pc.is_nan(cells), None, cells).cast(pa.string()), "")
    text = _trimmed(cells)
    if holds_byte(text, b"."):
        text = pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")
    shouted = pc.is_in(text, pa.array(_SHOUTED_BOOLEANS))
    return pc.if_else(shouted, pc.ascii_lower(text), text) if shouted.true_count else text


def as_numbers(cells: pa.Array) -> NDArray[np.float64]:
    """One number a row, NaN where it is missing."""
    cells = _scalars(cells)
    # A float32 takes the way through text, so that its 0.1 equals a CSV file's 0.1.
    if not (pa.types.is_integer(cells.type) or pa.types.is_float64(cells.type)):
        text = _trimmed(cells)
        cells = pc.if_else(pc.is_in(text, pa.array(NO_NUMBER)), None, text)
    try:
        return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        index = pc.index(pc.match_substring_regex(cells, NUMBER), False).as_py()
        raise BadCell(
            index,
            f"{quote(cells[index].as_py())} is not a plain number, in a column of numbers; write it like -1234.5 "
            "or leave it empty (or train with the column in --drop, or with _id ending its name if it holds ids)",
        ) from None


def as_ids(cells: pa.Array) -> Ids:
    """One id a row. A missing id is the id "", so a model can learn what its absence means."""
    return Ids(_hash(_id_text(cells)), np.ones(len(cells), np.int32))


def as_lists(cells: pa.Array) -> Ids:
    """Any number of ids a row, from native lists or from text such as "a|b". Empty items do not count."""
    lists = cells if is_list(cells.type) else pc.split_pattern(_id_text(cells), LIST_SEPARATOR)
    rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    try:
        items = _id_text(lists.flatten())
    except BadCell as bad:
        raise BadCell(int(rows[bad.index]) if len(rows) else 0, str(bad)) from None
    present = pc.not_equal(items, "")
    lengths = np.bincount(rows[present.to_numpy(zero_copy_only=False)], minlength=len(lists))
    return Ids(_hash(items.filter(present)), lengths.astype(np.int32))


def holds_byte(text: pa.Array, wanted: bytes) -> bool:
    """Whether any cell holds any of these bytes. Far cheaper than the pattern matching that it lets us skip."""
    offsets, data = _buffers(text)
    used = data[offsets[0] : offsets[-1]].tobytes()
    return any(byte in used for byte in wanted)


def _id_text(cells: pa.Array) -> pa.Array:
    cells = _scalars(cells)
    text = as_text(cells)
    if _buffers(text)[1].max(initial=0) > 127:
        text = pc.utf8_normalize(text, "NFD")  # systems differ on whether é is one character or two
    if pa.types.is_floating(cells.type):
        rounded = _too_large(cells)
    elif holds_byte(text, b"+"):
        rounded = pc.match_substring_regex(text, _ROUNDED_ID)
    else:
        return text
    if rounded.true_count:
        index = pc.index(rounded, True).as_py()
        problem = "was stored as a float, which loses digits; export the column again as text or integers"
        raise BadCell(index, f"the id {quote(text[index].as_py())} {problem}")
    return text


def _scalars(cells: pa.Array) -> pa.Array:
    if not is_scalar(cells.type):
        raise BadCell(0, f"the file stores {cells.type} here; store it as text or numbers")
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    return cells.cast(pa.float32()) if pa.types.is_float16(cells.type) else cells


def _trimmed(cells: pa.Array) -> pa.Array:
    try:
        return pc.utf8_trim_whitespace(cells.cast(pa.string())).fill_null("")
    except pa.ArrowInvalid:
        index = next(
            i for i, raw in enumerate(cells.to_pylist()) if raw and raw.decode(errors="ignore").encode() != raw
        )
        raise BadCell(index, "the bytes are not UTF-8 text; store the column as text, in hex if need be") from None


def _too_large(floats: pa.Array) -> pa.Array:
    """Which floats are past the point where each whole number has a float of its own."""
    return pc.greater_equal(pc.abs(floats), 2.0**53 if pa.types.is_float64(floats.type) else 2.0**24)


def _hash(text: pa.Array) -> NDArray[np.int64]:
    return xxh64(*_buffers(text)).view(np.int64)  # signed, like every id that a table takes


def _buffers(text: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """A string array's offsets [n + 1] and bytes, not copied. A slice shares its parent's buffers."""
    _, offsets, data = text.buffers()
    if len(text) == 0:
        return np.zeros(1, np.int32), np.zeros(0, np.uint8)
    return np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset), np.frombuffer(data or b"", np.uint8)
