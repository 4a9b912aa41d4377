import json

import numpy as np
import pyarrow as pa
import pytest

from holdall.data import Encoding, Examples, delimited, open_source, training
from holdall.data.cells import as_ids
from holdall.data.examples import Encoded
from holdall.data.features import QUANTILES, NumberFeature
from holdall.errors import InputError
from tests.data.files import prepared, write


def columns(rows=200):
    random = np.random.default_rng(0)
    return {
        "user_id": random.integers(10, size=rows),
        "price": random.normal(size=rows).round(3),
        "tags": random.choice(["a|b", "b", "", "c|a|b"], rows),
        "y": random.integers(2, size=rows),
    }


def encoded(encoding, path):
    (batch,) = open_source(path).batches(encoding.columns)
    return Examples.join(encoding.encode(batch))


def assert_same(left, right):
    for field in ("dense", "values", "offsets"):
        np.testing.assert_array_equal(getattr(left, field), getattr(right, field))


def test_csv_and_parquet_give_the_same_examples(tmp_path):
    table = columns()
    native = {**table, "tags": [tags.split("|") for tags in table["tags"]], "y": table["y"] == 1}
    text, stored = prepared(write(tmp_path / "a.csv", table)), prepared(write(tmp_path / "a.parquet", native))
    assert [feature.kind for feature in text.encoding.features.values()] == ["id", "number", "list"]
    assert_same(text.examples, stored.examples)
    np.testing.assert_array_equal(text.labels, stored.labels)


def test_a_stored_encoding_reads_a_file_as_training_did(tmp_path, monkeypatch):
    table = columns()
    with monkeypatch.context() as patch:
        patch.setattr(delimited, "BLOCK_BYTES", 256)
        data = prepared(write(tmp_path / "a.csv", table))
    document, arrays = data.encoding.to_stored()
    encoding = Encoding.from_stored(json.loads(json.dumps(document)), arrays)
    assert_same(encoded(encoding, write(tmp_path / "b.csv", dict(reversed(table.items())))), data.examples)


def test_ids_are_their_hashes_whether_seen_or_not_and_missing_numbers_have_a_row(tmp_path):
    encoding = prepared(write(tmp_path / "a.csv", columns())).encoding
    examples = encoded(encoding, write(tmp_path / "b.csv", "user_id,price,tags\n3,,a|new|b\n99,1e300,new\n"))
    assert np.diff(examples.offsets).reshape(3, 2).tolist() == [[1, 1], [1, 1], [3, 1]]
    hashes = as_ids(pa.array(["3", "99", "a", "new", "b", "new"])).hashes.tolist()
    assert examples.values.tolist() == [*hashes[:2], QUANTILES + 1, QUANTILES, *hashes[2:]]
    assert [*encoding.to_stored()[1]] == ["t1.knots"]
    assert examples.dense.tolist() == [[0], [1]]


def test_useless_columns_are_left_out_with_the_reason(tmp_path):
    extra = {"index": range(200), "uuid": [f"u{n}" for n in range(200)], "one": [1] * 200, "none": [""] * 200}
    data = prepared(write(tmp_path / "a.csv", {**columns(), **extra}), drop=["price"])
    assert {decision.column: decision.reason for decision in data.decisions if not decision.fits} == {
        "index": "counts the rows",
        "uuid": "no value occurs twice",
        "one": "the same in every row",
        "none": "the same in every row",
        "price": "named in --drop",
    }
    assert data.encoding.columns == ["user_id", "tags"]


def test_held_out_rows_have_both_classes_follow_the_seed_and_shape_nothing(tmp_path):
    table = {"x": np.arange(1000.0) ** 2, "y": np.arange(1000) < 2}
    data, again, other = (prepared(write(tmp_path / "a.csv", table), seed=seed) for seed in (1, 1, 2))
    assert (data.labels[data.held_out].sum(), data.held_out.sum()) == (1, 201)
    assert (data.held_out == again.held_out).all()
    assert (data.held_out != other.held_out).any()
    assert not np.isin(data.encoding.features["t0"].knots, table["x"][data.held_out]).any()


def test_kinds_come_from_the_whole_file_not_its_top(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SAMPLE_ROWS", 100)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 512)
    data = prepared(write(tmp_path / "a.csv", {"x": ["1", "2"] * 500 + ["a|b", "c"] * 500, "y": [0, 1] * 1000}))
    assert data.encoding.features["t0"].kind == "list"


@pytest.mark.parametrize(("name", "place"), [("a.csv", "line 2002"), ("a.parquet", "row 2001")])
def test_a_late_non_number_is_refused_with_its_place(tmp_path, monkeypatch, name, place):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 512)
    path = write(tmp_path / name, {"x": [f"{n}.5" for n in range(2000)] + ["oops"], "y": np.arange(2001) % 2})
    with pytest.raises(InputError, match=f"{name}, {place}, column 'x': 'oops' is not a plain number"):
        prepared(path)


@pytest.mark.parametrize(
    ("content", "drop", "cause"),
    [
        ("x,y\n", [], "has no rows"),
        ("x,y\n1,1\n2,1\n3,1\n", [], "3 positive and 0 negative"),
        ("x,y\n1,1\n2,0\n3,0\n", [], "at least 2 of each"),
        ("x,y\n1,1\n2,maybe\n", [], "line 3, column 'y': 'maybe' is not a label"),
        ("y\n1\n0\n1\n0\n", [], "no column to learn from"),
        ("x,y\na,1\nb,0\nc,1\nd,0\n", [], "no column to learn from .'x': no value occurs twice"),
        ("x,y\n1,1\n", ["z"], "no column 'z'"),
        ("x,y\n1,1\n", ["y"], "is the label"),
    ],
)
def test_files_that_cannot_be_learned_from(tmp_path, content, drop, cause):
    with pytest.raises(InputError, match=cause):
        prepared(write(tmp_path / "a.csv", content), drop=drop)


def test_a_common_value_does_not_take_all_the_knots():
    numbers = np.concatenate([np.zeros(99_000), np.arange(1.0, 1001), [np.nan, np.inf]])
    knots = NumberFeature.fit("x", numbers).knots
    assert (knots[0], knots[-1]) == (0, 1000)
    assert len(knots) > QUANTILES * 3 // 4


def test_take_gathers_each_feature_s_bags():
    bags = [[[1, 2], [], [3]], [[4], [5, 6, 7], []]]
    features = [Encoded(np.concatenate(bag).astype(np.int64), np.array([len(ids) for ids in bag])) for bag in bags]
    taken = Examples.join(features).take(np.array([2, 0, 1, 2]))
    assert taken.values.tolist() == [3, 1, 2, 3, 4, 5, 6, 7]
    assert taken.offsets.tolist() == [0, 1, 3, 3, 4, 4, 5, 8, 8]
