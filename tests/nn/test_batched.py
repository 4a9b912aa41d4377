"""`BatchedEmbeddingBags` against FBGEMM's table-batched embeddings."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torch import tensor
from torch.nn.functional import embedding_bag

import holdall
from holdall import BatchedEmbeddingBags
from tests.cases import config

SIZES = [[2, 1], [0, 3], [4, 2]]  # for each feature and rank


def pair(widths, table_map, optimizer=EmbOptimType.EXACT_SGD, **options):
    torch.manual_seed(0)
    specs = [(9, width, EmbeddingLocation.HOST, ComputeDevice.CPU) for width in widths]
    ours = BatchedEmbeddingBags(specs, table_map, **options)
    theirs = SplitTableBatchedEmbeddingBagsCodegen(specs, table_map, optimizer=optimizer, learning_rate=0.1, **options)
    for source, target in zip(ours.split_embedding_weights(), theirs.split_embedding_weights(), strict=True):
        target.copy_(source)
    return ours, theirs


def bags(count):
    offsets = torch.cat([tensor([0]), torch.randint(4, (count,)).cumsum(0)])
    return torch.randint(9, (int(offsets[-1]),)), offsets


@pytest.mark.parametrize("table_map", [None, [0, 0, 1]])
@pytest.mark.parametrize(("mode", "weighted"), [("SUM", False), ("SUM", True), ("MEAN", False), ("NONE", False)])
@pytest.mark.parametrize(("name", "kind"), [("SGD", "EXACT_SGD"), ("RowWiseAdagrad", "EXACT_ROWWISE_ADAGRAD")])
def test_three_steps(table_map, mode, weighted, name, kind):
    modules = pair([8, 8] if mode == "NONE" else [4, 8], table_map, EmbOptimType[kind], pooling_mode=PoolingMode[mode])
    optimizer = getattr(holdall.optim, name)(modules[0].parameters(), lr=0.1)
    for _ in range(3):
        (ids, offsets), results = bags(5 * len(table_map or [0, 1])), []
        weights = torch.randn(len(ids))
        for module in modules:
            own = weights.clone().requires_grad_() if weighted else None
            output = module(ids, offsets, own)
            output.backward(torch.linspace(-1, 2, output.numel()).view(output.shape))
            results.append([output, own.grad if weighted else None])
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(module.split_embedding_weights() for module in modules))


@pytest.mark.parametrize(
    ("options", "weighted"),
    [({"pooling_mode": PoolingMode.MEAN}, True), ({"weights_precision": SparseType.FP16}, False)],
)
def test_forward(options, weighted):
    modules, (ids, offsets) = pair([4, 8], None, **options), bags(10)
    weights = torch.randn(len(ids)) if weighted else None
    torch.testing.assert_close(*(module(ids.int(), offsets.int(), weights) for module in modules))


@pytest.mark.parametrize("mode", ["SUM", "MEAN"])
def test_a_batch_size_for_each_feature_and_rank(mode):
    modules, (ids, offsets) = pair([4, 8], [0, 0, 1], pooling_mode=PoolingMode[mode]), bags(12)
    outputs = [module(ids, offsets, batch_size_per_feature_per_rank=SIZES) for module in modules]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.backward(torch.linspace(-1, 2, len(output)))
    holdall.optim.SGD(modules[0].parameters(), lr=0.1).step()
    torch.testing.assert_close(*(module.split_embedding_weights() for module in modules))


def test_tables_in_any_order_and_of_any_width():
    torch.manual_seed(0)
    module, (ids, offsets) = BatchedEmbeddingBags([(9, 1), (9, 3)], [1, 0, 1]), bags(6)
    tables = module.split_embedding_weights()
    pooled = [embedding_bag(ids, table, offsets[:-1], mode="sum") for table in tables]
    torch.testing.assert_close(module(ids, offsets), torch.cat([pooled[1][:2], pooled[0][2:4], pooled[1][4:]], dim=1))


def test_configs_give_a_feature_for_each_name():
    module = BatchedEmbeddingBags([config("t", feature_names=["a", "b"], pooling="MEAN")], out_of_range="skip")
    table = module.split_embedding_weights()[0]
    output = module(tensor([1, 2, 99]), tensor([0, 2, 3, 3, 3]), batch_size_per_feature_per_rank=[[1, 1], [1, 1]])
    torch.testing.assert_close(output[:4], table[1:3].mean(0))
    assert module.skipped_ids() == {"0": 1, "1": 0}


@pytest.mark.parametrize(("mode", "shape"), [("SUM", (0, 8)), ("NONE", (0, 4))])
def test_no_rows(mode, shape):
    module = BatchedEmbeddingBags([(9, 4), (9, 4)], pooling_mode=mode)
    output = module(tensor([], dtype=torch.int64), tensor([0]))
    output.sum().backward()
    assert output.shape == shape


def call(offsets, sizes=None, ids=(1, 2), weights=None, **options):
    module = BatchedEmbeddingBags([(9, 4), (9, 4)], **options)
    return module(tensor(ids), tensor(offsets), weights, batch_size_per_feature_per_rank=sizes)


BAD = {
    "each of the 2 tables": lambda: call([0, 1, 2], feature_table_map=[0, 0]),
    "2 features need": lambda: call([0, 1, 2, 2]),
    "do not divide": lambda: call([0, 1, 2, 2], pooling_mode="NONE"),
    "closing offset": lambda: call([0, 1, 1], pooling_mode="NONE"),
    "id 9.*feature '1'.*9 rows": lambda: call([0, 1, 2], ids=(1, 9)),
    "need pooling": lambda: call([0, 1, 2], weights=torch.ones(2), pooling_mode="NONE"),
    "2 lists of one length": lambda: call([0, 1, 2], [[1], [1, 0]]),
    r"2 bags.*\[1, 2\]": lambda: call([0, 1, 2], [[1], [2]]),
    r"2 bags.*\[1, 0\]": lambda: call([0, 1, 2], [[1], [0]]),
    r"2 bags.*\[3, -1\]": lambda: call([0, 1, 2], [[3], [-1]]),
    "one width": lambda: BatchedEmbeddingBags([(9, 4), (9, 8)], pooling_mode="NONE"),
    "on the host": lambda: BatchedEmbeddingBags([(9, 4, EmbeddingLocation.DEVICE, ComputeDevice.CUDA)]),
    "its own pooling": lambda: BatchedEmbeddingBags([config("t")], pooling_mode="MEAN"),
    "at least one table": lambda: BatchedEmbeddingBags([]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message):
    with pytest.raises(holdall.HoldallError, match=message):
        BAD[message]()
