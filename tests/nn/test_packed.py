"""Quantized rows go to and from torch, FBGEMM and TorchRec byte for byte."""

import pytest
import torch
from torch import nn

import holdall
from holdall import HoldallError
from tests.cases import QUANTIZED, assert_same, weights_of

ROWS, WIDTH = 3000, 24
IDS, OFFSETS = torch.arange(0, ROWS, 7, dtype=torch.int32), torch.tensor([0, 1, 1, 9, 400, 429], dtype=torch.int32)


@pytest.fixture
def floats():
    """Rows of many sizes, some off centre, some constant."""
    torch.manual_seed(0)
    rows = (torch.randn(ROWS, WIDTH) + torch.randn(ROWS, 1) ** 3) * 10 ** torch.empty(ROWS, 1).uniform_(-9, 0)
    rows[:100] = rows[:100, :1]
    return rows


def bag_of(rows, format):
    return holdall.quantize(nn.EmbeddingBag.from_pretrained(rows, mode="sum", include_last_offset=True), format)


def loaded(rows, format, *layout):
    table = bag_of(torch.empty(ROWS, WIDTH, device="meta"), format)
    table.load_packed_rows(rows, *layout)
    return table


def assert_same_sums(table, theirs):
    torch.testing.assert_close(table(IDS, OFFSETS), theirs, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("format", "name"), [("int8", "byte"), ("int4", "4bit"), ("int2", "2bit")])
def test_torch_prepack(lanes, floats, format, name):
    theirs, table = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(floats), bag_of(floats, format)
    assert_same(table.packed_rows("torch"), theirs)
    assert_same(weights_of(loaded(theirs, format, "torch")), weights_of(table))
    pool = getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets")
    assert_same_sums(table, pool(theirs, IDS, OFFSETS, include_last_offset=True))


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("alignment", [1, 16])
def test_fbgemm(floats, format, alignment):
    inference = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.tbe.utils import quantize_embs

    kind = SparseType(format)
    peer = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", ROWS, WIDTH, kind, inference.EmbeddingLocation.HOST)],
        device="cpu",
        output_dtype=SparseType.FP32,
        row_alignment=alignment,
    )
    peer.initialize_weights()
    peer.assign_embedding_weights([quantize_embs(floats, kind, kind.default_config() if format == "fp8" else None)])
    stride = inference.rounded_row_size_in_bytes(WIDTH, kind, alignment)
    theirs = peer.weights_host[: ROWS * stride].view(ROWS, stride)
    assert_same(bag_of(floats, format).packed_rows("fbgemm", alignment), theirs)
    table = loaded(theirs, format, "fbgemm", alignment)
    assert_same(table.packed_rows("fbgemm", alignment), theirs)
    assert_same_sums(table, peer(IDS, OFFSETS))

    table = bag_of(floats * 448 / floats.abs().max() / 1.001, format)  # FBGEMM itself would clamp fp8 to 240
    theirs.copy_(table.packed_rows("fbgemm", alignment))
    table.load_packed_rows(theirs, "fbgemm", alignment)
    each = torch.arange(ROWS + 1, dtype=torch.int32)
    torch.testing.assert_close(table(each[:-1], each), peer(each[:-1], each), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("format", ["int8", "int4", "int2"])
def test_torchrec(floats, format):
    torchrec = pytest.importorskip("torchrec")
    from torchrec.quant.embedding_modules import quantize_state_dict

    plain = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(ROWS, WIDTH, "a", feature_names=["a"])])
    plain.embedding_bags["a"].weight.data, weights, kind = floats, {}, torchrec.DataType[format.upper()]
    quantize_state_dict(plain, weights, {"a": kind})
    configs = [torchrec.EmbeddingBagConfig(ROWS, WIDTH, "a", kind, ["a"])]
    peer = torchrec.quant.EmbeddingBagCollection(configs, False, torch.device("cpu"), torch.float32, weights)
    theirs = peer.state_dict()["embedding_bags.a.weight"].view(torch.uint8)
    table = loaded(theirs, format, "fbgemm", 16)
    assert_same(table.packed_rows("fbgemm", row_alignment=16), theirs)
    assert_same_sums(table, peer(torchrec.KeyedJaggedTensor(["a"], IDS, offsets=OFFSETS)).values())


@pytest.mark.parametrize(
    ("format", "width", "arguments", "message"),
    [
        ("int8", 4, ["glow"], "'torch' or 'fbgemm', not 'glow'"),
        ("fp8", 4, ["torch"], "torch's prepacked rows are int8, int4 or int2"),
        ("int8", 4, ["torch", 16], "no row_alignment"),
        ("int8", 4, ["fbgemm", 0], "row_alignment must be a whole number"),
        ("int2", 6, ["torch"], "multiple of 4, not 6"),
    ],
)
def test_rows_that_a_layout_lacks(format, width, arguments, message):
    table = bag_of(torch.ones(2, width, device="meta"), format)
    with pytest.raises(HoldallError, match=message):
        table.packed_rows(*arguments)
    with pytest.raises(HoldallError, match=message):
        table.load_packed_rows(torch.zeros(2, 8, dtype=torch.uint8), *arguments)


def test_bad_rows_change_nothing(floats):
    floats[7] = 1e6
    table = bag_of(floats, "int8")
    good = table.packed_rows("torch")
    with pytest.raises(HoldallError, match=r"row 7 .* beyond the range of FBGEMM's fp16"):
        table.packed_rows("fbgemm")
    for bad in (good[1:], good[:, :-4], good.float(), good.to("meta"), good.numpy()):
        with pytest.raises(HoldallError, match=r"as uint8 \[3000, 32\] with memory"):
            table.load_packed_rows(bad, "torch")
    with pytest.raises(HoldallError, match=r"row 9 .* not finite"):
        table.load_packed_rows(good.index_fill(0, torch.tensor(9), 255), "torch")
    assert_same(table.packed_rows("torch"), good)
