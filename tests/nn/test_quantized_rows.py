"""What quantizing does to numbers, and how they are looked up again."""

import ctypes
import math
import mmap
import subprocess
import sys

import pytest
import torch
from torch import nn

import holdall
from holdall import HoldallError
from tests.cases import QUANTIZED, Case, assert_near, assert_same, decoded, exactly, weights_of

INTEGERS = ["int8", "int4", "int2"]


def table_of(rows, format, device="cpu"):
    return holdall.quantize(nn.Embedding.from_pretrained(rows.to(device)), format)


def read(table):
    return table(torch.arange(table.num_embeddings, device=next(table.parameters()).device)).cpu()


@pytest.mark.parametrize("format", QUANTIZED[:4])
@pytest.mark.parametrize("width", [1, 7, 150])
def test_rows_are_near_their_floats_and_read_as_the_reference_does(device, lanes, format, width):
    torch.manual_seed(0)
    rows = torch.randn(40, width)
    table = table_of(rows, format, device)
    assert_near(read(table), decoded(table))
    if format == "fp8":
        assert_same(decoded(table), rows.to(torch.float8_e4m3fn).double())
    else:
        step = (rows.amax(1) - rows.amin(1))[:, None] / (2 ** int(format[3:]) - 1)
        rounding = 1e-6 if format == "int8" else 2.0**-10 * rows.abs().amax(1, keepdim=True)
        assert ((decoded(table) - rows).abs() <= step / 2 + rounding).all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.off_cpu(2)
def test_collections_of_mixed_formats_match_the_reference(device, lanes, seed):
    case = Case.draw(device, seed, [1, 7, 150], weighted=seed % 2 == 1)
    formats = {each.name: QUANTIZED[(seed + number) % 5] for number, each in enumerate(case.configs)}
    tables = holdall.quantize(case.tables(), formats)
    bags = next(bags for bags in iter(case.bags, None) if len(bags["a"]) > 2)
    batch = case.batch(bags)
    weights = exactly(batch.weights())
    pooled = tables(batch).values()
    expected = case.expected([*map(decoded, tables.embedding_bags.values())], bags, weights)
    assert_near(pooled, expected)
    if case.weighted:
        gradient = torch.randn_like(pooled)
        pooled.backward(gradient)
        expected.backward(gradient.cpu().double())
        assert_near(batch.weights().grad, weights.grad)


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.off_cpu(3)
def test_bags_with_padding_match_torch(device, format, mode):
    table = holdall.quantize(nn.EmbeddingBag(9, 7, mode=mode, padding_idx=-1, device=device), format)
    ids, offsets = torch.tensor([1, 8, 2, 8, 3, 3, 0]), torch.tensor([0, 3, 3, 4])
    expected = nn.functional.embedding_bag(ids, decoded(table), offsets, mode=mode, padding_idx=8)
    assert_near(table(ids.to(device), offsets.to(device)), expected)


@pytest.mark.off_cpu(0)
def test_a_long_bag_is_summed_as_precisely_as_floats_are(device):
    torch.manual_seed(0)
    table = holdall.quantize(nn.EmbeddingBag(1000, 150, mode="sum", device=device), "int8")
    of_floats = holdall.EmbeddingBag.from_pretrained(decoded(table).float().to(device), mode="sum")
    ids = torch.randint(1000, (1, 20_000))
    errors = [each(ids.to(device)).cpu() - decoded(table)[ids].sum(1) for each in (table, of_floats)]
    assert errors[0].norm() < 3 * errors[1].norm()


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
@pytest.mark.parametrize("format", QUANTIZED[:4])
@pytest.mark.parametrize("width", [1, 7, 150])
def test_nothing_is_read_past_the_last_row(lanes, format, width):
    table = table_of(torch.randn(3, width), format)
    (rows,), expected = table.parameters(), read(table)
    memory = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    rows.data = memory[mmap.PAGESIZE - rows.numel() : mmap.PAGESIZE].view(rows.shape).copy_(rows)
    assert_same(read(table), expected)


@pytest.mark.large
def test_fp8_rounds_every_fp16_number_as_torch_does(device, lanes):
    numbers = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    numbers = numbers[numbers.abs() <= 448].float()[:, None]
    table, expected = table_of(numbers, "fp8", device), numbers.to(torch.float8_e4m3fn)
    assert_same(table.weight_fp8.cpu(), expected.view(torch.uint8))
    assert_same(read(table), expected.float())


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.off_cpu(1)
def test_half_tables_quantize_as_their_floats_do_and_keep_their_output_dtype(device, format, dtype):
    rows = torch.randn(20, 7).to(dtype)
    table, of_floats = table_of(rows, format, device), table_of(rows.float(), format, device)
    assert_same(weights_of(table), weights_of(of_floats))
    assert_same(read(table), read(of_floats).to(dtype))


