import numpy as np
import pytest

from holdall.codegen import (
    AddressOf,
    ArrayOf,
    Builder,
    Job,
    Number,
    Record,
    Target,
    f16,
    f32,
    generated,
    i32,
    i64,
    u32,
)


class Arrays(Job):
    source = AddressOf()
    result = AddressOf()
    count = Number(i64)


def run(body, source, result_dtype, result_size=None):
    """Compile `body(k, job)` as a kernel of its own, and give what it writes."""

    def kernel(k: Builder, spec: str, job: Arrays) -> None:
        body(k, job)

    result = np.zeros(len(source) if result_size is None else result_size, result_dtype)
    job = Arrays.new(source=source.ctypes.data, result=result.ctypes.data, count=len(source))
    generated(kernel).compiled(f"{body.__code__!r} {source.dtype} {np.random.default_rng().random()}").launch(job)
    return result


def mapped(function, source, types, result_dtype):
    def body(k, job):
        with k.loop(job.count) as i:
            job.result.view(types[1])[i] = function(job.source.view(types[0])[i])

    return run(body, source, result_dtype)


def builder():
    return Builder("f", [], Target.host())


def test_integer_operators_know_their_sign():
    def formula(x):
        return (x >> 3) + (x * 5 ^ 9) - (~x & 7 | x << 1) + 100 - x

    for type, dtype in [(i32, np.int32), (u32, np.uint32)]:
        numbers = np.array([0, 1, 77, -1, -(2**31), 2**31 - 1]).astype(dtype)
        assert np.array_equal(mapped(formula, numbers, (type, type), dtype), formula(numbers))
        assert np.array_equal(mapped(lambda x: x.to(i64), numbers, (type, i64), np.int64), numbers.astype(np.int64))
        assert np.array_equal(mapped(lambda x: (x < 5).to(i64), numbers, (type, i64), np.int64), numbers < 5)


def test_float_arithmetic_is_ieee_in_the_order_written():
    x = np.random.default_rng(0).normal(size=100).astype(np.float32)
    actual = mapped(lambda x: (1.0 - x * x + x) / abs(x).sqrt().maximum(0.5), x, (f32, f32), np.float32)
    assert np.array_equal(actual, (1 - x * x + x) / np.maximum(np.sqrt(abs(x)), 0.5))


def test_every_half_converts_both_ways(lanes):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = halves.astype(np.float32)
    assert np.array_equal(mapped(lambda x: x.to(f32), halves, (f16, f32), np.float32), exact, equal_nan=True)

    with np.errstate(all="ignore"):
        ties = (exact[:-1] + exact[1:]) / 2
        others = np.array([65519, 65520, 1e30, -1e30, 1e-30], np.float32)
        floats = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), others])
        expected = floats.astype(np.float16)
    assert np.array_equal(mapped(lambda x: x.to(f16), floats, (f32, f16), np.float16), expected, equal_nan=True)


@pytest.mark.parametrize("width", [1, 3, 4, 7, 16, 21])
def test_a_vector_of_any_length_touches_just_its_elements(width):
    def body(k, job):
        vector = job.source.view(f32).load(width)
        job.result.view(f32).store(vector * 2.0)
        job.result.view(f32)[width + 1] = vector.sum()

    source = np.arange(1, 40, dtype=np.float32)
    assert run(body, source, np.float32, width + 2).tolist() == [*source[:width] * 2, 0, source[:width].sum()]


def test_control_flow():
    def body(k, job):
        source, result = job.source.view(i64), job.result.view(i64)
        odd, even = k.variable(0), k.variable(0)
        with k.loop(job.count) as i:
            with k.when(source[i] < 0):
                k.continue_()
            with k.when(source[i] > 100):
                k.break_()
            with k.when(source[i] % 2 == 1):
                odd += source[i]
            with k.otherwise():
                with k.loop(0, source[i], 2):
                    even += 1
        result[0], result[1] = odd, even
        result[2] = k.first_where(0, 1000, lambda n: n * n >= 170)
        result[3] = k.first_where(0, 10, lambda n: n > 50)
        k.return_()
        result[4] = 1

    assert run(body, np.array([3, -5, 8, 7, 2, 101, 9]), np.int64, 5).tolist() == [10, 5, 14, 10, 0]


def test_records_have_one_layout_on_both_sides():
    class Item(Record):
        small = Number(i32)
        wide = Number(i64)
        real = Number(f32)

    class Items(Job):
        items = ArrayOf(Item)

    @generated
    def combine(k: Builder, count: int, job: Items) -> None:
        with k.each(job.items, count) as item:
            item.wide += item.small.to(i64) * item.real.to(i64)

    items = Item.array([Item.new(small=n, wide=2**40, real=3.0) for n in range(3)])
    combine.compiled(3).launch(Items.new(items=np.frombuffer(items, np.uint8).ctypes.data))
    assert [item.wide - 2**40 for item in items] == [0, 3, 6]
    with pytest.raises(AttributeError):
        Item.new(smal=1)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda k: k.constant(1, i32) + k.constant(1, i64), TypeError, "convert it"),
        (lambda k: k.constant(1, i32) * 0.5, TypeError, "not a value of i32"),
        (lambda k: k.constant(1, i32) + 2**32, OverflowError, "does not fit"),
        (lambda k: k.constant(1, i32) / 2, TypeError, "not defined"),
        (lambda k: bool(k.constant(1, i32) < 2), TypeError, "k.when"),
        (lambda k: k.constant(1, f32.vector(4)) + k.constant(1, f32.vector(8)), TypeError, "broadcast"),
        (lambda k: k.constant(1, f32).view(i64), TypeError, "sizes differ"),
        (lambda k: k.otherwise().__enter__(), RuntimeError, "straight after"),
    ],
)
def test_a_mistake_fails_while_the_kernel_is_built(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(builder())
