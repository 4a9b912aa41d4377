from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import holdall
from tests.cases import assert_same, config, jagged
from tests.systems import needs_fork

Sample = namedtuple("Sample", "dense ids label")
SAMPLES = [Sample(torch.full((2,), float(n)), {"a": [*range(n % 3)], "b": np.array([n])}, n % 2) for n in range(7)]


@pytest.mark.parametrize(
    "workers",
    [{}, pytest.param({"num_workers": 2, "multiprocessing_context": "fork", "timeout": 30}, marks=needs_fork)],
)
def test_data_loader_after_a_kernel_has_run(workers, threads):
    threads(2)
    tables = holdall.EmbeddingBagCollection([config("a"), config("b")])
    tables(jagged(a=[[1] * 20] * 4096, b=[[2]] * 4096)).values().sum().backward()
    batches = list(DataLoader(SAMPLES, batch_size=4, collate_fn=holdall.collate, **workers))
    for batch, samples in zip(batches, (SAMPLES[:4], SAMPLES[4:]), strict=True):
        expected = jagged(**{key: [sample.ids[key] for sample in samples] for key in "ab"})
        assert_same(tables(batch.ids).values(), tables(expected).values())
        assert_same(batch.dense, torch.stack([sample.dense for sample in samples]))
        assert batch.label.tolist() == [sample.label for sample in samples]


@needs_fork
def test_a_forked_worker_can_look_ids_up(threads):
    threads(2)
    tables, batch = holdall.EmbeddingBagCollection([config("a")]).requires_grad_(False), jagged(a=[[1] * 20] * 4096)
    expected = tables(batch).values()
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
    assert_same(next(iter(DataLoader([0], collate_fn=lambda _: tables(batch).values(), **options))), expected)


def test_batches_are_joined_by_key_name():
    first, second = jagged({"a": [[0.5]]}, a=[[1]], b=[[2, 3]]), jagged({}, b=[[], [4]], a=[[5], [6]])
    batch = holdall.collate([{"ids": first}, {"ids": second}])["ids"]
    assert (batch.values().tolist(), batch.lengths().tolist()) == ([1, 5, 6, 2, 3, 4], [1, 1, 1, 2, 0, 1])
    assert batch.weights().tolist() == [0.5, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("value", [[True, False], [0.5, 1.0], torch.ones(2), torch.ones(2, dtype=torch.bool), 3])
def test_what_is_no_list_of_ids_is_left_to_torch(value):
    samples = [{"x": value}] * 2
    assert_same(holdall.collate(samples), torch.utils.data.default_collate(samples))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        ([{"a": [1]}, {"b": [1]}], "sample 1 has the keys"),
        ([{"a": [1], "label": 0}, {"a": [1, 2], "label": 1}], "dict of their own"),
    ],
)
def test_bad_samples(samples, message):
    with pytest.raises(holdall.HoldallError, match=message):
        holdall.collate(samples)
