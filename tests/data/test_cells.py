from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from holdall.data import LabelReader
from holdall.data.cells import as_ids, as_lists, as_numbers
from holdall.data.source import BadCell


def hashes(*texts):
    return np.array([xxhash.xxh64_intdigest(text.encode()) for text in texts], np.uint64).view(np.int64).tolist()


@pytest.mark.parametrize(
    "cells",
    [
        pa.array(["7", "", "-12"]),
        pa.array([" 7 ", None, "-12.00"], pa.large_string()),
        pa.array([b"7", None, b"-12"]),
        pa.array(["7", None, "-12"]).dictionary_encode(),
        pa.array(["sliced", "7", None, "-12", "away"])[1:4],
        pa.array([7, None, -12], pa.int8()),
        pa.array([7, float("nan"), -12], pa.float64()),
        pa.array([7, None, -12], pa.float32()),
        pa.array(np.array([7, np.nan, -12], np.float16)),
        pa.array([Decimal("7.00"), None, Decimal("-12.00")]),
    ],
    ids=lambda cells: str(cells.type),
)
def test_a_value_means_the_same_however_it_is_stored(cells):
    assert as_ids(cells).hashes.tolist() == hashes("7", "", "-12")
    np.testing.assert_array_equal(as_numbers(cells), [7, np.nan, -12])


def test_ids_keep_every_character():
    texts = ["18446744073709551615", "18446744073709551614", "1234e567", "007", "7", "NA", "1.50", "東京"]
    assert as_ids(pa.array(texts)).hashes.tolist() == hashes(*texts)
    assert as_ids(pa.array([2**64 - 1], pa.uint64())).hashes.tolist() == hashes(texts[0])
    assert as_ids(pa.array([123456789012345.0])).hashes.tolist() == hashes("123456789012345")


def test_an_accent_is_the_same_composed_or_not():
    assert as_ids(pa.array(["Zo\u00eb", "Zoe\u0308"])).hashes.tolist() == hashes("Zoe\u0308") * 2


def test_booleans_have_one_spelling():
    for cells in ([True, False], ["True", "FALSE"]):
        assert as_ids(pa.array(cells)).hashes.tolist() == hashes("true", "false")


def test_a_column_of_nulls_is_missing_values():
    assert as_ids(pa.nulls(2)).hashes.tolist() == hashes("", "")
    assert np.isnan(as_numbers(pa.nulls(2))).all()
    assert as_lists(pa.nulls(2)).lengths.tolist() == [0, 0]


@pytest.mark.parametrize(
    "cells", [pa.array([1.0, 2.0**60]), pa.array([1.0, 2.0**25], pa.float32()), pa.array(["1", "1.23457E+15"])]
)
def test_an_id_that_a_float_has_rounded_is_refused(cells):
    with pytest.raises(BadCell, match="loses digits") as raised:
        as_ids(cells)
    assert raised.value.index == 1


@pytest.mark.parametrize(
    "cells",
    [
        pa.array(["1|2", "", None, " 3 ||1|"]),
        pa.array([[1, 2], [], None, [3, None, 1]]),
        pa.array([["9"], ["1", "2"], [""], None, ["3", "1"]], pa.large_list(pa.string()))[1:],
    ],
)
def test_a_list_means_the_same_however_it_is_stored(cells):
    ids = as_lists(cells)
    assert ids.hashes.tolist() == hashes("1", "2", "3", "1")
    assert ids.lengths.tolist() == [2, 0, 0, 2]


def test_a_bad_list_item_is_blamed_on_its_row():
    with pytest.raises(BadCell) as raised:
        as_lists(pa.array([[1.0, 2.0, 3.0], [2.0**60]]))
    assert raised.value.index == 1


def test_numbers_in_their_usual_spellings():
    cells = pa.array(["+5", "5.", ".5", "-1e3", "inf", "NA", "null", "NaN"])
    np.testing.assert_array_equal(as_numbers(cells), [5, 5, 0.5, -1000, np.inf, np.nan, np.nan, np.nan])
    assert as_numbers(pa.array([0.1], pa.float32()))[0] == 0.1


@pytest.mark.parametrize("text", ["abc", "1,5", "$3", "0x10", "1 2", "٣"])
def test_the_first_non_number_is_found(text):
    with pytest.raises(BadCell, match="not a plain number") as raised:
        as_numbers(pa.array(["1", "", "NAN", text, "x"]))
    assert raised.value.index == 3


@pytest.mark.parametrize("parse", [as_ids, as_numbers, as_lists])
def test_types_with_no_one_spelling_are_refused(parse):
    with pytest.raises(BadCell, match="stores date32"):
        parse(pa.array([date(2024, 1, 2)]))


@pytest.mark.parametrize(
    "cells",
    [[1, 0], [1, -1], [1.0, 0.0], [True, False], ["1.0", "0.0"], [" Yes", "NO"], ["True", "false"], ["+1", "-1"]],
)
def test_label_spellings(cells):
    assert LabelReader()(pa.array(cells)).tolist() == [True, False]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [([1, 0, 2], "'2' is not a label"), ([1, 0, 0.5], "'0.5'"), ([1, 0, None], "missing"), ([0, 1, -1], "0 and -1")],
)
def test_bad_labels(cells, cause):
    with pytest.raises(BadCell, match=cause) as raised:
        LabelReader()(pa.array(cells))
    assert raised.value.index == 2


def test_a_third_class_is_noticed_across_batches():
    read = LabelReader()
    read(pa.array([1, -1]))
    with pytest.raises(BadCell, match="0 and -1"):
        read(pa.array([1, 0]))
