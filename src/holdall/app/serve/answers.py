"""What the server says. Every error has one shape, which is made here."""

import json
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple, Self

ROWS_SHOWN = 20  # enough to see a pattern, few enough that an error stays small


class Answer(NamedTuple):
    status: int
    body: bytes


class Fault(Enum):
    """A name, in lower case, is an error's `code`."""

    BAD_HTTP = 400, "The request is not HTTP/1, or its headers are too long"
    BAD_JSON = 400, "The body is not JSON in UTF-8"
    BAD_SHAPE = 400, "The body is neither an object with `rows` alone nor an array"
    TOO_DEEP = 400, "Arrays and objects are nested too deeply"
    NOT_FOUND = 404, "There is no such route"
    BAD_METHOD = 405, "The route takes another method"
    TOO_SLOW = 408, "The body did not arrive in time"
    BODY_TOO_LARGE = 413, "The body has too many bytes"
    TOO_MANY_ROWS = 413, "The body has too many rows"
    BAD_ROWS = 422, "Some rows cannot be read"
    INTERNAL = 500, "The server or the model failed"
    OVERLOADED = 503, "The queue is full, or too many bytes are held"

    def __init__(self, status: int, meaning: str) -> None:
        self.status, self.meaning, self.code = status, meaning, self.name.lower()


class Refusal(Exception):
    def __init__(self, fault: Fault, message: str, rows: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        shown = [{"row": row, "message": problem} for row, problem in sorted((rows or {}).items())[:ROWS_SHOWN]]
        error = {"code": fault.code, "message": message, "rows": shown}
        self.answer = Answer(fault.status, json.dumps({"error": error}).encode())

    @classmethod
    def of_rows(cls, problems: Mapping[int, str]) -> Self:
        first, others = min(problems), len(problems) - 1
        more = f" (and {others:,} more bad {'row' if others == 1 else 'rows'})" if others else ""
        return cls(Fault.BAD_ROWS, f"row {first}: {problems[first]}{more}", problems)

    @classmethod
    def of_bug(cls) -> Self:
        return cls(Fault.INTERNAL, "the server failed on this request; its log says why")


def clipped(text: str, limit: int = 100) -> str:
    """A piece of a request, fit to be sent back."""
    return text if len(text) <= limit else text[:limit] + "..."
