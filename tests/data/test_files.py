import bz2
import csv
import gzip
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from holdall.data.batch import BadRows
from holdall.data.cells.ids import Lists, as_ids
from holdall.data.cells.numbers import as_numbers
from holdall.data.files import Expected, Reading, open_source, text
from holdall.errors import InputError
from tests.data.files import opened, read, write
from tests.data.test_cells import hashes

CLEAN = "name,tags,y\nZoë,a|b,1\nAl,c,0\n"
ROWS = [{"name": "Zoë", "tags": "a|b", "y": "1"}, {"name": "Al", "tags": "c", "y": "0"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)

SAME_TABLE = {
    "commas": CLEAN,
    **{f"separated by {each!r}": CLEAN.replace(",", each) for each in "\t;\x01: "},
    "semicolons and quotes": '"name";"tags";"y"\n"Zoë";"a|b";1\n"Al";"c";0\n',
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n \t\n") + "\x1a",
    "rows of empty cells": ",,\n" + CLEAN.replace("\n", '\n,,\n"", ,\n'),
    "padded cells": CLEAN.replace(",", " , "),
    "padded quotes": 'name, "tags", y\n"Zoë" , "a|b", 1\nAl, "c" , 0\n',
    "header case": CLEAN.replace("name,tags,y", "NAME,Tags,Y"),
    "title": "Clicks, by day\nsep=,\n\n" + CLEAN,
    "padded title": "Report,,\nExported,today,\n,,\n" + CLEAN,
    "header twice": CLEAN.replace("Al", "name,tags,y\nAl"),
    "rows end in a separator": CLEAN.replace("1\n", "1,\n").replace("0\n", "0,\n"),
    "header ends in a separator": CLEAN.replace("y\n", "y,\n"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")},
    **{codec: pa.compress(CLEAN.encode(), codec, asbytes=True) for codec in ("gzip", "zstd", "lz4")},
    "gzip in two members": gzip.compress(CLEAN[:20].encode()) + gzip.compress(CLEAN[20:].encode()),
    "bz2": bz2.compress(CLEAN.encode(), 1),
    "json lines": LINES,
    "json lines from windows": ("\r\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-16"),
    "json lines in zstd": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "json keys in any case": LINES.replace('"name": "Al"', '"Name": "Al"'),
}


@pytest.fixture(params=[1 << 22, 7], ids=["one block", "tiny blocks"])
def _any_blocks(request, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", request.param)


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    assert read(write(tmp_path / "data", SAME_TABLE[form]), names=[*ROWS[0]]) == ROWS


def test_tables_in_columns(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    parquet = write(tmp_path / "data.parquet", table).rename(tmp_path / "data.csv")  # known by its content
    for data in (parquet, table, table.to_batches()[0], table.to_pydict(), table.to_pandas().set_index("name")):
        assert read(data) == ROWS


def test_a_frame_may_mix_types_and_hold_long_integers():
    frame = pd.DataFrame({"a": [1, "x", None], "b": [2**70, 5, 6], 7: pd.array([2**62 + 1, None, 3], "Int64")})
    assert pa.Table.from_pylist(read(frame)).to_pydict() == {
        "a": ["1", "x", ""],
        "b": [str(2**70), "5", "6"],
        "7": [str(2**62 + 1), "", "3"],
    }


def test_what_was_assumed_is_told(tmp_path):
    source = opened(write(tmp_path / "a.csv", ("Title\n" + CLEAN + ",,\n").encode("cp1252")))
    list(source.batches(["y"]))
    assert all(any(words in note for note in source.notes) for words in ("Windows-1252", "line 2", "empty cells"))


def test_options_overrule_guesses(tmp_path):
    path = write(tmp_path / "a.csv", "имя~y\nЯн,1~1\n".encode("cp1251"))
    assert read(path, encoding="cp1251", separator="~") == [{"имя": "Ян,1", "y": "1"}]
    for wrong in ({"encoding": "rot13"}, {"encoding": "none"}, {"separator": "::"}, {"decimal": ";"}):
        with pytest.raises(InputError):
            Reading(**wrong)


CELLS = st.text(st.sampled_from('ab,;"\n\ré\t '), max_size=5).map("x{}x".format)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(CELLS, min_size=2, max_size=2), max_size=6), st.integers(3, 60), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_comes_back(tmp_path_factory, rows, block, separator):
    csv.writer(content := io.StringIO(), delimiter=separator).writerows([["a", "y"], *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_BYTES", block)
        found = read(write(tmp_path_factory.getbasetemp() / "written.csv", content.getvalue()))
    assert [[*row.values()] for row in found] == rows


def test_a_single_column(tmp_path):
    assert read(write(tmp_path / "data.csv", "y\na|b\n\nc d\n")) == [{"y": "a|b"}, {"y": ""}, {"y": "c d"}]
    assert read(write(tmp_path / "data.csv", 'y\n"a,b"\n')) == [{"y": "a,b"}]


def test_unnamed_columns_are_named_by_their_place(tmp_path):
    assert opened(write(tmp_path / "data.csv", ",y,\n1,2,3\n")).names == ["0", "y", "2"]


@pytest.mark.parametrize("content", ["a,y", "a,y\n", "a,y\n\n"])
def test_a_lone_header_has_no_rows(tmp_path, content):
    assert read(write(tmp_path / "data.csv", content)) == []


def test_a_row_that_holds_the_label_s_name_is_no_header(tmp_path):
    assert len(read(write(tmp_path / "data.csv", ",a,y\n1,2,n\n2,3,y\n3,4,y\n"))) == 3


@pytest.mark.parametrize(
    ("content", "label", "names", "rows"),
    [
        ("1\t5\tab\n0\t\tcd\n", "0", "012", 2),
        ("1,5;x;yes\n2,5;y;no\n", "2", "012", 2),
        ("Log\nx,cat\ny,dog\nz,cat\n", "1", "01", 3),
        ("a,b,c\n1,5,x\n0,6,y\n", "0", "abc", 2),
        ("0,1,2\n1,5,x\n0,6,y\n", "0", "012", 2),
        ("a,9\nx,1\ny,0\n", "9", "a9", 2),
    ],
)
def test_a_label_by_number_works_with_a_header_and_without(tmp_path, content, label, names, rows):
    found = read(write(tmp_path / "data", content), label)
    assert ("".join(found[0]), len(found)) == (names, rows)


def test_a_file_with_no_header_may_lack_the_label(tmp_path):
    def names(content):
        return open_source(write(tmp_path / "data", content), Expected("1", ("0", "2"), 3), Reading()).names

    assert (names("a,1,b\n"), names("a,b\n")) == (["0", "1", "2"], ["0", "2"])
    with pytest.raises(InputError, match="has 4 columns, and the model's file had 3"):
        names("a,b,c,d\n")


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("x;y\n1,234;1\n2,5;0\n", {}, [1.234, 2.5]),
        ("x;z;y\n1.234;0,5;1\n1,234;1;0\n", {}, [1234, 1.234]),
        ("x;z;y\n1.234;0,5;1\n0.5;1;0\n", {}, [1.234, 0.5]),
        ('x,y\n"1,234",1\n0.5,0\n', {}, [1234, 0.5]),
        ("x;y\n1,234;1\n1.234;0\n", {"decimal": ","}, [1.234, 1234]),
    ],
)
def test_the_decimal_mark_is_the_column_s_or_else_the_file_s(tmp_path, content, options, expected):
    (batch,) = opened(write(tmp_path / "data", content), **options).batches(["x"])
    assert batch.read("x", as_numbers, numeric=True).tolist() == expected


def test_batches_cover_the_file_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 256)
    batches = list(opened(write(tmp_path / "data.csv", {"a": range(1000), "y": range(1000)})).batches(["y"]))
    assert len(batches) > 10
    assert [int(cell) for batch in batches for cell in batch.columns["y"].to_pylist()] == list(range(1000))
    assert all(batch.locate(0).endswith(f"line {int(batch.columns['y'][0].as_py()) + 2}") for batch in batches)
    assert batches[-1].done == 1


BAD_ROWS = {  # each has two good rows
    "short row": ('\na,y\n1,"x\ny"\n\n3\n4,5\n', "line 6: 1 cell where the header on line 2 has 2"),
    "long row": ("a,y\r\n1,2\r\n1,2,3\r\n4,5\r\n", "line 3: 3 cells where"),
    "quote that swallows rows": ('a,y\n1,"x\n2,y\n3,z\n', "line 2: a quote is not closed"),
    "quote at the very end": ('a,y\n2,y\n3,z\n1,"x', "line 4: a quote is not closed"),
    "two stray quotes": ('a\ty\n1\t"x\n2\t"y" z\n3\tz\n', "line 2: a quote is not closed"),
    "a byte that is not UTF-8": ("a,y\né,2\n".encode() + b"3,\xe9\n4,5\n", "line 3: the text is not in the encoding"),
    "cut json": ('{"y": 1}\n\n{"y": 2\n{"y": 3}\n', "line 3: the line is not a whole JSON object"),
    "comment": ('// rows\n{"y": 1}\n{"y": 3}\n', "line 1: the line is not a whole JSON object"),
    "two objects": ('{"y": 1}\n{"y": 2}{"y": 2}\n{"y": 3}\n', "line 2: the line is not a whole JSON object"),
    "no object": ('{"y": 1}\nnull\n{"y": 3}\n', "line 2: the line is not a JSON object"),
    "deep json": ('{"y": 1}\n{"y": 2}\n{"y": ' + "[" * 3000 + "]" * 3000 + "}\n", "line 3: the JSON is nested"),
    "object for a value": ('{"y": 1}\n{"y": {"a": 1}}\n{"y": 3}\n', "line 2, column 'y': an object"),
    "half a character": ('{"y": "a"}\n{"y": "\\ud800"}\n{"y": "b"}\n', "line 2, column 'y': .*surrogate"),
}


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize("fault", BAD_ROWS)
def test_a_bad_row_stops_the_run_or_is_skipped(tmp_path, fault):
    content, cause = BAD_ROWS[fault]
    with pytest.raises(InputError, match=rf"data\.csv, {cause}"):
        read(path := write(tmp_path / "data.csv", content))
    assert (len(read(path, bad_rows=(skipped := BadRows(skip=True)))), skipped.count) == (2, 1)


REFUSED = {
    "empty": ("", "is empty"),
    "only blank lines": ("\n\n", "is empty"),
    "repeated name": ("a,y,a\n1,2,3\n", "more than one column named 'a'"),
    "cut gzip": (gzip.compress(b"a,y\n" + b"".join(b"%d,2\n" % i for i in range(99_999)))[:-999], "cut short"),
    "cut utf-16": (CLEAN.encode("utf-16")[:-1], "cut short"),
    "cut parquet": (b"PAR1 and no more", "damaged Parquet"),
    "spreadsheet": (b"PK\x03\x04....", "spreadsheet"),
    "json array": ('[\n  {"a": 1}\n]', "one JSON document"),
    "binary": (bytes(range(256)), "not a text file"),
    "no line end": ("a,y\n" + "1," * 2_200_000, "line 2: over 4 MB"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_malformed_file_is_refused_with_its_name_and_the_cause(tmp_path, fault, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1 << 16)
    content, cause = REFUSED[fault]
    with pytest.raises(InputError, match=rf"data\.csv.*{cause}"):
        read(write(tmp_path / "data.csv", content))


@pytest.mark.parametrize("block", [1 << 22, 150])
def test_json_keeps_its_values_whichever_parser_reads_them(tmp_path, monkeypatch, block):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    ids = [*range(9), 2**53 + 1, 2**64 + 1, *["2024-01-02"] * 9, 7.0, *[0.5] * 9, 2**53 + 1, True, None]
    rows = [{"user": {"id": id}, "tags": [n, n + 1] if n % 13 else "1|2"} for n, id in enumerate(ids)] + [{"late": 1}]
    source = opened(write(tmp_path / "a", "".join(json.dumps(row) + "\n" for row in rows)))
    assert source.names == ["user.id", "tags", "late"]
    batches = [*source.batches(source.names)]
    texts = [*map(str, ids[:20]), "7", *map(str, ids[21:-2]), "true", "", ""]
    assert [each for batch in batches for each in batch.read("user.id", as_ids).to_pylist()] == hashes(*texts)
    tags = [each for batch in batches for each in batch.read("tags", Lists()).to_pylist()]
    assert tags == [hashes(*map(str, (n, n + 1) if n % 13 else (1, 2))) for n in range(len(ids))] + [[]]
    assert not any(batch.faults for batch in batches)


def test_keys_that_no_row_has(tmp_path):
    source = opened(write(tmp_path / "a", LINES))
    list(source.batches(["y", "price"]))
    assert "has the key 'price'" in source.notes[0]
    with pytest.raises(InputError, match="or any other that is needed"):
        list(source.batches(["price"]))


def test_folders_and_patterns_in_counting_order(tmp_path):
    write(tmp_path / "logs/day=10/part.parquet", {"Y": [3], "a": ["c"]})
    write(tmp_path / "logs/day=2/part.csv.gz", gzip.compress(b"a;y\na;1\n"))
    write(tmp_path / "logs/day=9/part.jsonl", {"a": ["b"], "y": [2]})
    for name in ("_SUCCESS", ".part.crc", "README.txt", "day=9/manifest.json", "model/graph.json"):
        write(tmp_path / "logs" / name, "not data")
    write(tmp_path / "logs/model/manifest.json", '{"format": "holdall-model"}')
    write(tmp_path / "logs/empty.csv", "")
    expected = [{"a": a, "y": y, "day": day} for a, y, day in zip("abc", "123", ("2", "9", "10"), strict=True)]
    assert read(tmp_path / "logs") == read(f"{tmp_path}/logs/day*") == read(f"{tmp_path}/**/part.*") == expected
    write(tmp_path / "logs/day=11/part.csv", "b,y\n1,1\n")
    with pytest.raises(InputError, match=r"day=2.part\.csv\.gz has no column 'b'"):
        read(tmp_path / "logs")


def test_files_of_data_are_not_passed_over_for_their_names(tmp_path):
    for number, name in enumerate(["_b.csv", "a.csv", "license.csv"]):
        write(tmp_path / name, f"a,y\n{number},1\n")
    assert sorted(row["a"] for row in read(tmp_path)) == ["0", "1", "2"]


def test_parquet_text_that_is_not_utf_8_is_refused(tmp_path):
    path = write(tmp_path / "a.parquet", {"x": pa.array([b"\xff"]).view(pa.string()), "y": [1]})
    with pytest.raises(InputError, match="damaged Parquet"):
        read(path)


def test_what_holds_no_table_is_refused(tmp_path):
    path = write(tmp_path / "in/a.csv", CLEAN)
    (tmp_path / "out").mkdir()
    causes = {
        "does not exist": tmp_path / "absent",
        "no file with data": tmp_path / "out",
        "twice": [path, path.parent],
    }
    for cause, data in (causes | {"no file": f"{tmp_path}/*.tsv", "cannot read a ndarray": np.zeros(3)}).items():
        with pytest.raises(InputError, match=cause):
            opened(data)


def test_a_missing_column_gets_a_suggestion(tmp_path):
    source = opened(write(tmp_path / "data.csv", CLEAN))
    with pytest.raises(InputError, match="no column 'Tag'; did you mean 'tags'"):
        source.require(["Tag"])
    with pytest.raises(InputError, match="no column 'price'; it has 'name', 'tags', 'y'"):
        source.require(["price"])
