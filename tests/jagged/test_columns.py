import numpy as np
import pyarrow as pa
import pytest
import torch

from holdall import HoldallError, JaggedTensor, KeyedJaggedTensor
from tests.cases import jagged

ROWS = [[1, 2], None, [], [3], [4, 5, 6], None, [7]]
PAIRS = [[1, 2], None, [3, 4], [5, 6], None, [7, 8]]
COLUMNS = {
    "list": pa.array(ROWS),
    "large list": pa.array(ROWS, pa.large_list(pa.uint8())),
    "list view": pa.array(ROWS, pa.list_view(pa.int32())),
    "fixed-size list": pa.array(PAIRS, pa.list_(pa.int16(), 2)),
    "null over values": pa.ListArray.from_arrays([0, 1, 3, 4, 5], range(5), mask=pa.array([False, True, False, False])),
    "scalars": pa.array([1, None, 2**63 - 1, 4], pa.uint64()),
    "nulls": pa.array([None] * 4),
    "empty lists": pa.array([[], None, [], []]),
}
FORMS = {
    "whole": lambda column: column,
    "sliced": lambda column: column[1:-1],
    "chunked": lambda column: pa.chunked_array([column[2:], column[:0], column[:3]]),
    "no rows": lambda column: column[:0],
    "no chunks": lambda column: pa.chunked_array([], column.type),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", COLUMNS)
def test_arrow_columns(kind, form):
    column = FORMS[form](COLUMNS[kind])
    expected = [[] if row is None else row if isinstance(row, list) else [row] for row in column.to_pylist()]
    rows = JaggedTensor.from_arrow(column)
    assert [row.tolist() for row in rows.to_dense()] == expected
    assert rows.values().dtype == torch.int64


@pytest.mark.parametrize("column", [pa.array([[1, 2]]), pa.chunked_array([[[1, 2]]])], ids=["array", "chunked"])
def test_arrow_memory_is_not_shared(column):
    JaggedTensor.from_arrow(column).values().zero_()
    assert column.to_pylist() == [[1, 2]]


@pytest.mark.parametrize("make", [dict, pa.table, pa.record_batch])
def test_a_key_without_weights_weighs_one(make):
    build = KeyedJaggedTensor.from_lists if make is dict else KeyedJaggedTensor.from_arrow
    batch = build(make({"a": [[1, 2], []], "b": [[3], [4]]}), make({"b": [[0.5], [2]]}))
    assert (batch.keys(), batch.values().tolist(), batch.lengths().tolist()) == (["a", "b"], [1, 2, 3, 4], [2, 0, 1, 1])
    assert batch.weights().tolist() == [1, 1, 0.5, 2]


def test_rows_may_be_arrays_and_tensors():
    assert JaggedTensor.from_lists([np.array([1, 2]), torch.tensor([3]), (4,)]).values().tolist() == [1, 2, 3, 4]


BAD = {
    "key 'a': each row must be a list of integers.*float": lambda: jagged(a=[[1.5]]),
    "list of integers.*has no len": lambda: jagged(a=[1, 2]),
    "fit int64: .*too (large|big)": lambda: jagged(a=[[2**63]]),
    "list of numbers": lambda: jagged({"a": [[None]]}, a=[[1]]),
    "as many weights": lambda: jagged({"a": [[1.0], []]}, a=[[], [1]]),
    "weights but no ids": lambda: jagged({"b": [[1.0]]}, a=[[1]]),
    "one row for each sample": lambda: jagged(a=[[1]], b=[[1], [2], [3]]),
    "expected a dict": lambda: KeyedJaggedTensor.from_lists([[1]]),
    "holds a null": lambda: JaggedTensor.from_arrow(pa.array([[1, None]])),
    "not list<item: double>": lambda: JaggedTensor.from_arrow(pa.array([[1.0]])),
    "not list<item: list": lambda: JaggedTensor.from_arrow(pa.array([[[1]]])),
    "ids must fit int64": lambda: JaggedTensor.from_arrow(pa.array([2**63], pa.uint64())),
    "expected an Arrow array": lambda: JaggedTensor.from_arrow([[1]]),
    "expected an Arrow table": lambda: KeyedJaggedTensor.from_arrow({"a": [[1]]}),
    "'a' appears more than once": lambda: KeyedJaggedTensor.from_arrow(pa.table([[1], [2]], names=["a", "a"])),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message):
    with pytest.raises(HoldallError, match=message):
        BAD[message]()
