"""A step is queued without a wait, on the right device and stream, and a lookup can be replayed."""

import pytest
import torch

import holdall
from holdall import EmbeddingBagCollection, EmbeddingCollection, HoldallError, KeyedJaggedTensor
from tests.cases import assert_same, config, jagged, refused, weights_of

FIRST = jagged({"a": [[1.0], [2.0, 3.0]]}, a=[[1], [2, 3]], b=[[4, 4], [5]])
SECOND = jagged({"a": [[4.0, 5.0], [6.0]]}, a=[[7, 8], [9]], b=[[], [0, 1, 2]])  # as many ids for each key
SHIFTED = jagged({"a": [[1.0], [2.0]]}, a=[[1], [2]], b=[[3, 4], [5, 6]])  # as many in all


def pooled(device, **options):
    torch.manual_seed(0)
    return EmbeddingBagCollection([config("a"), config("b", pooling="MEAN")], True, device, **options)


def sequences(device):
    return EmbeddingCollection([config("a"), config("b")], device)


def values(result):
    return torch.cat([each.values() for each in result.values()]) if isinstance(result, dict) else result.values()


def dlrm(device):
    model = holdall.models.DLRM(pooled(device, out_of_range="skip"), 2, [4], [1], device)
    return model, lambda batch: model(batch.weights().view(2, 3)[:, :2], batch)


def collection(device):
    model = sequences(device)
    return model, lambda batch: values(model(batch))


def namesake(device, **options):
    model = holdall.EmbeddingBag(10, 4, padding_idx=2, device=device, **options)
    return model, lambda batch: model(batch.values(), batch.offsets()[:-1])


