import bz2
import gzip

import pyarrow as pa
import pytest

from holdall.data import delimited, open_source
from holdall.errors import InputError
from tests.data.files import read, write

CLEAN = "name,tags,y\nZoë,a|b,1\nAl,c,0\n"
ROWS = [{"name": "Zoë", "tags": "a|b", "y": "1"}, {"name": "Al", "tags": "c", "y": "0"}]

SAME_TABLE = {
    "commas": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and quotes": '"name";"tags";"y"\n"Zoë";"a|b";1\n"Al";"c";0\n',
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "padded header": CLEAN.replace("name,tags", " name , tags"),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    **{codec: pa.compress(CLEAN.encode(), codec, asbytes=True) for codec in ("gzip", "zstd", "lz4")},
    "bz2": bz2.compress(CLEAN.encode(), 1),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    assert read(write(tmp_path / "data", SAME_TABLE[form])) == ROWS


def test_parquet_is_known_by_its_content(tmp_path):
    path = write(tmp_path / "data.parquet", pa.Table.from_pylist(ROWS))
    assert read(path.rename(tmp_path / "data.csv")) == ROWS


def test_quoted_cells_may_hold_separators_quotes_and_line_breaks(tmp_path):
    path = write(tmp_path / "data.csv", '"a,b,c";"two\nlines"\n"x;y";"say ""hi""\nthere"\n')
    assert read(path) == [{"a,b,c": "x;y", "two\nlines": 'say "hi"\nthere'}]


def test_a_blank_line_under_a_single_name_is_a_missing_value(tmp_path):
    assert read(write(tmp_path / "data.csv", "tags\na|b\n\nc\n")) == [{"tags": "a|b"}, {"tags": ""}, {"tags": "c"}]


def test_a_single_column_may_hold_commas_only_in_quotes(tmp_path):
    assert read(write(tmp_path / "data.csv", 'name\n"a,b"\n')) == [{"name": "a,b"}]


def test_unnamed_columns_are_named_by_their_place(tmp_path):
    assert open_source(write(tmp_path / "data.csv", ",a,\n1,2,3\n")).names == ["column 1", "a", "column 3"]


@pytest.mark.parametrize("content", ["a,b", "a,b\n", "a,b\n\n"])
def test_a_lone_header_has_no_rows(tmp_path, content):
    assert read(write(tmp_path / "data.csv", content)) == []


def test_lines_are_counted_as_an_editor_counts_them(tmp_path):
    source = open_source(write(tmp_path / "data.csv", '\na,b\n1,"x\ny"\n\n2,z\n'))
    assert [source.locate(0), source.locate(1)] == ["line 3", "line 6"]


def test_batches_cover_the_file_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 256)
    source = open_source(write(tmp_path / "data.csv", {"a": range(1000), "b": range(1000)}))
    batches = list(source.batches(["b"]))
    assert len(batches) > 10
    assert [int(cell) for batch in batches for cell in batch.columns["b"].to_pylist()] == list(range(1000))
    assert all(batch.columns["b"][0].as_py() == str(batch.first_row) for batch in batches)
    assert batches[-1].done == 1


REFUSED = {
    "empty": ("", "is empty"),
    "only blank lines": ("\n\n", "is empty"),
    "short row": ("a,b\n1,2\n\n3\n", "line 4: 1 cell where the header on line 1 has 2"),
    "long row": ("a,b\n1,2,3\n", "line 2: 3 cells where"),
    "quote that swallows rows": ('a,b\n1,"x\n2,y\n3,z\n', "line 2: a quote is not closed"),
    "two stray quotes": ('a\tb\n1\t"x\n2\t"y\n3\tz\n', "line 2: a quote is not closed"),
    "latin-1": ("a,b\n1,2\n3,é\n".encode("latin-1"), "line 3: the text is not UTF-8"),
    "latin-1 header": ("é,b\n1,2\n".encode("latin-1"), "line 1: the text is not UTF-8"),
    "repeated name": ("a,b,a\n1,2,3\n", "more than one column named 'a'"),
    "cut gzip": (gzip.compress(b"a,b\n" + b"".join(b"%d,2\n" % i for i in range(99_999)))[:-999], "cut short"),
    "cut parquet": (b"PAR1 and no more", "damaged Parquet"),
    "spreadsheet": (b"PK\x03\x04....", "spreadsheet"),
    "json lines": ('{"a": 1}\n', "is JSON"),
    "binary": (bytes(range(256)), "not a text file"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_malformed_file_is_refused_with_its_name_and_the_cause(tmp_path, fault):
    content, cause = REFUSED[fault]
    with pytest.raises(InputError, match=rf"data\.csv.*{cause}"):
        read(write(tmp_path / "data.csv", content))


def test_what_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        open_source(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="is a folder"):
        open_source(tmp_path)


def test_a_missing_column_gets_a_suggestion(tmp_path):
    source = open_source(write(tmp_path / "data.csv", CLEAN))
    with pytest.raises(InputError, match="no column 'Tag'; did you mean 'tags'"):
        source.require(["Tag"])
    with pytest.raises(InputError, match="no column 'price'; its header names 'name', 'tags', 'y'"):
        source.require(["price"])
