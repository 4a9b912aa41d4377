from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest

from holdall.data.kinds import guess
from tests.data.files import prepared, write

NUMBERS = [str(n) for n in range(100)]


def kinds(name, cells, labels=None):
    labels = np.arange(len(cells)) % 2 == 0 if labels is None else labels
    return guess(name, pa.array(cells), labels).kinds


@pytest.mark.parametrize(
    "name", ["userId", "USER_ID", "movieID", "itemid", "id", "id_user", "user", "zip code", "adIDs"]
)
def test_whole_numbers_named_like_ids_are_ids(name):
    assert kinds(name, NUMBERS) == ("id",)


@pytest.mark.parametrize("name", ["paid", "bid", "valid", "user_age", "video", "items", "年齢"])
def test_other_names_leave_numbers_as_numbers(name):
    assert kinds(name, NUMBERS) == ("number",)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "", "NA", "-2e3"], ("number",)),
        ([1.5, None, 2.0], ("number",)),
        ([*NUMBERS, "oops"], ("number",)),  # so that reading it points at the mistake
        (["1,5", "2,25", "3"], ("number",)),
        (["$1,200.50", "12%"], ("number",)),
        (["1", "2", "3", "4", "5+"], ("id",)),
        (["red", "green"], ("id",)),
        ([True, False], ("id",)),
        (["12345678", "1234e567", "87654321"], ("id",)),
        (["02134", "10001"], ("id",)),
        (["10000000000000000001", "5"], ("id",)),
        (["10.0.0.1", "192.168.0.7"], ("id",)),
        (["a|b", "c"], ("list",)),
        (["1|2", "3"], ("list",)),
        ([[1, 2], []], ("list",)),
        ([[0.25, 0.5]], ()),
        ([{"a": 1}], ()),
        ([b"\xff\xfe"], ()),
        ([datetime(2024, 1, 2)], ()),
        (["2024-01-02 03:04:05", "2024-01-03"], ()),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_kind_from_values(cells, expected):
    assert kinds("x", cells) == expected


@pytest.mark.parametrize("name", ["__index_level_0__", "Unnamed: 0", "column 1"])
def test_a_data_frame_s_index_is_left_out_even_when_shuffled(name):
    assert kinds(name, [5, 2, 9]) == ()
    assert kinds(name, [5, 2, 2]) == ("number",)


def test_a_list_needs_a_real_share_of_the_filled_cells():
    titles = pa.array(["Heat", "Up"] * 2000 + ["This | That"])
    stray = guess("title", titles, np.zeros(len(titles), np.bool_))
    assert (stray.kinds, stray.hint) == (("id",), "too few cells hold | for a list")
    assert kinds("tags", ["a|b"] + ["a"] * 9 + [""] * 4000) == ("list",)


@pytest.mark.parametrize("name", ["genres", "genre_ids"])
@pytest.mark.parametrize("distinct", [3, 100])  # with 100, the column is left out
def test_lists_in_brackets_get_a_hint(tmp_path, name, distinct):
    columns = {name: [f"[28, {n % distinct}]" for n in range(100)], "x": ["[a]", "b, c"] * 50, "y": [0, 1] * 50}
    decisions = prepared(write(tmp_path / "a.csv", columns)).decisions
    assert ["lists are written with |" in decision.reason for decision in decisions] == [True, False]


def test_fractions_are_numbers_whatever_their_name():
    assert kinds("score_by_id", [0.5, 0.25]) == ("number",)


@pytest.mark.parametrize("rows", [5_000, 100_000])
def test_unnamed_codes_are_told_from_amounts_by_the_label(rows):
    random = np.random.default_rng(0)
    values, draws = random.integers(300, size=rows), random.random(rows)
    assert kinds("x", values, draws < random.random(300)[values]) == ("number", "id")
    assert kinds("x", values, draws < values / 300) == ("number",)
    assert kinds("x", values, draws < 0.01) == ("number",)
