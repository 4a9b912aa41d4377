"""A model that `holdall train` saved in format version 1, and some rows with the scores that it gave them then.

Never write these anew: a new version of the format gets a folder of its own.
"""

import csv
from pathlib import Path

import pyarrow as pa

MODEL = Path(__file__).parent / "saved" / "version-1"
ROWS = MODEL.with_suffix(".csv")


def _rows():
    return csv.DictReader(ROWS.read_text("utf-8").splitlines())


def scores():
    return [float(row["score"]) for row in _rows()]


def table():
    """The same rows, which are not refused as held-out rows when they are not the same file."""
    return pa.Table.from_pylist(records())


def records():
    """With JSON's own types."""
    types = {"user": str, "item_id": int, "topics": lambda text: text.split("|"), "price": float, "seen_at": str}
    return [
        {name: kind(row[name]) if row[name] else None for name, kind in (types | {"clicked": int}).items()}
        for row in _rows()
    ]
