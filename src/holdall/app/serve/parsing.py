"""A body to rows. Whatever `json.loads` would let pass with a guess is refused."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from holdall.app.serve.answers import Fault, Refusal, clipped
from holdall.app.serve.limits import MAX_DEPTH, MAX_DIGITS

Row = dict[str, Any]

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")  # the parser joins those that come in pairs
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def parse_rows(body: bytes, max_rows: int) -> list[Row]:
    if _too_deep(body):
        raise Refusal(Fault.TOO_DEEP, f"the body nests arrays and objects more than {MAX_DEPTH} deep")
    parser = _Parser()
    rows = _rows_in(parser.parse(body))
    if len(rows) > max_rows:
        message = f"the request has {len(rows):,} rows, and the limit is {max_rows:,}; split it, or raise --max-rows"
        raise Refusal(Fault.TOO_MANY_ROWS, message)
    if parser.flawed or _SURROGATE_ESCAPE.search(body) or not all(type(row) is dict for row in rows):
        problems = {index: problem for index, row in enumerate(rows) if (problem := _problem_of(row))}
        if problems:
            raise Refusal.of_rows(problems)
    return rows


@dataclass(frozen=True)
class _Flaw:
    """Stands in for a value that is refused, since the parser's hooks do not know their row and column."""

    problem: str


class _Parser:
    flawed = False

    def parse(self, body: bytes) -> Any:
        try:
            return json.loads(
                body.decode("utf-8-sig"),
                object_pairs_hook=self._object,
                parse_int=self._integer,
                parse_float=self._float,
                parse_constant=lambda token: self._flaw(f"{token} is not JSON; send null for a missing value"),
            )
        except UnicodeDecodeError as error:
            message = f"byte {error.start} of the body is not UTF-8; send JSON in UTF-8, and do not compress it"
        except json.JSONDecodeError as error:
            message = f"the body is not JSON: {error}"
        raise Refusal(Fault.BAD_JSON, message)

    def _object(self, pairs: list[tuple[str, Any]]) -> Row | _Flaw:
        if len(whole := dict(pairs)) == len(pairs):
            return whole
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        return self._flaw(f"the key {clipped(key)!r} occurs more than once")

    def _integer(self, token: str) -> int | _Flaw:
        if len(token) > MAX_DIGITS and len(token.lstrip("-")) > MAX_DIGITS:
            return self._flaw(f"an integer has more than {MAX_DIGITS} digits; send so long an id as a string")
        return int(token)

    def _float(self, token: str) -> float | _Flaw:
        number = float(token)
        return number if math.isfinite(number) else self._flaw(f"{clipped(token)} is too large for a 64-bit float")

    def _flaw(self, problem: str) -> _Flaw:
        self.flawed = True
        return _Flaw(problem)


def _too_deep(body: bytes) -> bool:
    """Found by counting the brackets outside strings, before the parser can recurse."""
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return bool(_DEPTH_STEPS[marks[~in_string]].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH)


def _rows_in(document: Any) -> list[Any]:
    match document:
        case list(rows):
            return rows
        case {"rows": list(rows), **others}:
            if not others:
                return rows
            problem = f"the body has the key {clipped(min(map(str, others)))!r} beside 'rows'"
        case _Flaw(problem):
            pass
        case _:
            problem = "the body has no array of rows"
    raise Refusal(Fault.BAD_SHAPE, problem + '; send {"rows": [{...}, ...]} or [{...}, ...]')


def _problem_of(row: Any) -> str | None:
    if not isinstance(row, dict | _Flaw):
        return 'it is not an object; send a row as {"column": value, ...}'
    return _flaw_in(row, ())


def _flaw_in(value: Any, keys: tuple[str, ...]) -> str | None:
    match value:
        case _Flaw(problem):
            pass
        case str() if _SURROGATE.search(value):
            problem = "the text holds half of a surrogate pair, which is not Unicode"
        case list():
            return next(filter(None, (_flaw_in(item, keys) for item in value)), None)
        case dict():
            found = (_flaw_in(part, (*keys, key)) for key, item in value.items() for part in (key, item))
            return next(filter(None, found), None)
        case _:
            return None
    return f"column {clipped('.'.join(keys))!r}: {problem}" if keys else problem
