"""Every optimizer's arithmetic: against the float64 reference, FBGEMM and torch."""

import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from hypothesis import given, settings

import holdall
from tests import reference
from tests.cases import OPTIMIZERS, Case, assert_same, config, jagged, seeds, weights_of

# The most that one rounding can move a number, as a share of it. Stochastic rounding may take either neighbour.
ROUNDING = {"FP32": 0, "FP16": 2**-10, "BF16": 2**-7}


def check_steps(case, name, steps=4, **options):
    options = OPTIMIZERS[name] | options
    tables = holdall.EmbeddingBagCollection(case.configs, case.weighted)
    optimizer = getattr(holdall.optim, name)(tables.parameters(), **options)
    references = [reference.Optimizer(name, table.double().numpy(), **options) for table in weights_of(tables)]
    rounding = ROUNDING[case.configs[0].data_type.name]
    for _ in range(steps):
        bags = case.bags()
        batch, exact = case.batch(bags), [torch.tensor(each.table, requires_grad=True) for each in references]
        batch.weights().requires_grad_(False)
        pooled = tables(batch).values()
        gradient = torch.randn_like(pooled)
        pooled.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

        limit = options.get("max_gradient", torch.inf)
        case.expected(exact, bags, batch.weights().double()).backward(gradient.double().clamp(-limit, limit))
        for table, each, of, touched in zip(weights_of(tables), references, exact, case.touched(bags), strict=True):
            each.step(of.grad.numpy(), touched)
            torch.testing.assert_close(table.double(), torch.tensor(each.table), rtol=rounding + 1e-5, atol=1e-5)
            if rounding:  # both go on from what was stored, so that the bound stays that of one rounding
                each.table = table.double().numpy()


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowWiseAdagrad"])
@settings(max_examples=15)
@given(seed=seeds)
def test_random_collections(lanes, name, seed):
    check_steps(Case.draw(seed, widths=[3, 16, 37]), name)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("data_type", ROUNDING)
@pytest.mark.parametrize("pooling", ["SUM", "MEAN"])
def test_every_optimizer_dtype_and_pooling(name, data_type, pooling):
    for seed in range(4):
        check_steps(Case.draw(seed, [19], data_type, pooling), name)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("data_type", ROUNDING)
@pytest.mark.parametrize("pooling", ["max", "none"])
def test_every_optimizer_and_dtype_under_max_pooling_and_sequences(name, data_type, pooling):
    torch.manual_seed(0)
    dtype = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}[data_type]
    module = (
        holdall.EmbeddingBag(12, 19, mode="max", dtype=dtype)
        if pooling == "max"
        else holdall.Embedding(12, 19, dtype=dtype)
    )
    optimizer = getattr(holdall.optim, name)(module.parameters(), **OPTIMIZERS[name])
    expected = reference.Optimizer(name, module.weight.detach().double().numpy(), **OPTIMIZERS[name])
    for _ in range(4):
        ids, exact = torch.randint(12, (4, 3)), torch.tensor(expected.table, requires_grad=True)
        vectors = module(ids)
        gradient = torch.randn_like(vectors)
        torch.autograd.backward(
            [vectors, exact[ids].max(1)[0] if pooling == "max" else exact[ids]], [gradient, gradient.double()]
        )
        optimizer.step()
        optimizer.zero_grad()
        expected.step(exact.grad.numpy(), ids.flatten().tolist())
        stored = module.weight.detach().double()
        torch.testing.assert_close(stored, torch.tensor(expected.table), rtol=ROUNDING[data_type] + 1e-5, atol=1e-5)
        expected.table = stored.numpy()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"weight_decay": 0.3, "max_norm": 2.0, "max_gradient": 0.5}) for name in OPTIMIZERS),
        *((name, {"weight_decay": 0.3, "decoupled_weight_decay": True}) for name in [*OPTIMIZERS][:4]),
        ("PartialRowWiseAdam", {"weight_decay": 0.3, "decoupled_weight_decay": False}),
        ("SGD", {"momentum": 0.7}),
        ("SGD", {"in_backward": True}),
    ],
    ids=str,
)
def test_options(name, options):
    for seed in range(3):
        check_steps(Case.draw(seed, [19]), name, **options)


@pytest.mark.parametrize(("width", "data_type"), [(1, "FP32"), (6, "FP16"), (10, "BF16"), (777, "FP32")])
def test_rules_with_several_passes_at_any_width(lanes, width, data_type):
    check_steps(Case.draw(1, [width], data_type), "PartialRowWiseLamb", weight_decay=0.1, max_norm=9.0)


