"""Tell from the top of a delimited file what separates its cells, and where its header is, if it has one."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from holdall.data.cells.labels import NEGATIVE, POSITIVE
from holdall.data.files.options import Expected
from holdall.data.files.rows import Row, lines_of, rows_of
from holdall.data.source import folded
from holdall.errors import InputError

SEPARATORS = "\t;,|\x01: "  # the earlier wins a tie, since cells often hold the later
SNIFFED_ROWS = 100
_NUMBER = re.compile(r"[-+]?[\d.,]+")


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    header: Row | None
    first_line: int  # of the rows, counted from 0
    title_lines: int  # those above the table that are not blank


def layout_of(path: Path, head: str, expected: Expected, separator: str | None) -> Layout:
    lines = lines_of(head)
    wanted = {folded(name) for name in (expected.label, *expected.names) if not name.isdecimal()}
    choices = [_Choice(lines, each, wanted) for each in separator or SEPARATORS]
    best = max(choices, key=lambda choice: choice.fit)
    if not best.rows:
        raise InputError(f"{path} is empty; it needs a header that names the columns, then the rows")
    top, title_lines = best.rows[best.top], best.top
    if top.problem:
        raise InputError(f"{path}, line {top.line + 1}: {top.problem}")
    if best.hits or best.has_header(expected):
        return Layout(best.separator, best.names(), top, top.next_line, title_lines)
    names = [str(place) for place in range(expected.width or best.width)]
    if len(names) == best.width + 1:  # a file to be scored may lack the label
        names.remove(expected.label)
    if len(names) != best.width:
        raise InputError(
            f"{path} has {best.width} columns, and the model's file had {len(names)} and no header; "
            "give the same columns, with the label or without it"
        )
    return Layout(best.separator, names, None, top.line, title_lines)


def _hits(row: Row, wanted: set[str]) -> int:
    return len(wanted.intersection(map(folded, row.cells))) if wanted else 0


class _Choice:
    """The first rows as one separator splits them."""

    def __init__(self, lines: list[str], separator: str, wanted: set[str]) -> None:
        self.separator = separator
        self.rows = [*islice((row for row in rows_of(lines, separator, final=True) if not row.is_blank), SNIFFED_ROWS)]
        widths = Counter(len(row.cells) for row in self.rows)
        self.width = max(widths, key=lambda width: (widths[width], width), default=0)
        # A header has the names that are wanted. A title is narrower than the rows, or is padded with empty cells.
        ranks = [
            (_hits(row, wanted), len(row.cells) == self.width and row.has(1 + (self.width > 2))) for row in self.rows
        ]
        self.top = ranks.index(max(ranks)) if ranks else 0
        self.hits = ranks[self.top][0] if ranks else 0
        below = self.rows[self.top :]
        even = sum(len(row.cells) == len(below[0].cells) for row in below) / len(below) if below else 0.0
        self.fit = self.hits, bool(below) and len(below[0].cells) > 1 and even > 0.5, even * len(below)

    def has_header(self, expected: Expected) -> bool:
        """Where no wanted name shows it."""
        first, *others = ([cell.strip() for cell in row.cells] for row in self.rows[self.top :])
        if len(first) > 2 and first == [str(place) for place in range(len(first))]:  # as pandas writes one
            return True
        if expected.width is not None or not expected.label.isdecimal():
            return expected.width is None
        if (place := int(expected.label)) >= len(first):
            return expected.label in first
        labels = {*POSITIVE, *NEGATIVE, *(cells[place].lower() for cells in others if len(cells) > place)}
        return first[place].lower() not in labels and 2 * sum(bool(_NUMBER.fullmatch(c)) for c in first) < len(first)

    def names(self) -> list[str]:
        """An unnamed column has its number. A separator may end each row but not the header, or the reverse."""
        header, *rows = self.rows[self.top :]
        names = [cell.strip() for cell in header.cells]
        narrow = min(len(names), self.width)
        if rows and not "".join(cell for row in (header, *rows) for cell in row.cells[narrow:]).strip():
            names = (names + [""] * self.width)[: self.width]
        return [name or str(place) for place, name in enumerate(names)]
