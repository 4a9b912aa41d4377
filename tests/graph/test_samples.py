import numpy as np
import pytest

from holdall.graph import ops, sizes
from holdall.graph.ir import constant
from holdall.graph.samples import Samples
from tests.graph.graphs import BATCH, LENGTH, given, graph_of, model_of, weights

COUNT = sizes.symbol("count")


def drawn(graph, batch):
    model = model_of(graph)
    inputs = Samples(graph, model._signature, batch).draw(0)
    model(*inputs)
    return inputs


@pytest.mark.parametrize("as_lengths", [False, True])
def test_each_bag_gets_one_id_from_anywhere_in_its_table(as_lengths):
    ids, bags = inputs = given("ids", COUNT, dtype="int32"), given("bags", BATCH, dtype="int64")
    parts = (constant("zero", [0]), ops.Scan(0)(bags)) if as_lengths else (bags, ops.Range(COUNT, 1)())
    offsets = ops.CheckOffsets(COUNT, ("a",))(ops.Concat(0)(*parts))
    pooled = ops.Lookup((ops.Feature("t", "a", "fp32", 2, "sum"),))(weights(6, 2), ids, offsets)
    ids, bags = drawn(graph_of(inputs, pooled), 100)
    assert {*ids} == {*range(6)}
    assert bags.tolist() == ([1] * 100 if as_lengths else [*range(100)])


def test_indices_fit_the_least_that_they_index():
    indices = given("indices", BATCH, LENGTH, dtype="int64")
    picked = [ops.Gather(0, False, "a test")(weights(rows, 2), indices) for rows in (9, 4)]
    assert np.unique(*drawn(graph_of([indices], *picked), 20)).tolist() == [0, 1, 2, 3]
