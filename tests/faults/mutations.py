"""Damage for bytes, for cells and for folders. Checksums are repaired, so that a mutant gets past them."""

import json
import re
import shutil
from hashlib import sha256

import numpy as np

from holdall.graph.stored import arrays
from tests.graph.mutants import mutated

TEXTS = [
    *("", " ", '"', '""', "'", "\\", "\0", "\r", "\n", "\r\n", "\t", ",", ";", "|", "||", ":", "\ufeff"),
    *("[", "]", "[]", "[[1]]", "['a', 1]", "{", "}", "{}", '{"a": {"b": [1, null]}}', "null", "true", "NaN", "-inf"),
    *("-", "+", ".", "-0", "1e999", "1e-999", "1e308", "-1e308", "1.23457E+15", "1,234", "1.234,5", "0x1f"),
    *("9223372036854775808", "-9223372036854775809", "9" * 400, "9" * 5000, "٣", "²", "１２", "İ", "e\u0301", "🙂"),
    *("\\ud800", "\\u0000", "0000-00-00", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:60-23:59", "2024-02-30"),
    *("31/12/2024", "12/31/24 25:00", "Dec 25, 2024 2:00 PM", "24:00:00", "%", "%Y%Y", "%s", "%Z", "%c"),
    *("%G", "(", "*", "\x1a", "\x85", "1_0", "$3"),
]  # fmt: skip
PIECES = [*(text.encode() for text in TEXTS), b"\xff", b"\xff\xfe", b"\xc3", b"\xed\xa0\x80", b"[" * 2000, b"PAR1"]
VALUES = [
    *(None, True, 0, -1, 0.5, 1e308, -1e308, 5e-324, 2**53 + 1, 2**63, -(2**63) - 1, 2**64, 10**30, 10**400, "\ud800"),
    *([], [None], [[]], [1, "a"], [0.5], [True], [2**64], [{}], [{"a": 1}], {}, {"": None}, {"a": {"b": [1]}}),
]


def pick(items, random):
    return items[random.integers(len(items))]


def spoiled(content, random):
    """A few bytes or words are changed, dropped, repeated or added, or the end is cut off."""
    for _ in range(pick([1, 1, 2, 5], random)):
        start = int(random.integers(len(content) + 1))
        stop = start + pick([1, 1, 2, 8, 100], random)
        match random.integers(12):
            case 0:
                content = content[:start]
            case 1:
                content = content[:start] + content[stop:]
            case 2:
                content = content[:start] + content[start:stop] * pick([2, 50], random) + content[stop:]
            case 3 | 4 | 5:
                content = content[:start] + random.bytes(1) + content[start + 1 :]
            case 6 | 7:
                content = content[:start] + pick(PIECES, random) + content[start:]
            case _ if words := [*re.finditer(rb"[\w.-]+", content)]:
                word = pick(words, random)
                content = content[: word.start()] + pick(PIECES, random) + content[word.end() :]
    return content


def flipped(content, random):
    """As long as before, for formats that would notice anything else at once."""
    content = bytearray(content)
    for place in random.integers(len(content), size=pick([1, 1, 3], random)):
        content[place] = pick([0, 1, 127, 255, content[place] ^ 1 << random.integers(8)], random)
    return bytes(content)


def odd_records(records, random):
    """Some cells or all of a column hold something odd, or a column has another name."""
    records = [dict(record) for record in records]
    for _ in range(pick([0, 1, 1, 3], random)):
        key, odd = pick([*records[0]], random), [pick(TEXTS + VALUES, random) for _ in range(pick([1, 2, 9], random))]
        share, name = pick([0.03, 0.03, 0.5, 1], random), pick(TEXTS, random) if random.random() < 0.1 else key
        for record in records:
            value = record.pop(key, None)
            record[name] = pick(odd, random) if random.random() < share else value
    return records


def odd_arrays(named, random):
    named = dict(named)
    name = pick([*named], random)
    array = named[name]
    match random.integers(7):
        case 0:
            del named[name]
        case 1:
            named[name] = pick([*named.values()], random)
        case 2:
            with np.errstate(all="ignore"):
                named[name] = array.astype(pick(["?", "u1", "i4", "i8", "f2", "f4", "f8"], random))
        case 3:
            rows = np.atleast_1d(array)
            named[name] = pick([rows[:0], rows[1:], rows[::-1], rows[None], np.concatenate([rows, rows])], random)
        case 4:
            named[name + pick([":sum", ":step", ":x", "x"], random)] = pick([*named.values()], random)
        case _ if array.size:
            named[name] = array = array.copy()
            odd = [np.nan, np.inf, -3e38, 0] if array.dtype.kind == "f" else [-1, 0, 2**31, 2**62, -(2**63)]
            with np.errstate(all="ignore"):
                array.flat[random.integers(array.size)] = np.array(pick(odd, random)).astype(array.dtype)
    return named


def write_mutant(source, folder, parts, random):
    """A copy of a model's folder, or a run's checkpoint, with one of these parts changed."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder)
    manifest, part = json.loads((folder / "manifest.json").read_bytes()), pick(parts, random)
    files = manifest["parts"][part]
    document, content = ((folder / files[role]["file"]).read_bytes() for role in ("document", "arrays"))
    if random.random() < 0.03:
        del manifest["parts"][part]
    elif (named := arrays.views(memoryview(content), part)) and random.random() < 0.5:
        content = b"".join(arrays.pieces(odd_arrays(named, random)))
    else:
        document = json.dumps(mutated(json.loads(document), random)).encode()
    for role, each in ("document", document), ("arrays", content):
        (folder / files[role]["file"]).write_bytes(each)
        files[role] |= {"size": len(each), "sha256": sha256(each).hexdigest()}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