@pytest.mark.parametrize(
    "build",
    [dlrm, collection, lambda d: namesake(d, mode="max"), lambda d: namesake(d, scale_grad_by_freq=True)],
    ids=["dlrm", "sequences", "max", "by-frequency"],
)
def test_a_step_with_accumulation_clipping_and_a_schedule_never_waits(device, no_waiting, build):
    model, run = build(device)
    optimizer = holdall.optim.Adam(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(batches):
        for batch in batches:
            run(batch).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    first, *batches = (batch.to(device) for batch in (FIRST, SECOND, SHIFTED))
    for batch in (first, batches[0]):
        batch.weights().requires_grad_()
    step([first])
    before = weights_of(model)
    with no_waiting():
        step(batches)
    assert not torch.equal(weights_of(model)[0], before[0])


def refill(static, batch):
    for name in ("values", "weights", "lengths"):
        getattr(static, name)().copy_(getattr(batch, name)())


def captured(gpu, tables, static):
    values(tables(static))
    with gpu.graph(graph := gpu.CUDAGraph()):
        out = values(tables(static))
    return graph, out


@pytest.mark.parametrize("build", [pooled, sequences, lambda device: holdall.quantize(pooled(device), "int4")])
@torch.no_grad()
def test_a_graph_reads_new_ids_lengths_and_rows(device, gpu, build):
    tables, static = build(device), FIRST.to(device)
    graph, out = captured(gpu, tables, static)
    refill(static, SECOND)
    for table in tables.parameters():
        table.copy_(table.flip(0))
    graph.replay()
    assert_same(out, values(tables(SECOND.to(device))))

    static.values()[:1].fill_(10)
    with refused("id 10, in .* 0 of feature 'a'"):
        graph.replay()


@torch.no_grad()
def test_a_graph_of_sequences_refuses_other_counts_of_ids(device, gpu):
    tables, static = sequences(device), FIRST.to(device)
    graph, _ = captured(gpu, tables, static)
    refill(static, SHIFTED)
    with refused("same count of ids for each key"):
        graph.replay()


@torch.no_grad()
def test_one_run_is_enough_to_capture_sequences_that_were_never_on_the_host(device, gpu):
    tables = sequences(device)
    ids, lengths = torch.arange(7, device=device), torch.tensor([2, 5], device=device)
    graph, out = captured(gpu, tables, static := KeyedJaggedTensor(["a", "b"], ids, lengths=lengths))
    ids.add_(1)
    graph.replay()
    assert_same(out, values(tables(static)))


@torch.no_grad()
def test_batched_tables_without_pooling_say_that_they_cannot_be_captured(device, gpu):
    tables = holdall.BatchedEmbeddingBags([(10, 4)] * 2, pooling_mode="NONE", device=device)
    tables(*(batch := torch.tensor([[1, 2, 3], [0, 1, 3]], device=device).unbind()))
    with gpu.graph(gpu.CUDAGraph()), pytest.raises(HoldallError, match=r"without pooling .* cannot be captured"):
        tables(*batch)


def test_what_a_graph_cannot_hold_is_refused(device, gpu):
    tables, batch = EmbeddingBagCollection([config("b", rows=123)], device=device), FIRST.to(device)
    with gpu.graph(gpu.CUDAGraph()), pytest.raises(HoldallError, match="must run once"):
        tables(batch)
    tables(batch).values().sum().backward()
    with gpu.graph(gpu.CUDAGraph()), pytest.raises(HoldallError, match="not its tables' step"):
        holdall.optim.SGD(tables.parameters()).step()


def test_lengths_changed_in_place_are_counted_anew(device):
    tables, batch = sequences(device), FIRST.to(device)
    refill(batch, SHIFTED)
    assert_same(values(tables(batch)), values(tables(SHIFTED.to(device))))


def test_the_gradient_through_inverse_indices_is_the_same_on_every_run(device, no_waiting):
    torch.manual_seed(0)
    tables, inverse = EmbeddingBagCollection([config("a")], device=device), torch.randint(2, (1, 10_000))
    ids, lengths = torch.tensor([[1, 2], [1, 1]])
    batch = KeyedJaggedTensor(["a"], ids, lengths=lengths, inverse_indices=(["a"], inverse)).to(device)
    gradient, (table,) = torch.randn(10_000, 4).to(device), tables.parameters()
    assert tables(batch).values().grad_fn.next_functions[0][0].name() == "IndexBackward0"  # which sorts, on CUDA
    with no_waiting():
        results = [torch.autograd.grad(tables(batch).values(), table, gradient)[0] for _ in range(2)]
    expected = torch.zeros(10, 4).index_add_(0, ids[inverse[0]], gradient.cpu())
    torch.testing.assert_close(results[0].to_dense().cpu(), expected, rtol=0, atol=1e-2)
    if device == "cuda":  # the simulator has the CPU's operator, whose threads add in any order
        assert_same(*(each.to_dense() for each in results))


def after_a_step(device):
    tables = pooled(device)
    with torch.autograd.set_multithreading_enabled(False):  # torch has no thread for the simulator's second device
        tables(FIRST.to(device)).values().square().sum().backward()
    holdall.optim.SGD(tables.parameters(), lr=0.1).step()
    return weights_of(tables)


def test_kernels_run_on_the_tensors_device(device, gpu):
    if gpu.device_count() < 2:
        pytest.skip("there is one GPU")
    assert_same(after_a_step(f"{device}:1"), after_a_step(f"{device}:0"))
    assert gpu.current_device() == 0


def test_kernels_run_on_the_current_stream(device, gpu):
    if device != "cuda":
        pytest.skip("the simulator has one stream")
    tables, ids = pooled(device), torch.zeros(2, dtype=torch.int64, device=device)
    batch = KeyedJaggedTensor(["a", "b"], ids, torch.ones(2, device=device), torch.ones_like(ids))
    tables(batch)
    gpu.synchronize()
    with gpu.stream(gpu.Stream()):
        gpu._sleep(10**8)  # a kernel on any other stream would read the ids too soon
        ids.fill_(7)
        out = tables(batch)["a"]
    gpu.synchronize()
    assert_same(out[0], tables.embedding_bags["a"].weight[7])
