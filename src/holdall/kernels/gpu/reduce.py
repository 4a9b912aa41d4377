"""What else can be done with a gradient's distinct rows: list them, or take their norm."""

import triton.language as tl

from holdall.kernels.gpu.language import first_above, jit, kernel
from holdall.kernels.gpu.rows import addresses_of, store_rows
from holdall.kernels.gpu.runs import Runs, Table, each_run, read_table

_PARTS_AT_ONCE = tl.constexpr(1024)


@kernel
def list_rows(
    tables: tl.tensor, table_count: tl.tensor, keys: tl.tensor, order: tl.tensor, count: tl.tensor,
    terms: tl.tensor, carries: tl.tensor, top: tl.tensor, halted: tl.tensor,
    ranks: tl.tensor, gradients: tl.tensor, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """The sum of the run that starts at place `p` goes to row `ranks[p]` of `gradients`."""
    runs = Runs(tables, table_count, keys, order, count, terms, carries, top, halted)
    each_run(runs, _list, (ranks, gradients), SPEC)


@jit
def _list(
    listing: tl.tuple, number: tl.tensor, table: Table, place: tl.tensor, row: tl.tensor, live: tl.tensor,
    sums: tl.tensor, KIND: tl.constexpr,
) -> None:  # fmt: skip
    ranks, gradients = listing
    starts = addresses_of(gradients, tl.load(ranks + place, live, other=0) * table.width)
    store_rows(starts, live, table.width, sums, KIND.gradient)


@kernel
def sum_squares(
    tables: tl.tensor, table_count: tl.tensor, keys: tl.tensor, order: tl.tensor, count: tl.tensor,
    terms: tl.tensor, carries: tl.tensor, top: tl.tensor, halted: tl.tensor, parts: tl.tensor, SPEC: tl.constexpr,
) -> None:  # fmt: skip
    """Program `p` adds what it finds of table `t` to `parts[p + t]`, which no other does, since both only rise.
    In f64, a sum is finite exactly if all its elements are."""
    each_run(Runs(tables, table_count, keys, order, count, terms, carries, top, halted), _square, parts, SPEC)


@jit
def _square(
    parts: tl.tensor, number: tl.tensor, table: Table, place: tl.tensor, row: tl.tensor, live: tl.tensor,
    sums: tl.tensor, KIND: tl.constexpr,
) -> None:  # fmt: skip
    wide = sums.to(tl.float64)
    tl.atomic_add(parts + tl.program_id(0) + number, tl.sum(tl.sum(wide * wide, 1)), sem="relaxed")


@kernel
def add_parts(
    tables: tl.tensor, keys: tl.tensor, count: tl.tensor, tallest: tl.tensor, parts: tl.tensor, totals: tl.tensor
) -> None:
    """A program for each table."""
    number = tl.program_id(0)
    table = read_table(tables, number)
    start = first_above(keys, count, table.first_key - 1, 1)
    stop = first_above(keys, count, table.first_key + table.rows - 1, 1)
    part, last = start // tallest, tl.where(start < stop, tl.cdiv(stop, tallest), 0)
    total = tl.zeros((_PARTS_AT_ONCE,), tl.float64)
    while part < last:
        some = part + tl.arange(0, _PARTS_AT_ONCE)
        total += tl.load(parts + number + some, some < last, other=0.0)
        part += _PARTS_AT_ONCE
    tl.store(totals + number, tl.sum(total))
