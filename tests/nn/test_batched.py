"""`BatchedEmbeddingBags` against FBGEMM's table-batched embeddings."""

import pytest
import torch
from torch import tensor
from torch.nn.functional import embedding_bag

import holdall
from holdall import BatchedEmbeddingBags
from tests.cases import config, refused, weights_of

SIZES = [[2, 1], [0, 3], [4, 2]]  # for each feature and rank


@pytest.fixture
def fbgemm():
    return pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")


def pair(fbgemm, device, widths, table_map, mode="SUM", precision="FP32", optimizer="EXACT_SGD"):
    """Our tables on the device, and FBGEMM's on the CPU."""
    torch.manual_seed(0)
    specs = [(9, width, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for width in widths]
    options = {"pooling_mode": fbgemm.PoolingMode[mode], "weights_precision": fbgemm.SparseType[precision]}
    ours = BatchedEmbeddingBags(
        specs if device == "cpu" else [spec[:2] for spec in specs], table_map, device=device, **options
    )
    theirs = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        specs, table_map, optimizer=fbgemm.OptimType[optimizer], learning_rate=0.1, **options
    )
    for source, target in zip(ours.split_embedding_weights(), theirs.split_embedding_weights(), strict=True):
        target.copy_(source)
    return ours, theirs


def look_up(module, *inputs, **options):
    """Takes its inputs from the CPU, and gives its output there."""
    device = module.split_embedding_weights()[0].device
    return module(*(each if each is None else each.to(device) for each in inputs), **options).cpu()


def assert_same_tables(modules):
    torch.testing.assert_close(*(module.split_embedding_weights() for module in modules), check_device=False)


def bags(count):
    offsets = torch.cat([tensor([0]), torch.randint(4, (count,)).cumsum(0)])
    return torch.randint(9, (int(offsets[-1]),)), offsets


@pytest.mark.parametrize("table_map", [None, [0, 0, 1]])
@pytest.mark.parametrize(("mode", "weighted"), [("SUM", False), ("SUM", True), ("MEAN", False), ("NONE", False)])
@pytest.mark.parametrize(("name", "kind"), [("SGD", "EXACT_SGD"), ("RowWiseAdagrad", "EXACT_ROWWISE_ADAGRAD")])
@pytest.mark.off_cpu(2)
def test_three_steps(device, fbgemm, table_map, mode, weighted, name, kind):
    modules = pair(fbgemm, device, [8, 8] if mode == "NONE" else [4, 8], table_map, mode, optimizer=kind)
    optimizer = getattr(holdall.optim, name)(modules[0].parameters(), lr=0.1)
    for _ in range(3):
        (ids, offsets), results = bags(5 * len(table_map or [0, 1])), []
        weights = torch.randn(len(ids))
        for module in modules:
            own = weights.clone().requires_grad_() if weighted else None
            output = look_up(module, ids, offsets, own)
            output.backward(torch.linspace(-1, 2, output.numel()).view(output.shape))
            results.append([output, own.grad if weighted else None])
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(*results)
        assert_same_tables(modules)


@pytest.mark.parametrize(("options", "weighted"), [({"mode": "MEAN"}, True), ({"precision": "FP16"}, False)])
@pytest.mark.off_cpu(0)
def test_forward(device, fbgemm, options, weighted):
    modules, (ids, offsets) = pair(fbgemm, device, [4, 8], None, **options), bags(10)
    weights = torch.randn(len(ids)) if weighted else None
    torch.testing.assert_close(*(look_up(module, ids.int(), offsets.int(), weights) for module in modules))


@pytest.mark.parametrize("mode", ["SUM", "MEAN"])
def test_a_batch_size_for_each_feature_and_rank(device, fbgemm, mode):
    modules, (ids, offsets) = pair(fbgemm, device, [4, 8], [0, 0, 1], mode), bags(12)
    outputs = [look_up(module, ids, offsets, batch_size_per_feature_per_rank=SIZES) for module in modules]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.backward(torch.linspace(-1, 2, len(output)))
    holdall.optim.SGD(modules[0].parameters(), lr=0.1).step()
    assert_same_tables(modules)


def test_tables_in_any_order_and_of_any_width(device):
    torch.manual_seed(0)
    module, (ids, offsets) = BatchedEmbeddingBags([(9, 1), (9, 3)], [1, 0, 1], device=device), bags(6)
    tables = weights_of(module)
    pooled = [embedding_bag(ids, table, offsets[:-1], mode="sum") for table in tables]
    expected = torch.cat([pooled[1][:2], pooled[0][2:4], pooled[1][4:]], dim=1)
    torch.testing.assert_close(look_up(module, ids, offsets), expected)


def test_configs_give_a_feature_for_each_name(device):
    module = BatchedEmbeddingBags(
        [config("t", feature_names=["a", "b"], pooling="MEAN")], out_of_range="skip", device=device
    )
    table = weights_of(module)[0]
    output = look_up(
        module, tensor([1, 2, 99]), tensor([0, 2, 3, 3, 3]), batch_size_per_feature_per_rank=[[1, 1], [1, 1]]
    )
    torch.testing.assert_close(output[:4], table[1:3].mean(0))
    assert module.skipped_ids() == {"0": 1, "1": 0}


@pytest.mark.parametrize(("mode", "shape"), [("SUM", (0, 8)), ("NONE", (0, 4))])
def test_no_rows(device, mode, shape):
    module = BatchedEmbeddingBags([(9, 4), (9, 4)], pooling_mode=mode, device=device)
    output = look_up(module, tensor([], dtype=torch.int64), tensor([0]))
    output.sum().backward()
    assert output.shape == shape


def call(device, offsets, sizes=None, ids=(1, 2), weights=None, **options):
    module = BatchedEmbeddingBags([(9, 4), (9, 4)], device=device, **options)
    return look_up(module, tensor(ids), tensor(offsets), weights, batch_size_per_feature_per_rank=sizes)


BAD = {
    "each of the 2 tables": lambda device: call(device, [0, 1, 2], feature_table_map=[0, 0]),
    "2 features need": lambda device: call(device, [0, 1, 2, 2]),
    "do not divide": lambda device: call(device, [0, 1, 2, 2], pooling_mode="NONE"),
    "closing offset": lambda device: call(device, [0, 1, 1], pooling_mode="NONE"),
    "id 9.*feature '1'.*9 rows": lambda device: call(device, [0, 1, 2], ids=(1, 9)),
    "need pooling": lambda device: call(device, [0, 1, 2], weights=torch.ones(2), pooling_mode="NONE"),
    "2 lists of one length": lambda device: call(device, [0, 1, 2], [[1], [1, 0]]),
    r"2 bags.*\[1, 2\]": lambda device: call(device, [0, 1, 2], [[1], [2]]),
    r"2 bags.*\[1, 0\]": lambda device: call(device, [0, 1, 2], [[1], [0]]),
    r"2 bags.*\[3, -1\]": lambda device: call(device, [0, 1, 2], [[3], [-1]]),
    "one width": lambda _: BatchedEmbeddingBags([(9, 4), (9, 8)], pooling_mode="NONE"),
    "its own pooling": lambda _: BatchedEmbeddingBags([config("t")], pooling_mode="MEAN"),
    "at least one table": lambda _: BatchedEmbeddingBags([]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(device, message):
    with refused(message):
        BAD[message](device)


def test_a_spec_that_asks_for_another_place(fbgemm):
    with refused("on the `device`"):
        BatchedEmbeddingBags([(9, 4, fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)])
