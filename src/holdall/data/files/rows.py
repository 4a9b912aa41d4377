"""Delimited text, row by row and with the number of each line: the slow way, which knows what went wrong where."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from holdall.data.files.text import LONGEST_ROW, NOT_UTF8

OPEN_QUOTE = 'a quote is not closed where its cell ends; write a quote inside a quoted cell as ""'
_UNDECODED = re.compile("[\udc80-\udcff]")
_BLANK = " \t\xa0\x1a"  # the last ends a file under DOS


class Row(NamedTuple):
    line: int  # counted from 0 in the text
    next_line: int
    cells: list[str]
    problem: str | None = None

    def has(self, count: int) -> bool:
        """So many cells that are not blank."""
        return len([*islice((cell for cell in self.cells if cell.strip(_BLANK)), count)]) == count

    @property
    def is_blank(self) -> bool:
        return not self.problem and not self.has(1)


def lines_of(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def rows_of(lines: list[str], separator: str, *, final: bool) -> Iterator[Row]:
    """Unless these lines are `final`, the rows end before one that may go on beyond them.

    A line break in a quoted cell is legal, but is also how a stray quote swallows the rows after it. So a row of
    several lines must be flawless. If not, its first line alone is the bad row, and the next starts afresh.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 4 * LONGEST_ROW))
    at = 0

    def read(strict: bool) -> tuple[list[str], int]:
        onward = (lines[each] if each < len(lines) else '"\n' for each in range(at, len(lines) + 1))
        reader = csv.reader(onward, delimiter=separator, strict=strict, skipinitialspace=separator != " ")
        return next(reader), at + reader.line_num

    while at < len(lines):
        if '"' not in lines[at]:
            cells, end = lines[at].rstrip("\r\n").split(separator), at + 1
        else:
            try:
                cells, end = read(strict=True)
            except csv.Error:
                cells, end = read(strict=False)
                cells = cells if end == at + 1 else []
            if end > len(lines) and cells and not final and sum(map(len, lines[at:])) <= LONGEST_ROW:
                return
        if end > len(lines) or not cells:
            yield Row(at, at + 1, [], OPEN_QUOTE)
            at += 1
            continue
        undecoded = any(not line.isascii() and _UNDECODED.search(line) for line in lines[at:end])
        yield Row(at, end, cells, NOT_UTF8 if undecoded else None)
        at = end
