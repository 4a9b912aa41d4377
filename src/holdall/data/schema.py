"""What a user says of some columns, in the place of a guess."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from holdall.data.cells.ids import is_separator
from holdall.data.cells.times import FORMATS, is_format
from holdall.errors import InputError

Kind = Literal["number", "id", "list", "time"]
Schema = Mapping[str, Any] | str | PathLike[str]  # itself, its JSON, or the path of that


@dataclass(frozen=True)
class Spec:
    kind: Kind | Literal["drop"]
    option: str | None = None  # a list's separator or a time's format; None to work it out


def specs_of(schema: Schema | None, named: Mapping[str, Iterable[str]]) -> list[tuple[str, Spec]]:
    """Of a schema, and of the columns that are `named` for each kind."""
    where, entries = _entries(schema)
    specs = [(str(name), _spec(entry, f"{where}, column {name!r}")) for name, entry in entries]
    return specs + [(name, _spec(kind, name)) for kind, names in named.items() for name in names]


def _entries(schema: Schema | None) -> tuple[str, Iterable[tuple[Any, Any]]]:
    if schema is None or isinstance(schema, Mapping):
        return "the schema", (schema or {}).items()
    if not isinstance(schema, str | PathLike):
        raise InputError(f"the schema is a dict of columns, its JSON or a path, not a {type(schema).__name__}")
    inline = isinstance(schema, str) and schema.lstrip().startswith("{")
    where = "the schema" if inline else str(schema)
    try:
        document = json.loads(str(schema) if inline else Path(schema).read_bytes(), object_pairs_hook=_Pairs)
    except FileNotFoundError:
        raise InputError(f"{schema} does not exist; check the path") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON ({error})") from None
    if not isinstance(document, _Pairs):
        raise InputError(f'{where} must be a JSON object, such as {{"user": "id", "price": "number"}}')
    return where, document


class _Pairs(list[tuple[str, Any]]):
    """An object that keeps a key which it has twice."""


def _spec(entry: Any, where: str) -> Spec:
    entry = dict(entry) if isinstance(entry, _Pairs) else entry
    match {"kind": entry} if isinstance(entry, str) else entry:
        case {"kind": "number" | "id" | "list" | "time" | "drop" as kind, **rest} if not rest:
            return Spec(kind)
        case {"kind": "list", "separator": str(separator), **rest} if is_separator(separator) and not rest:
            return Spec("list", separator)
        case {"kind": "time", "format": str(format), **rest} if not rest:
            if not is_format(format):
                raise InputError(f"{where}: {format!r} is neither a strptime pattern nor one of {', '.join(FORMATS)}")
            return Spec("time", format)
    raise InputError(
        f'{where}: {entry!r} is not "number", "id", "list", "time" or "drop", '
        'nor like {"kind": "list", "separator": ";"} or {"kind": "time", "format": "dmy"}'
    )
