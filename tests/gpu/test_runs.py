"""Hot ids, whose terms are summed in parts."""

import pytest
import torch

import holdall
from holdall import EmbeddingBagCollection, KeyedJaggedTensor
from holdall.kernels.gpu import runs
from tests.cases import assert_near, assert_same, config, exactly, weights_of

# Runs that end just before, at and after the end of a block, at each level, with one that spans blocks of 256.
COUNTS = {"a": [1, 15, 16, 17, 0, 207, 1, 255, 700, 2], "b": [31, 0, 0, 300, 1, 1, 1, 16, 16, 5]}
WIDTHS = {"a": 4, "b": 37}


@pytest.fixture(autouse=True, params=[0, 64], ids="{}-top-blocks".format)
def _levels(request, monkeypatch):
    """With none allowed at the top, this small batch has as many levels as one of a million ids."""
    monkeypatch.setattr(runs, "TOP_BLOCKS", request.param)


def hot_step(device):
    """Tables with gradients, and those gradients in float64."""
    torch.manual_seed(0)
    tables = EmbeddingBagCollection([config(key, 10, WIDTHS[key]) for key in COUNTS], True, device)
    ids = [torch.arange(10).repeat_interleave(torch.tensor(counts)) for counts in COUNTS.values()]
    ids = [own[torch.randperm(len(own))] for own in ids]
    bags = [torch.randint(40, own.shape).sort().values for own in ids]
    weights = [torch.randn(len(own)) for own in ids]
    lengths = torch.cat([own.bincount(minlength=40) for own in bags])
    gradient = torch.randn(40, sum(WIDTHS.values()))
    batch = KeyedJaggedTensor([*COUNTS], torch.cat(ids), torch.cat(weights), lengths)
    tables(batch.to(device)).values().backward(gradient.to(device))
    parts = zip(ids, bags, weights, gradient.double().split([*WIDTHS.values()], dim=1), strict=True)
    return tables, [part.new_zeros(10, part.shape[1]).index_add_(0, i, part[b] * w[:, None]) for i, b, w, part in parts]


def test_runs_of_every_length_are_summed_whole(device):
    tables, gradients = hot_step(device)
    before = [exactly(table).detach() for table in tables.parameters()]
    assert_near(tables.embedding_bags["b"].weight.grad.to_dense(), gradients[1], atol=1e-4)
    norms = torch._foreach_norm([table.grad for table in tables.parameters()])
    assert_near(torch.stack(norms), torch.stack([each.norm() for each in gradients]))
    holdall.optim.SGD(tables.parameters(), lr=0.1).step()
    for table, old, gradient in zip(tables.parameters(), before, gradients, strict=True):
        assert_near(table.detach(), old - 0.1 * gradient)


def test_a_step_repeats_to_the_bit(device):
    results = []
    for _ in range(20 if device == "cuda" else 2):
        tables, _ = hot_step(device)
        holdall.optim.SGD(tables.parameters(), lr=0.1).step()
        results.append(weights_of(tables))
    assert_same(results[1:], results[:-1])


def test_millions_of_ids_of_which_half_are_one(device):
    if device != "cuda":
        pytest.skip("only a real GPU is quick enough")
    torch.manual_seed(0)
    ids = torch.randint(100_000, (200_000, 20), device=device) * torch.randint(2, (200_000, 20), device=device)
    bag = holdall.EmbeddingBag(100_000, 8, mode="sum", device=device)
    gradient = torch.randint(-3, 4, (200_000, 8), device=device).float()  # whole numbers add up exactly in any order
    with torch.no_grad():
        bag.weight.zero_()
    bag(ids).backward(gradient)
    holdall.optim.SGD(bag.parameters(), lr=1.0).step()
    expected = torch.zeros_like(bag.weight).index_add_(0, ids.flatten(), -gradient.repeat_interleave(20, dim=0))
    assert_same(bag.weight.detach(), expected)