@pytest.mark.parametrize("format", INTEGERS)
def test_a_constant_row_comes_back(device, format):
    exact, inexact = torch.tensor([0.0, 1.0, -2.5, 65504.0]), torch.tensor([0.1, -0.1, 0.3, 1234.567, 1e-3])
    assert_same(read(table_of(exact[:, None].repeat(1, 7), format, device))[:, -1], exact)
    tolerance = {"rtol": 0, "atol": 0} if format == "int8" else {"rtol": 2.0**-20, "atol": 15 * 2.0**-25}
    torch.testing.assert_close(
        read(table_of(inexact[:, None].repeat(1, 7), format, device))[:, -1], inexact, **tolerance
    )


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
@pytest.mark.off_cpu(3)
def test_a_number_that_is_not_finite(device, format, number):
    for column in (0, 77, 149):
        model = nn.ModuleDict({"item": nn.Embedding(9, 150, device=device)})
        model.item.weight.data[[5, 7], column] = number
        with pytest.raises(HoldallError, match=f"row 5 of table 'item' holds {number}$"):
            holdall.quantize(model, format)


@pytest.mark.parametrize(("format", "largest"), [*zip(QUANTIZED, [2.0**126, 65504, 65504, 448, 65504], strict=True)])
@pytest.mark.off_cpu(2)
def test_the_ends_of_the_range(device, format, largest):
    rows = torch.tensor([[1.0] * 7, [-largest, *[largest] * 6]])
    torch.testing.assert_close(read(table_of(rows, format, device)), rows, rtol=2.0**-9, atol=0)
    for sign in (1, -1):
        rows[1, 3] = sign * largest * 1.01
        with pytest.raises(HoldallError, match=f"row 1 of table .* {format} holds no more than"):
            table_of(rows, format, device)


def test_a_table_that_would_round_to_zero(device):
    rows = torch.full((100, 7), 9e-4)
    for format, table in [("fp8", rows), ("fp16", rows * 1e-5), ("int4", rows * 1e-5)]:
        with pytest.raises(HoldallError, match=f"too small for {format}"):
            table_of(table, format, device)
    assert not read(table_of(rows * 0, "fp8", device)).any()
    rows[0] = 1.0  # as when most rows still have their first values
    assert read(table_of(rows, "fp8", device))[:2, 0].tolist() == [1, 0]


def test_threads_change_neither_the_rows_nor_the_error(threads):
    rows = torch.randn(30_000, 150)
    results = []
    for count in (1, 3):
        threads(count)
        results.append(weights_of(table_of(rows, "int4")))
    assert_same(*results)
    rows[[29_999, 15_001]] = math.nan
    with pytest.raises(HoldallError, match="row 15001 "):
        table_of(rows, "int4")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_no_second_float_table_is_made():
    program = """
import re, torch, holdall
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
def tables(rows): return holdall.EmbeddingBagCollection([holdall.EmbeddingBagConfig(rows, 64, "a", "fp16")])
holdall.quantize(tables(1), "int4")
model = tables(2**21)
before = peak()
small = holdall.quantize(model, "int4")
print((peak() - before) / next(small.parameters()).nbytes)
"""
    assert float(subprocess.check_output([sys.executable, "-c", program])) < 1.2


@pytest.mark.long
def test_rows_past_byte_2_to_the_32(device):
    """The float table is address space, of which a few pages are written. The int8 one takes 4.6 GB."""
    if device == "simulated":
        pytest.skip("quantizing 2**25 rows would take the simulator hours")
    rows, width, ids = 2**25 + 100, 128, [5, 2**24 + 5, 2**25 + 99]
    memory = mmap.mmap(-1, rows * width * 2, flags=mmap.MAP_PRIVATE)
    floats = torch.frombuffer(memory, dtype=torch.float16).view(rows, width)
    floats[ids, -1] = torch.tensor([255.0, 510.0, 1020.0]).half()
    assert_same(
        table_of(floats, "int8", device)(torch.tensor(ids, dtype=torch.int32, device=device)).cpu(), floats[ids]
    )