@pytest.mark.parametrize("name", ["Lamb", "Lars"])
def test_a_row_or_a_gradient_of_zeros_makes_no_nan(name):
    case = Case.draw(0, [19])
    for each in case.configs:
        each.init_fn = torch.nn.init.zeros_
    check_steps(case, name)

    tables = holdall.EmbeddingBagCollection([config("a", width=19)])
    before = weights_of(tables)
    (tables(jagged(a=[[1]])).values() * 0).sum().backward()
    getattr(holdall.optim, name)(tables.parameters()).step()
    assert_same(weights_of(tables), before)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("SGD", "EXACT_SGD"), ("Adagrad", "EXACT_ADAGRAD"), ("RowWiseAdagrad", "EXACT_ROWWISE_ADAGRAD")],
)
@pytest.mark.parametrize(("pooling", "weighted"), [("SUM", False), ("SUM", True), ("MEAN", False)])
def test_against_fbgemm(lanes, name, theirs, pooling, weighted):
    torch.manual_seed(0)
    configs = [config("t", 300, 16, feature_names=["a", "b"], pooling=pooling), config("c", 300, 36, pooling=pooling)]
    tables = holdall.EmbeddingBagCollection(configs, weighted)
    optimizer = getattr(holdall.optim, name)(tables.parameters(), **OPTIMIZERS[name])
    peer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(300, each.embedding_dim, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for each in configs],
        feature_table_map=[0, 0, 1],
        optimizer=EmbOptimType[theirs],
        pooling_mode=fbgemm.PoolingMode[pooling],
        learning_rate=0.1,
        eps=1e-2,
    )
    torch._foreach_copy_(peer.split_embedding_weights(), weights_of(tables))
    for _ in range(5):
        lengths = torch.randint(6, (3 * 200,))
        ids = torch.randint(300, (int(lengths.sum()),))
        batch = holdall.KeyedJaggedTensor([*"abc"], ids, torch.randn(len(ids)) if weighted else None, lengths)
        outputs = tables(batch).values(), peer(ids, batch.offsets(), batch.weights_or_none())
        torch.testing.assert_close(*outputs, rtol=1e-5, atol=1e-5)
        torch.autograd.backward(outputs, [torch.randn(200, 68)] * 2)
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(weights_of(tables), peer.split_embedding_weights(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("SGD", "SGD", {}),
        ("SGD", "SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", "SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adagrad", "Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("RowWiseAdagrad", "Adagrad", {"eps": 1e-3}),
        ("Adam", "Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.5)}),
        ("AdamW", "AdamW", {}),
        ("PartialRowWiseAdam", "AdamW", {"lr": 0.1, "weight_decay": 0.1}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dense_parameters_follow_torch(ours, theirs, options, dtype):
    torch.manual_seed(0)
    first = [torch.randn(5, 3, dtype=dtype), torch.randn(3, 7, dtype=dtype).T, torch.randn((), dtype=dtype)]
    mine, others = ([each.clone().requires_grad_() for each in first] for _ in range(2))
    optimizers = getattr(holdall.optim, ours)(mine, **options), getattr(torch.optim, theirs)(others, **options)
    for _ in range(5):
        for a, b in zip(mine, others, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(mine, others)


@pytest.mark.parametrize(("name", "like"), [("Lamb", "Lamb"), ("PartialRowWiseLamb", "Lamb"), ("Lars", "Lars")])
def test_on_dense_parameters_norms_cover_the_whole_tensor(name, like):
    options, parameter = OPTIMIZERS[name] | {"weight_decay": 0.1}, torch.randn(5, 3, requires_grad=True)
    optimizer = getattr(holdall.optim, name)([parameter], **options)
    expected = reference.Optimizer(like, parameter.detach().view(1, 15).numpy(), **options)
    for _ in range(3):
        parameter.grad = torch.randn(5, 3)
        expected.step(parameter.grad.view(1, 15).numpy(), [0])
        optimizer.step()
    torch.testing.assert_close(parameter.detach().view(1, 15), torch.tensor(expected.table).float())


def after_small_steps(data_type, start, lr, **options):
    """A table of `start` after 200 steps of SGD with a gradient of 1."""
    tables = holdall.EmbeddingBagCollection(
        [config("a", 100, 19, data_type=data_type, init_fn=lambda t: t.fill_(start))]
    )
    optimizer, batch = holdall.optim.SGD(tables.parameters(), lr=lr, **options), jagged(a=[[*range(100)]])
    for _ in range(200):
        tables(batch).values().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(tables)[0].double()


@pytest.mark.parametrize(
    ("data_type", "start", "lr"), [("FP16", 1.0, 1e-4), ("BF16", -1.0, 1e-3), ("FP16", 2**-20, 2**-26)]
)
def test_stochastic_rounding_keeps_steps_too_small_to_store(lanes, data_type, start, lr):
    table = after_small_steps(data_type, start, lr, seed=0)
    assert (start - table.mean()) / (200 * lr) == pytest.approx(1, abs=0.015)  # four standard errors
    assert len(table.unique(dim=0)) == 100
    assert (after_small_steps(data_type, start, lr, stochastic_rounding=False) == start).all()


def test_stochastic_rounding_follows_its_seed():
    first, again, other = (after_small_steps("FP16", 1.0, 1e-4, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("data_type", ["FP16", "BF16"])
def test_rounding_keeps_infinities_and_nans(lanes, data_type):
    tables = holdall.EmbeddingBagCollection([config("a", 1, 19, data_type=data_type)])
    gradient = torch.tensor([torch.inf, -torch.inf, torch.nan] * 6 + [torch.nan])
    tables(jagged(a=[[0]])).values().backward(gradient[None])
    holdall.optim.SGD(tables.parameters(), lr=1.0).step()
    torch.testing.assert_close(weights_of(tables)[0][0].float(), -gradient, equal_nan=True)
