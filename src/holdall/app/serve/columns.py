"""How a request's keys differ from the model's columns. A misspelt key scores as a missing value, so it is told."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from holdall.app.serve.answers import clipped
from holdall.app.serve.parsing import Row
from holdall.data.source import folded

KEYS_SHOWN = 20


class Mismatch(NamedTuple):
    absent_columns: list[str]  # that no row had
    unknown_keys: list[str]  # that some row had


class Columns:
    def __init__(self, names: Iterable[str]) -> None:
        self._folded = {name: folded(name) for name in names}
        self._known = set(self._folded.values())
        self._parents = {name[:at] for name in self._known for at, letter in enumerate(name) if letter == "."}

    def compare(self, rows: Sequence[Row]) -> Mismatch:
        given = {folded(key): key for key in self._keys(rows, "")}
        absent = [name for name, fold in self._folded.items() if fold not in given] if rows else []
        unknown = sorted(key for fold, key in given.items() if fold not in self._known)
        return Mismatch(absent, [clipped(key) for key in unknown[:KEYS_SHOWN]])

    def _keys(self, objects: Sequence[Row], prefix: str) -> Iterator[str]:
        """Joined with dots. Only an object that could hold a column is looked into."""
        for key in set[str]().union(*objects):
            if folded(prefix + key) not in self._parents:
                yield prefix + key
                continue
            values = [each[key] for each in objects if each.get(key) is not None]
            inner = [value for value in values if isinstance(value, dict)]
            yield from self._keys(inner, f"{prefix}{key}.")
            if len(inner) < len(values) or folded(prefix + key) in self._known:
                yield prefix + key
