"""The OpenAPI 3.1 description of the server, with one model's columns."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from holdall.app.serve.answers import ROWS_SHOWN, Fault
from holdall.app.serve.columns import KEYS_SHOWN
from holdall.app.serve.limits import MAX_DEPTH, Limits

Document = dict[str, Any]

_TEXT = {"type": "string"}
_ID = {"type": ["string", "number", "boolean", "null"]}
_KINDS: dict[str, Document] = {
    "number": {"type": ["number", "string", "null"], "description": "A number, or text that spells one"},
    "id": _ID | {"description": "An id. Integers stay exact"},
    "list": {"type": ["array", *_ID["type"]], "items": _ID, "description": "Ids, in an array or joined by `|`"},
    "time": {
        "type": ["string", "number", "null"],
        "description": "In ISO 8601, as a count from 1970, or as in training",
    },
}


def describe(kinds: Mapping[str, str], digest: str, limits: Limits) -> Document:
    about = (
        f"Scores rows with model {digest}. A body has at most {limits.body_bytes:,} bytes and {limits.rows:,} rows, "
        f"and nests at most {MAX_DEPTH} deep."
    )
    rows = {"type": "array", "items": _named("Row"), "maxItems": limits.rows}
    body = {"oneOf": [_object(rows=rows) | {"additionalProperties": False}, rows]}
    predict = _operation("predict", "Give a probability for each row", _json(_named("Scores")))
    predict["requestBody"] = {"required": True, "content": _json(body)}
    predict["responses"] |= _errors()
    paths = {
        "/predict": {"post": predict},
        "/health": {"get": _operation("health", "Say which model is being served", _json(_named("Health")))},
        "/metrics": {"get": _operation("metrics", "Give Prometheus metrics", {"text/plain": {"schema": _TEXT}})},
        "/openapi.json": {"get": _operation("openapi", "Give this document", _json({"type": "object"}))},
    }
    version = import_module("holdall").__version__  # `import holdall` would count as an import of every layer
    return {
        "openapi": "3.1.0",
        "info": {"title": "holdall", "version": version, "description": about},
        "paths": paths,
        "components": {"schemas": _schemas(kinds)},
    }


def _schemas(kinds: Mapping[str, str]) -> Document:
    digest = _TEXT | {"description": "The start of the SHA-256 of the model's manifest"}
    bad_row = _object(row={"type": "integer", "minimum": 0}, message=_TEXT)
    return {
        "Row": {
            "type": "object",
            "description": "An absent key is a missing value. Names match in any case, and nested keys join with dots",
            "properties": {name: _KINDS[kind] for name, kind in kinds.items()},
        },
        "Scores": _object(
            scores=_array({"type": "number", "format": "float", "minimum": 0, "maximum": 1}, "One a row, in order"),
            model=digest,
            absent_columns=_array(_TEXT, "The model's columns that no row had"),
            unknown_keys=_array(_TEXT, f"The first {KEYS_SHOWN} keys that the model does not read"),
        ),
        "Health": _object(
            status=_TEXT,
            model=digest,
            refused={"type": ["string", "null"], "description": "Why what the folder now holds is not being served"},
        ),
        "Error": _object(
            error=_object(
                code=_TEXT | {"enum": [fault.code for fault in Fault]},
                message=_TEXT,
                rows=_array(bad_row, f"The first {ROWS_SHOWN} bad rows, counted from 0"),
            )
        ),
    }


def _errors() -> Document:
    return {
        str(status): {
            "description": "\n".join(f"- `{fault.code}`: {fault.meaning}" for fault in Fault if fault.status == status),
            "content": _json(_named("Error")),
        }
        for status in sorted({fault.status for fault in Fault} - {404, 405})
    }


def _operation(name: str, summary: str, content: Document) -> Document:
    return {"operationId": name, "summary": summary, "responses": {"200": {"description": "OK", "content": content}}}


def _object(**properties: Document) -> Document:
    return {"type": "object", "properties": properties, "required": [*properties]}


def _array(items: Document, description: str) -> Document:
    return {"type": "array", "items": items, "description": description}


def _named(schema: str) -> Document:
    return {"$ref": f"#/components/schemas/{schema}"}


def _json(schema: Document) -> Document:
    return {"application/json": {"schema": schema}}
