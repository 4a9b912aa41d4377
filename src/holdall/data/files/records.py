"""Rows that are Python objects, as `json` gives them, turned into columns.

What a cell means never depends on the cells beside it, so a row gets the same score in any company.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa

from holdall.data.batch import Batch, note_each
from holdall.data.cells.text import Mask, as_text
from holdall.data.source import folded

Record = Mapping[str, Any]

_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_LISTS = (list, tuple, np.ndarray)


def flat(record: Record) -> Record:
    """With the key `id` of the object `user` as the key `user.id` too."""
    if dict not in map(type, record.values()):
        return record
    inner = ((key, flat(value)) for key, value in record.items() if type(value) is dict)
    return {f"{key}.{below}": cell for key, value in inner for below, cell in value.items()} | dict(record)


def keys_for(names: Sequence[str], records: Sequence[Record]) -> dict[str, list[str]]:
    """For each name, the keys that spell it, the exact one first."""
    keys: set[str] = set().union(*records)
    others: dict[str, list[str]] = {}
    for key in sorted(keys.difference(names)):
        others.setdefault(folded(key), []).append(key)
    return {name: [name] * (name in keys) + (others.get(folded(name), []) if others else []) for name in names}


def batch_of(records: Sequence[Record], keys: Mapping[str, Sequence[str]], locate: Callable[[int], str]) -> Batch:
    """Of `flat` records, and the `keys_for` some names. A key that is absent is a missing value."""
    built = {name: column_of(_values(records, spelled)) for name, spelled in keys.items()}
    batch = Batch({name: each.cells for name, each in built.items()}, len(records), locate)
    batch.floats = {name: each.floats for name, each in built.items() if each.floats is not None}
    for name, each in built.items():
        if each.problems:
            note_each(batch.misfits, name, each.problems, len(records))
    return batch


class Column(NamedTuple):
    cells: pa.Array
    problems: Mapping[int, str] = {}  # with the values that it has as missing
    floats: Mask | None = None  # the fractions that have become text


def column_of(values: list[Any]) -> Column:
    """Values of several types all become text."""
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1 and (kind := _TYPES.get(next(iter(types), str))):
        with suppress(OverflowError, UnicodeError):
            return Column(pa.array(values, kind))
    listed, problems = bool(types.intersection(_LISTS)), {}
    cells: list[Any] = []
    for row, value in enumerate(values):
        try:
            cells.append(
                [*map(_text, value)] if isinstance(value, _LISTS) else [_text(value)] if listed else _text(value)
            )
        except ValueError as error:
            problems[row] = str(error)
            cells.append(None)
    floats = np.array([*map(_is_fraction, values)])
    return Column(pa.array(cells, pa.list_(pa.string()) if listed else pa.string()), problems, floats)


def _is_fraction(value: Any) -> bool:
    items = value if isinstance(value, _LISTS) else [value]
    return any(isinstance(item, float | np.floating | Decimal) for item in items)


def _values(records: Sequence[Record], keys: Sequence[str]) -> list[Any]:
    values: list[Any] = [record.get(keys[0]) for record in records] if keys else [None] * len(records)
    for key in keys[1:]:
        values = [record.get(key) if value is None else value for record, value in zip(records, values, strict=True)]
    return values


def _text(value: object) -> str | None:
    """As `as_text` would spell it in a column of its own type."""
    match value:
        case None:
            return None
        case str():
            if not value.isascii() and value.encode(errors="ignore").decode() != value:
                raise ValueError("the text holds half of a surrogate pair, which is no character")
            return value
        case bool() | np.bool_() | Integral() | Decimal() | date() | UUID():
            return str(value)
        case Real():
            number = float(value)
            if 1e-4 <= abs(number) < 1e9:  # where Python spells it as Arrow does
                return repr(number)
            return str(as_text(pa.array([number]))[0])
    name = type(value).__name__
    what = {"dict": "an object", "list": "a list within a list"}.get(name, f"a {name}")
    raise ValueError(f"{what} cannot be read; give text, a number or a list of those")
