"""Inputs that have broken embedding libraries, on every path that a lookup can take."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import holdall
from holdall import EmbeddingBagCollection, EmbeddingCollection, HoldallError, KeyedJaggedTensor
from tests.cases import assert_same, config, jagged, refused, repeats, weights_of


@pytest.fixture(params=["eager", "operator", "compiled"])
def call(request, device):
    """Calls a collection on a batch, which it moves to the device, and gives the values."""

    def plain(tables, batch):
        return tables(batch).values()

    def through_operator(tables, batch):
        with FlopCounterMode(display=False):
            return plain(tables, batch)

    torch.compiler.reset()
    compiled = torch.compile(plain, fullgraph=True, backend="aot_eager")
    path = {"eager": plain, "operator": through_operator, "compiled": compiled}[request.param]
    return lambda tables, batch: path(tables, batch.to(device))


@pytest.fixture(params=["float", "quantized"])
def read(request, call):
    """Like `call`, for what needs no gradient. int4 holds the small whole numbers of `counting` exactly."""
    if request.param == "float":
        return call
    return lambda tables, batch: call(holdall.quantize(tables, "int4"), batch)


def counting(*names, is_weighted=False, out_of_range="raise", device="cpu", **options):
    """Tables of 10 rows of width 1, whose row i holds i."""
    configs = [
        config(name, 10, 1, init_fn=lambda table: table.copy_(torch.arange(10)[:, None]), **options) for name in names
    ]
    return EmbeddingBagCollection(configs, is_weighted, device, out_of_range=out_of_range)


def raw(ids, keys="a", **cuts):
    tensors = {name: torch.tensor(each) for name, each in cuts.items()}
    return KeyedJaggedTensor([*keys], torch.tensor(ids, dtype=torch.int64), **tensors)


def gradient_of(tables):
    return [table.grad.to_dense()[:, 0].tolist() for table in tables.parameters()]


def test_empty_bags_give_zeros(device, read):
    tables = counting("a", pooling="MEAN", device=device)
    assert read(tables, raw([1, 2, 4, 5, 9], offsets=[0, 1, 1, 3, 3, 4, 5, 5]))[:, 0].tolist() == [1, 0, 3, 0, 5, 9, 0]
    assert read(tables, raw([], offsets=[0, 0])).tolist() == [[0]]


def test_no_rows_are_read(device, read):
    assert read(counting("a", "b", device=device), jagged(a=[], b=[])).shape == (0, 2)


def test_a_batch_of_no_rows(device, call):
    tables = counting("a", "b", device=device)
    before, pooled = weights_of(tables), call(tables, jagged(a=[], b=[]))
    assert pooled.shape == (0, 2)
    pooled.sum().backward()
    torch.nn.utils.clip_grad_norm_(tables.parameters(), 1.0)
    holdall.optim.Adam(tables.parameters()).step()
    assert_same(weights_of(tables), before)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (raw([], offsets=[0, 2, 0]), "bag 1 of feature 'a' has a negative length, -2"),
        (raw([1, 2], lengths=[3, -1]), "bag 1 of feature 'a' has a negative length, -1"),
        (raw([1] * 55, offsets=[0, 20, 53]), "55 values, but the closing offset .* is 53"),
        (raw([1], offsets=[0, 2**40]), "closing offset"),
        (raw([1, 2], offsets=[1, 2]), "start at 0"),
        (raw([1, 2], offsets=[0, -(2**63), 2]), "negative length"),
        (raw([1, 2, 3], "xa", lengths=[3, -2, 1, 1]), "bag 1 of feature 'x' has a negative length"),
    ],
)
def test_bad_offsets(device, read, batch, message):
    with refused(message):
        read(counting("a", device=device), batch)


def test_corrupt_offsets_are_caught_wherever_threads_cut_the_work(device, threads):
    threads(2)
    tables, generator = EmbeddingBagCollection([config("a", width=64)], device=device), torch.Generator().manual_seed(0)
    bags = 300 if device == "simulated" else 8000
    for value in [-1, 2**62, -(2**63), 2**63 - 1] * len(repeats(device, 25)):
        offsets = torch.arange(bags + 1)
        offsets[torch.randint(bags + 1, (), generator=generator)] = value
        with refused("offset"):
            tables(KeyedJaggedTensor(["a"], torch.zeros(bags, dtype=torch.int64), offsets=offsets).to(device))


@pytest.mark.parametrize("id", [10, -1, 2**32, -(2**63)])
def test_an_id_out_of_range(device, read, id):
    tables, batch = counting("a", "b", device=device), jagged(a=[[1], [2]], b=[[3], [4, id]]).to(device)
    with refused(f"id {id}, in bag 1 of feature 'b', .* table 'b' has 10 rows", IndexError):
        read(tables, batch)
    assert batch.values()[-1] == id


def test_bad_ids_can_be_skipped_and_counted(device, call):
    tables = counting("a", "b", pooling="MEAN", out_of_range="skip", device=device)
    pooled = call(tables, jagged(a=[[1], [2]], b=[[-1], [4, 10, 8]]))
    assert pooled.tolist() == [[1, 0], [2, 6]]
    assert tables.skipped_ids() == {"a": 0, "b": 2}
    pooled.sum().backward()
    assert gradient_of(tables)[1] == [0, 0, 0, 0, 0.5, 0, 0, 0, 0.5, 0]


def test_repeated_ids_add_up_and_the_optimizer_runs_once_a_row(device, call):
    tables = counting("a", device=device)
    call(tables, jagged(a=[[1, 1, 3], [1], [1]])).sum().backward()
    optimizer = holdall.optim.Adagrad(tables.parameters(), lr=0.5)
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["sum"][:4, 0].tolist() == [0, 16, 0, 1]
    assert weights_of(tables)[0][:4, 0].tolist() == [0, 0.5, 2, 2.5]


def test_keys_are_matched_by_name_on_every_call(device, read):
    tables = counting("a", "b", device=device)
    assert (
        read(tables, jagged(a=[[1]], b=[[2]])).tolist() == read(tables, jagged(b=[[2]], a=[[1]])).tolist() == [[1, 2]]
    )


def test_weights_count_only_if_the_collection_is_weighted(device, read):
    batch = jagged({"a": [[10, 100]]}, a=[[1, 2]])
    assert read(counting("a", is_weighted=True, device=device), batch).item() == 210
    assert read(counting("a", device=device), batch).item() == 3


def test_a_weighted_mean_divides_both_gradients_by_the_length(device, call):
    tables, batch = (
        counting("a", is_weighted=True, pooling="MEAN", device=device),
        jagged({"a": [[10, 100]]}, a=[[1, 2]]).to(device),
    )
    batch.weights().requires_grad_()
    pooled = call(tables, batch)
    pooled.sum().backward()
    assert (pooled.item(), gradient_of(tables)[0][1:3], batch.weights().grad.tolist()) == (105, [5, 50], [0.5, 1])


@pytest.mark.parametrize("shape", [lambda g: g[::2, 3:7], lambda g: g[:4, :2].T, lambda g: g[0, 0].expand(2, 4)])
def test_an_output_gradient_of_any_strides(device, call, shape):
    tables, gradient = EmbeddingBagCollection([config("a")], device=device), shape(torch.randn(4, 9, device=device))
    call(tables, jagged(a=[[1], [2]])).backward(gradient)
    assert_same(tables.embedding_bags["a"].weight.grad.to_dense()[1:3], gradient)


def test_inputs_of_any_strides(device, read):
    tables, ids, weights = (
        counting("a", is_weighted=True, device=device),
        torch.tensor([1, 9, 2, 9], device=device),
        torch.tensor([10.0, 0, 100, 0], device=device),
    )
    for _ in range(2):
        assert (
            read(
                tables, KeyedJaggedTensor(["a"], ids[:2], weights[:2], offsets=torch.tensor([0, 2], device=device))
            ).item()
            == 10
        )
        batch = KeyedJaggedTensor(["a"], ids[::2], weights[::2], offsets=torch.tensor([0, 7, 2], device=device)[::2])
        assert read(tables, batch).item() == 210


@pytest.mark.parametrize("ids", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("offsets", [torch.int64, torch.int32], ids=str)
def test_ids_and_offsets_of_either_type(device, ids, offsets):
    tables = counting("a", device=device)
    batch = KeyedJaggedTensor(["a"], torch.tensor([1, 2, 2], dtype=ids), offsets=torch.tensor([0, 2, 3], dtype=offsets))
    pooled = tables(batch.to(device)).values()
    pooled.sum().backward()
    holdall.optim.SGD(tables.parameters(), lr=1.0).step()
    assert (pooled.tolist(), weights_of(tables)[0][:4, 0].tolist()) == ([[3], [2]], [0, 0, 0, 3])


class TestAlsoOnMeta:
    @pytest.fixture(params=["real", "meta"])
    def device(self, request, device):
        return device if request.param == "real" else "meta"

    @pytest.mark.parametrize("data_type", ["FP16", "BF16"])
    @pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
    def test_sample_weights_of_any_dtype_go_with_any_table(self, device, data_type, dtype):
        tables = EmbeddingBagCollection([config("a", data_type=data_type)], True, device)
        weights = torch.ones(2, dtype=dtype, device=device, requires_grad=True)
        pooled = tables(KeyedJaggedTensor(["a"], torch.tensor([1, 2]), weights, torch.tensor([2])).to(device)).values()
        pooled.sum().backward()
        assert (pooled.shape, pooled.dtype, weights.grad.dtype) == ((1, 4), torch.float32, dtype)

    @pytest.mark.parametrize(
        ("ids", "weights", "table_dtype", "message"),
        [
            (torch.ones(2), torch.ones(2), torch.float32, "ids must be int32 or int64, not torch.float32"),
            (torch.ones(2, 1).long(), torch.ones(2), torch.float32, "ids must have one dimension"),
            (torch.ones(2).long(), torch.ones(2).long(), torch.float32, "sample weights must be a floating-point"),
            (torch.ones(2).long(), torch.ones(2, 2), torch.float32, "sample weights must be a floating-point vector"),
            (torch.ones(2).long(), None, torch.float32, "is_weighted, but the batch has no weights"),
            (torch.ones(2).long(), torch.ones(2), torch.float64, "table 'a' is torch.float64"),
        ],
    )
    def test_a_tensor_of_the_wrong_kind(self, device, ids, weights, table_dtype, message):
        tables = EmbeddingBagCollection([config("a")], True, device)
        tables(jagged({"a": [[1, 1]]}, a=[[1, 1]]).to(device))
        with pytest.raises(HoldallError, match=message):
            tables.to(table_dtype)(KeyedJaggedTensor(["a"], ids, weights, torch.tensor([2])).to(device))

    def test_a_feature_that_is_missing_or_twice_there(self, device):
        tables = EmbeddingBagCollection([config("a")], device=device)
        with pytest.raises(KeyError, match=r"table 'a' needs the feature 'a', but the batch has \['b'\]"):
            tables(jagged(b=[[1]]).to(device))
        with pytest.raises(HoldallError, match="'a' 2 times"):
            tables(raw([1, 2], "aa", lengths=[1, 1]).to(device))


def test_tensors_that_a_kernel_cannot_read(device):
    tables, batch = EmbeddingBagCollection([config("a")], device=device), jagged(a=[[1]]).to(device)
    tables(batch)
    with pytest.raises(HoldallError, match=f"ids are on meta, but table 'a' is on {device}"):
        tables(batch.to("meta"))
    with pytest.raises(HoldallError, match="takes a KeyedJaggedTensor, not dict"):
        tables({"a": [1]})
    weight = tables.embedding_bags["a"].weight
    weight.data = weight.data.view(4, 10).T
    with pytest.raises(HoldallError, match="table 'a' is not contiguous"):
        tables(batch)


def test_a_table_whose_memory_was_freed():
    tables, batch = EmbeddingBagCollection([config("a")]), jagged(a=[[1]])
    tables(batch)
    tables.embedding_bags["a"].weight.untyped_storage().resize_(0)
    with pytest.raises(HoldallError, match="no memory of its own"):
        tables(batch)


def test_a_sequence_lookup_checks_ids_and_lengths(device):
    tables = EmbeddingCollection([config("a")], device=device)
    with refused("id 10, in position 2 of feature 'a'", IndexError):
        tables(jagged(a=[[1], [2, 10]]).to(device))
    for message, batch in {
        "^row 1 has a negative length, -1: its offsets fall from 3 to 2": raw([1, 2], lengths=[3, -1]),
        "^row 601 has a negative length, -1": raw([1, 2], "xa", lengths=[1] + [0] * 599 + [2, -1]),
        r"^there are 2 values, but the closing offset \(the sum of the lengths\) is 3": raw([1, 2], lengths=[2, 1]),
        "^offsets must start at 0, not 1": raw([1, 2], offsets=[1, 2]),
    }.items():
        with refused(message):
            tables(batch.to(device))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: config("a", rows=0), "num_embeddings must be a whole number"),
        (lambda: config("a", feature_names="user"), "must be a list"),
        (lambda: config("a", pooling="max"), "choose from SUM, MEAN, NONE"),
        (lambda: setattr(counting("a").embedding_bags["a"], "padding_idx", 1), "would not honour padding_idx=1"),
        (lambda: EmbeddingBagCollection([]), "at least one table"),
        (lambda: EmbeddingBagCollection([config("a"), config("a")]), "two tables are named 'a'"),
        (lambda: EmbeddingBagCollection([config("a.b")]), "no dot"),
        (lambda: EmbeddingBagCollection([config("training")]), "torch keeps the name"),
        (lambda: EmbeddingBagCollection([config("a", data_type="INT8")]), "choose FP32, FP16 or BF16"),
        (lambda: EmbeddingBagCollection([config("a", pooling="NONE")]), "EmbeddingCollection"),
        (lambda: EmbeddingBagCollection([config("a")], out_of_range="clamp"), "'raise' or 'skip'"),
        (lambda: EmbeddingBagCollection([config("a")], output_dtype=torch.int8), "output_dtype"),
    ],
)
def test_a_bad_config(build, message):
    with pytest.raises(HoldallError, match=message):
        build()


def test_rows_past_byte_2_to_the_32_and_element_2_to_the_31(device):
    """The table is 9 GB of address space, of which a few pages are touched."""
    rows, width = 2**25 + 100, 64
    memory = torch.empty(rows, width, device=device)
    bag, ids = holdall.EmbeddingBag(rows, width, mode="sum", _weight=memory), [5, 2**24 + 5, 2**25 + 5]
    memory[ids] = torch.tensor([[1.0], [2.0], [3.0]], device=device)
    pooled = bag(torch.tensor(ids, dtype=torch.int32, device=device)[:, None])
    assert pooled[:, -1].tolist() == [1, 2, 3]
    pooled.backward(10 * pooled.detach())
    holdall.optim.SGD(bag.parameters(), lr=1.0).step()
    assert memory[ids, -1].tolist() == [-9, -18, -27]
