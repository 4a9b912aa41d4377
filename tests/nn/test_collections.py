"""Lookups and their gradients, against the float64 reference."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import prune

import holdall
from holdall import EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from tests.cases import Case, assert_near, assert_same, config, exactly, jagged, refused, repeats, weights_of


def check_against_reference(case, rtol=1e-5):
    tables, bags = case.tables(), case.bags()
    batch = case.batch(bags)
    exact = [exactly(each) for each in (batch.weights(), *tables.parameters())]
    actual, expected = tables(batch).values(), case.expected(exact[1:], bags, exact[0])
    assert_near(actual, expected)

    gradient = torch.randn_like(actual)
    actual.backward(gradient)
    wanted = torch.autograd.grad(expected, exact, gradient.cpu().double(), materialize_grads=True)
    for table, of_table in zip(tables.parameters(), wanted[1:], strict=True):
        assert_near(table.grad.to_dense(), of_table, rtol)
    if case.weighted:
        assert_near(batch.weights().grad, wanted[0], rtol=1e-4, atol=1e-4)


def test_random_collections(device, lanes):
    for seed in repeats(device, 25, off_cpu=2):
        check_against_reference(Case.draw(device, seed, widths=[3, 16, 37]))


@pytest.mark.parametrize("width", [257, 1, 2, 6, 10, 64, 1000])
@pytest.mark.off_cpu(2)
def test_any_width(device, lanes, width):
    case = Case.draw(device, 3, [width], pooling="MEAN", weighted=True)
    case.random.choice = lambda options: options[-1]  # the fullest batch
    check_against_reference(case)


@pytest.mark.parametrize(("data_type", "rtol"), [("FP16", 2**-10), ("BF16", 2**-7)])
@pytest.mark.off_cpu(1)
def test_half_tables_are_summed_in_f32(device, lanes, data_type, rtol):
    for seed in repeats(device, 3):
        check_against_reference(Case.draw(device, seed, [19], data_type), rtol)  # only the gradient is half precision


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.off_cpu(1)
def test_the_output_is_rounded_to_its_dtype(device, lanes, dtype):
    full = EmbeddingBagCollection([config("a", 50, 19)], device=device)
    small = EmbeddingBagCollection([config("a", 50, 19)], output_dtype=dtype, device=device)
    small.load_state_dict(full.state_dict())
    batch = jagged(a=[[n, 49 - n] for n in range(50)]).to(device)
    assert_same(small(batch).values(), full(batch).values().to(dtype))


def check_sequences(case):
    tables, bags = EmbeddingCollection(case.configs, need_indices=True, device=case.device), case.bags()
    results = iter(tables(case.batch(bags)).values())
    loss, wanted = 0, []
    for each, table in zip(case.configs, tables.parameters(), strict=True):
        wanted.append(torch.zeros(table.shape, dtype=torch.float64))
        for key in each.feature_names:
            result, ids = next(results), torch.tensor([id for bag in bags[key] for id in bag], dtype=torch.int64)
            assert_same(result.values(), table[ids])
            assert (result.weights().tolist(), result.lengths().tolist()) == (ids.tolist(), [*map(len, bags[key])])
            gradient = torch.randn_like(result.values())
            loss = loss + (result.values() * gradient).sum()
            wanted[-1].index_add_(0, ids, gradient.cpu().double())
    loss.backward()
    for table, of_table in zip(tables.parameters(), wanted, strict=True):
        assert_near(table.grad.to_dense(), of_table, rtol=0)


def test_sequences(device):
    for seed in repeats(device, 25, off_cpu=2):
        check_sequences(Case.draw(device, seed, widths=[3, 16]))


def test_features_with_their_own_batch_sizes(device):
    tables = EmbeddingBagCollection([config("a", width=3), config("b", width=5, pooling="MEAN")], device=device)
    inverse = ["a", "b"], torch.tensor([[0, 0, 1, 0], [2, 1, 0, 2]])
    ids, lengths = torch.tensor([4, 5, 6, 1, 2, 3]), torch.tensor([1, 0, 2, 2, 1])
    batch = KeyedJaggedTensor(
        ["b", "a"], ids, lengths=lengths, stride_per_key_per_rank=[[3], [2]], inverse_indices=inverse
    ).to(device)
    outputs = (
        tables(batch).values(),
        tables(jagged(a=[[1, 2], [1, 2], [3], [1, 2]], b=[[5, 6], [], [4], [5, 6]]).to(device)).values(),
    )
    assert_same(*outputs)
    gradient = torch.randn(4, 8, device=device)
    torch.testing.assert_close(*(torch.autograd.grad(each, [*tables.parameters()], gradient) for each in outputs))


@pytest.mark.parametrize("tables", [1, 5])
def test_results_do_not_depend_on_the_count_of_threads(threads, tables):
    generator = torch.Generator().manual_seed(0)
    lengths = (torch.rand(tables * 3000, generator=generator) ** 8 * 100).long()
    ids = (50_000 ** torch.rand(int(lengths.sum()), generator=generator)).long() - 1
    batch = KeyedJaggedTensor([*"abcde"[:tables]], ids, torch.randn(len(ids), generator=generator), lengths)
    results = []
    for count in (1, 2, 5):
        threads(count)
        torch.manual_seed(0)
        module = EmbeddingBagCollection([config(key, 50_000, 24, data_type="BF16") for key in batch.keys()], True)  # noqa: SIM118
        optimizer = holdall.optim.RowWiseAdagrad(module.parameters())
        pooled = module(batch).values()
        pooled.square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        results.append([pooled, norm, *module.parameters()])
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@pytest.mark.large
def test_a_batch_of_many_tasks_matches_torch(device, threads):
    threads(2)
    torch.manual_seed(0)
    lengths = (torch.rand(20_000) ** 12 * 60).long()
    lengths[777] = 30_000
    ids = (5000 ** torch.rand(int(lengths.sum()))).long() - 1
    tables, batch = (
        EmbeddingBagCollection([config("a", 5000, 8, pooling="MEAN")], device=device),
        KeyedJaggedTensor(["a"], ids, lengths=lengths),
    )
    (table,) = tables.parameters()
    exact, gradient = exactly(table), torch.randn(20_000, 8)
    expected = torch.nn.functional.embedding_bag(ids, exact, batch.offsets(), include_last_offset=True)
    actual = tables(batch.to(device)).values().cpu()
    torch.autograd.backward([actual, expected], [gradient, gradient.double()])
    assert_near(actual, expected, rtol=0)
    assert_near(table.grad.to_dense(), exact.grad, rtol=1e-4, atol=1e-4)


def test_one_module_serves_many_threads():
    tables = EmbeddingBagCollection([config("a", 100, 64)]).requires_grad_(False)
    batches = [jagged(a=[[n]] * (2000 + n)) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for n, pooled in enumerate(pool.map(tables, batches)):
            assert_same(pooled["a"], tables.embedding_bags["a"].weight[n].expand(2000 + n, 64))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_trains_on_its_own(device, duplicate):
    original, batch = EmbeddingBagCollection([config("a")], device=device), jagged(a=[[1]]).to(device)
    original(batch).values().sum().backward()
    (before,), twin = weights_of(original), duplicate(original)
    twin.zero_grad()
    optimizer = holdall.optim.RowWiseAdagrad(twin.parameters(), lr=1.0)
    twin(batch).values().sum().backward()
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["sum"].shape == (10,)
    torch.testing.assert_close(twin.state_dict()["embedding_bags.a.weight"][1].cpu(), before[1] - 1)
    assert_same(weights_of(original), [before])


def rows_for(tables, count=10):
    return torch.randn(count, 4, device=tables.device)


@pytest.mark.parametrize(
    "change",
    [
        lambda tables: tables.to(torch.bfloat16),
        lambda tables: tables.share_memory(),
        lambda tables: tables.load_state_dict({"embedding_bags.a.weight": rows_for(tables)}, assign=True),
        lambda tables: setattr(tables.embedding_bags["a"].weight, "data", rows_for(tables, 30)),
        lambda tables: setattr(tables.embedding_bags["a"], "weight", torch.nn.Parameter(rows_for(tables))),
        lambda tables: torch.nn.utils.parametrizations.weight_norm(tables.embedding_bags["a"]),
    ],
)
def test_the_current_weights_are_read_whatever_was_done_to_them(device, change):
    tables, batch = EmbeddingBagCollection([config("a")], device=device), jagged(a=[[7]]).to(device)
    tables(batch)
    change(tables)
    pooled = tables(batch)["a"]
    assert_same(pooled[0], tables.embedding_bags["a"].weight[7].float())
    pooled.square().sum().backward()
    assert all(parameter.grad is not None for parameter in tables.parameters())


def test_a_table_that_shrank_in_place_is_noticed(device):
    tables, batch = EmbeddingBagCollection([config("a")], device=device), jagged(a=[[7]]).to(device)
    tables(batch)
    weight = tables.embedding_bags["a"].weight
    weight.data = weight.data[:5]
    with refused("5 rows", IndexError):
        tables(batch)


@pytest.mark.large
def test_first_values_follow_the_seed_and_the_config(device):
    def build(seed, rows=40_000):
        torch.manual_seed(seed)
        return weights_of(
            EmbeddingBagCollection([holdall.EmbeddingBagConfig(rows, 21, name) for name in "ab"], device=device)
        )

    a, b = build(0)
    assert_same(build(0), [a, b])
    assert not torch.equal(a, b)
    assert not torch.equal(a, build(1)[0])
    unit = a.double() * 200  # uniform in ±1
    assert 0.9999 < unit.abs().max() <= 1
    assert abs(unit.mean()) < 0.003
    assert abs(unit.var() - 1 / 3) < 0.002
    assert (torch.corrcoef(torch.cat([unit[1:], unit[:-1]], dim=1).T) - torch.eye(42)).abs().max() < 0.025
    torch.testing.assert_close(build(0, rows=100)[0] * 10, a[:100] * 200)  # a value depends on its position alone

    filled = EmbeddingBagCollection([config("a", init_fn=lambda table: table.fill_(3))], device=device)
    assert_same(weights_of(filled), [torch.full((10, 4), 3.0)])


def test_a_terabyte_builds_on_meta():
    tables = EmbeddingBagCollection([config("a", 2**31, 128)], device="meta")
    sequences = EmbeddingCollection([EmbeddingConfig(2**31, 128, "a")], device="meta")
    batch = jagged(a=[[1, 2], [], [3]])
    for each in (batch, batch.to("meta")):
        pooled = tables(each).values()
        assert (pooled.shape, pooled.device.type, sequences(each)["a"].values().shape) == ((3, 128), "meta", (3, 128))
    pooled.sum().backward()
    assert tables.embedding_bags["a"].weight.grad.shape == (2**31, 128)


def test_built_on_meta_then_given_memory(device):
    with torch.device("meta"):
        tables = EmbeddingBagCollection([config("a")])
    tables.to_empty(device=device).reset_parameters()
    (before,) = weights_of(tables)
    assert 0.5 < before.abs().max() <= 1
    tables(jagged(a=[[2]]).to(device)).values().sum().backward()
    holdall.optim.RowWiseAdagrad(tables.parameters(), lr=1.0).step()
    torch.testing.assert_close(weights_of(tables)[0][2], before[2] - 1)


@pytest.mark.parametrize("name", ["items", "keys", "type"])
def test_a_table_can_have_the_name_of_a_modules_attribute(name):
    tables = EmbeddingBagCollection([config(name)]).eval()
    assert_same(tables(jagged(**{name: [[1]]}))[name][0], tables.state_dict()[f"embedding_bags.{name}.weight"][1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda bags: bags.pop("a"), "cannot be added, removed or replaced"),
        (lambda bags: bags.update({"a": torch.nn.EmbeddingBag(10, 4)}), "cannot be added"),
        (lambda bags: setattr(bags, "a", torch.nn.EmbeddingBag(10, 4)), "cannot be added"),
        (lambda bags: prune.l1_unstructured(bags["a"], "weight", 0.5), "would not run the hook"),
        (
            lambda bags: setattr(bags["a"].weight, "data", bags["a"].weight.new_ones(10, 3)),
            "'a' is 3 wide, but its config says 4",
        ),
    ],
)
def test_a_change_that_the_lookup_would_miss_is_refused(device, change, message):
    tables = EmbeddingBagCollection([config("a"), config("b")], device=device)
    with pytest.raises(holdall.HoldallError, match=message):
        change(tables.embedding_bags), tables(jagged(a=[[1]], b=[[2]]).to(device))


def test_a_sequence_can_be_changed_in_place(device):
    tables = EmbeddingCollection([config("a"), config("b")], device=device)
    a, b = (each.values() for each in tables(jagged(a=[[1]], b=[[2]]).to(device)).values())
    (b.square().sum() + a.mul_(3).sum()).backward()
    assert tables.embeddings["a"].weight.grad.to_dense()[1].tolist() == [3] * 4
