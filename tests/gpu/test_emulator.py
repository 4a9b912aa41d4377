"""The emulator gives the answers that a GPU would, and reports the mistakes that Triton's interpreter lets pass."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from tests.gpu.simulator import driver, ptx

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="Triton is interpreting, and compiles nothing")


def emulate(compiled, grid, arguments):
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    ptx.run(compiled, grid, arguments, [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors])


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """Puts back afterwards whichever driver the other tests use, with its settings."""
    monkeypatch.setattr(triton.runtime.driver, "_active", driver.DRIVER)
    monkeypatch.setattr(driver.DRIVER, "capability", driver.DRIVER.capability)
    monkeypatch.setattr(driver.DRIVER, "launch", emulate)
    torch.manual_seed(0)
    return driver.DRIVER


@triton.jit
def pool(table, offsets, out, longest):
    """Sums runs of rows, and stores them transposed so that they change layout."""
    bags, columns = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 64)
    row, stop = tl.load(offsets + bags), tl.load(offsets + bags + 1)
    tl.atomic_max(longest, tl.max(stop - row))
    total = tl.zeros((32, 64), tl.float32)
    while tl.max(stop - row) > 0:
        total += tl.load(table + row[:, None] * 64 + columns, (row < stop)[:, None], 0)
        row += 1
    tl.store(out + tl.program_id(0) * 2048 + columns * 32 + tl.arange(0, 32)[:, None], total)


@pytest.mark.parametrize("capability", [80, 90])
def test_blocks_loop_reduce_and_exchange_values(gpu, capability):
    gpu.capability = capability
    lengths = torch.randint(5, (70 * 32,)) * torch.randint(3, (70,)).repeat_interleave(32)
    offsets = torch.cat([torch.tensor([0]), lengths.cumsum(0)])
    table, out = torch.randn(offsets[-1], 64).half(), torch.empty(70, 64, 32).half()
    pool[(70,)](table, offsets, out, longest := torch.tensor(0))
    expected = torch.segment_reduce(table.float(), "sum", offsets=offsets).half()
    assert torch.equal(out, expected.view(70, 32, 64).mT)
    assert longest == lengths.max()


@triton.jit
def integers(x, y, out):
    i = tl.arange(0, 512)
    a, b = tl.load(x + i), tl.load(y + i)
    tl.store(out + i, a // b)  # branches, to divide small 64-bit numbers as 32-bit ones
    tl.store(out + 512 + i, a % 7)
    tl.store(out + 1024 + i, (a >> 3 & 15) * b ^ a << (b & 7))
    tl.store(out + 1536 + i, tl.cumsum(a, 0))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integers(dtype):
    a, b = (torch.randint(-(2**62), 2**62, (2, 512)) >> torch.randint(56, (2, 512)) | 1).to(dtype)
    integers[(1,)](a, b, out := a.new_empty(4, 512))
    expected = a.div(b, rounding_mode="trunc"), a.fmod(7), (a >> 3 & 15) * b ^ a << (b & 7), a.cumsum(0).to(dtype)
    assert torch.equal(out, torch.stack(expected))


@triton.jit
def choose(x):
    """LLVM makes a table of jumps of this."""
    number, at = tl.load(x + tl.program_id(0)), x + tl.program_id(0)
    for case in tl.static_range(6):
        if number == case:
            for _ in tl.static_range(case + 1):
                tl.atomic_add(at, 10, sem="relaxed")


def test_blocks_jump_through_a_table(gpu):
    choose[(8,)](x := torch.tensor([5, 0, 3, 7, 1, 4, -1, 2]))
    assert "brx.idx" in gpu.kernels[-1].ptx
    assert x.tolist() == [65, 10, 43, 7, 21, 54, -1, 32]


@triton.jit
def floats(x, out):
    a, b, c = tl.load(x), tl.load(x + 1), tl.load(x + 2)
    tl.store(out, tl.fma(a, b, c))
    tl.store(out + 1, tl.maximum(a, b))
    tl.store(out + 2, a.to(tl.bfloat16))
    tl.store(out + 3, a.to(tl.float16, fp_downcast_rounding="rtz"))
    tl.store(out + 4, a.to(tl.int32))


@pytest.mark.parametrize(
    ("operands", "expected"),
    [
        ([1 + 2**-12, 1 + 2**-12, 2**-60], [1 + 2**-11 + 2**-23, 1 + 2**-12, 1, 1, 1]),  # f64 would round to a tie
        ([-1 - 3 * 2**-8, 0, 0], [0, 0, -1 - 2**-6, -1 - 3 * 2**-8, -1]),
        ([2**40, 1, 0], [2**40, 2**40, 2**40, 65504, 2**31 - 1]),
        ([torch.nan, 2, 0], [torch.nan, 2, torch.nan, torch.nan, 0]),
    ],
)
def test_floats_round_as_a_gpu_does(operands, expected):
    floats[(1,)](torch.tensor(operands, dtype=torch.float32), out := torch.empty(5, dtype=torch.float64))
    torch.testing.assert_close(out, out.new_tensor(expected), rtol=0, atol=0, equal_nan=True)


def test_arithmetic_gives_a_gpus_nan():
    floats[(1,)](torch.tensor([torch.inf, 0, 0]), out := torch.empty(5, dtype=torch.float64))
    assert out.float().view(torch.int32)[0] == 0x7FFF_FFFF


@triton.jit(do_not_specialize=["start", "step"])
def copy(source, target, start: tl.int32, step: tl.int32):
    i = tl.arange(0, 512)
    tl.store(
        target + tl.program_id(0) * step + i, tl.load(source + tl.multiple_of(start + tl.program_id(0) * 512, 4) + i)
    )


def test_a_wrong_hint_is_caught():
    copy[(1,)](torch.rand(516), torch.empty(512), 4, 0)
    with pytest.raises(ptx.Fault, match=r"copy at .*test_emulator.py:\d+, `ld.global.v4.* misaligned"):
        copy[(1,)](torch.rand(516), torch.empty(512), 2, 0)


def test_an_access_out_of_bounds_is_caught():
    with pytest.raises(ptx.Fault, match=r"st.global.* outside every allocation"):
        copy[(1,)](torch.rand(512), torch.empty(511), 0, 0)


def test_a_race_between_blocks_is_caught():
    copy[(2,)](torch.ones(1024), torch.empty(1023), 0, 511)  # both write the same value
    with pytest.raises(ptx.Fault, match="race"):
        copy[(2,)](torch.rand(1024), torch.empty(1023), 0, 511)
    x = torch.rand(1536)
    with pytest.raises(ptx.Fault, match="two blocks race"):
        copy[(2,)](x, x[512:], 0, 512)


@triton.jit
def reverse(x, barrier: tl.constexpr):
    values = tl.load(x + tl.arange(0, 128))
    if barrier:
        tl.debug_barrier()
    tl.store(x + 127 - tl.arange(0, 128), values)


def test_a_race_between_warps_is_caught():
    reverse[(1,)](x := torch.arange(128), barrier=True)
    assert torch.equal(x, torch.arange(128).flip(0))
    with pytest.raises(ptx.Fault, match="two warps"):
        reverse[(1,)](x, barrier=False)


@pytest.mark.parametrize(
    ("known", "unknown"), [("st.global", "st.async.global"), ("%tid.x", "%clock"), ("ret", "trap")]
)
def test_nothing_unknown_is_ignored(gpu, known, unknown):
    gpu.launch = lambda compiled, *rest: emulate(replace(compiled, ptx=compiled.ptx.replace(known, unknown)), *rest)
    with pytest.raises(ptx.Fault, match="the emulator"):
        reverse[(1,)](torch.arange(128), barrier=True)


def test_the_driver_refuses_what_cuda_does(gpu):
    x, gpu.launch = torch.empty(512), None
    with pytest.raises(ValueError, match="grid"):
        copy[(1, 2**16)](x, x, 0, 0)
    with pytest.raises(OverflowError, match="does not fit"):
        copy[(1,)](x, x, 2**31, 0)
