"""Finding a batch's distinct rows, and what each one's gradient is made of, with no sort.

Two launches cover all tables. `scatter` deals each table's ids into parts by a hash of the id, so that equal ids
meet and one large table makes many tasks. `gather` takes one part at a time, chains its equal ids in a hash table
small enough to stay in cache, and passes the chains to the table's routine.

A chain's order depends on the batch alone, and so does the count of parts: threads change no result.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from holdall.codegen import (
    AddressOf,
    ArrayOf,
    Builder,
    Compiled,
    Inline,
    Job,
    Number,
    Record,
    Tasks,
    Value,
    f32,
    generated,
    i32,
    i64,
    u64,
)
from holdall.errors import InputError
from holdall.kernels.cpu.bags import Bag, Batch, Ids, Offsets, reciprocal
from holdall.kernels.cpu.buffers import borrow
from holdall.kernels.cpu.matrix import CACHE_LINE, Accumulator, Row, Tile, tiles

# Ids in a part. Large parts walk the output gradient in order; small ones keep the hash table in cache and share
# out well. So a batch is cut into about PARTS_WANTED parts, within these bounds.
PART_IDS = (512, 16384)
PARTS_WANTED = 32
MOST_PARTS = 256  # of one table: each is a stream that `scatter` writes to
CHUNK_IDS = 8192  # ids and bags in one task of `scatter`
SERIAL_IDS = 512  # below this, waking the other threads costs more than they save
TERMS_AHEAD = 8  # how far ahead a chain's gradients are prefetched

_END = -1  # of a chain


class Entry(Record):
    """One id of a batch, as `scatter` leaves it."""

    row = Number(i64)
    bag = Number(i32)
    factor = Number(f32)


class Source(Record):
    """Bags of one feature, with i64 ids and offsets, and the gradient of their pooled vectors."""

    batch = Inline(Batch)
    first_bag = Number(i64)
    bags = Number(i64)
    id_count = Number(i64)
    padding = Number(i64)
    mean = Number(i64)
    gradient = AddressOf(f32)
    stride = Number(i64)
    scale = Number(f32)
    # Filled in by `Grouping`:
    chunks = Number(i64)
    first_entry = Number(i64)
    first_bound = Number(i64)


class Table(Record):
    routine = AddressOf()
    argument = AddressOf()
    rows = Number(i64)
    first_source = Number(i64)
    source_count = Number(i64)
    parts = Number(i64)
    first_part = Number(i64)
    bounds_stride = Number(i64)


class Term(Record):
    """`factor` times the gradient of one bag."""

    gradient = AddressOf(f32)
    factor = Number(f32)
    next = Number(i32)


class Chain(Record):
    """The terms of one distinct row."""

    row = Number(i64)
    head = Number(i32)


class Workspace(Record):
    """One thread's memory. A routine is called with (its argument, a workspace, the count of chains, the part)."""

    slots = AddressOf(i32)  # the hash table: a chain's number plus one, or zero
    chains = ArrayOf(Chain)
    terms = ArrayOf(Term)
    row = AddressOf(f32)


class Work(Job):
    tables = ArrayOf(Table)
    table_count = Number(i64)
    sources = ArrayOf(Source)
    entries = ArrayOf(Entry)
    bounds = AddressOf(i64)  # for each chunk, where its entries of each part start, and where the last one stops
    sizes = AddressOf(i64)  # the count of entries in each part
    workspaces = ArrayOf(Workspace)


@generated
def scatter(k: Builder, spec: None, job: Work) -> None:
    """Sort each chunk's ids by part, with a counting sort, which keeps their order."""
    tasks, entries = Tasks(k, job), job.entries
    with k.each(job.tables, job.table_count) as table:
        parts = table.parts
        with k.each(job.sources + table.first_source, table.source_count) as source:
            offsets = Offsets(k, source.batch, i64, source.first_bag)
            ids = Ids(k, source.batch, i64, table.rows, source.padding)
            with tasks.claim(source.chunks) as chunk:
                first, last = offsets.piece(chunk, source.chunks, source.bags)
                bounds = job.bounds + source.first_bound + chunk * table.bounds_stride
                cursors = bounds + 1  # first each part's count, then where it starts, and in the end where it stops

                cursors.fill_with_zeros(parts)
                with k.loop(*offsets.extent(first, last)) as position:
                    cursors[_part_of(ids.row_or_continue(position), parts)] += 1

                start = k.variable(source.first_entry + offsets[first] - offsets[0])
                bounds[0] = start
                with k.loop(parts) as part:
                    count, cursors[part] = cursors[part], start
                    start += count
                    (job.sizes + table.first_part + part).fetch_add(count)

                with offsets.bags(first, last) as bag:
                    with _each_id(k, source, ids, bag) as (row, factor):
                        cursor = cursors + _part_of(row, parts)
                        entries[cursor[0]].assign(row=row, bag=bag.number.to(i32), factor=factor)
                        cursor[0] += 1


@contextmanager
def _each_id(k: Builder, source: Source, ids: Ids, bag: Bag) -> Iterator[tuple[Value, Value]]:
    """The bag's rows, each with the factor on its share of the bag's gradient."""
    share, sample_weights = k.variable(source.scale), source.batch.sample_weights
    with k.when(source.mean != 0):
        share *= reciprocal(ids.count(bag))
    with k.loop(bag.start, bag.stop) as position:
        row, factor = ids.row_or_continue(position), k.variable(share)
        with k.when(~sample_weights.is_null()):
            factor *= sample_weights[position]
        yield row, factor


@generated
def gather(k: Builder, spec: None, job: Work) -> None:
    tasks, entries, workspace = Tasks(k, job), job.entries, job.workspaces[job.worker()]
    with k.each(job.tables, job.table_count) as table:
        with tasks.claim(table.parts) as part:
            chains = _ChainBuilder(k, workspace, job.sizes[table.first_part + part])
            with k.each(job.sources + table.first_source, table.source_count) as source:
                gradient, stride = source.gradient, source.stride
                with k.loop(source.chunks) as chunk:
                    bounds = job.bounds + source.first_bound + chunk * table.bounds_stride + part
                    with k.each(entries + bounds[0], bounds[1] - bounds[0]) as entry:
                        chains.add(entry.row).assign(
                            gradient=gradient + entry.bag.to(i64) * stride, factor=entry.factor
                        )
            k.call(table.routine, table.argument, workspace, chains.count, part)


class _ChainBuilder:
    """An open-addressing hash table from a row to its chain, at most a quarter full."""

    def __init__(self, k: Builder, workspace: Workspace, size: Value) -> None:
        self._k, self._slots, self._chains, self._terms = k, workspace.slots, workspace.chains, workspace.terms
        self._bits = (4 * size.maximum(1) - 1).bit_length()
        self._slots.fill_with_zeros(1 << self._bits)
        self._term_count, self.count = k.variable(0), k.variable(0)

    def add(self, row: Value) -> Term:
        """A new term, at the head of the row's chain."""
        k, chains = self._k, self._chains
        mixed = row.view(u64) * 0xBF58476D1CE4E5B9  # unrelated to the hash that these rows have in common
        slot = k.variable(((mixed ^ mixed >> 32) * 0x94D049BB133111EB >> (64 - self._bits).view(u64)).view(i64))
        # Whether a row is new cannot be predicted, so nothing branches on it: an empty slot stands for the next
        # free chain, which is made ready for this row in case it is needed.
        chains[self.count].assign(row=row, head=_END)

        def chain_at_slot() -> Value:
            return (self._slots[slot] == 0).where(self.count, self._slots[slot].to(i64) - 1)

        with k.while_(lambda: chains[chain_at_slot()].row != row):
            slot.set(slot + 1 & (1 << self._bits) - 1)
        number = chain_at_slot()
        self._slots[slot] = (number + 1).to(i32)
        self.count += (number == self.count).to(i64)

        term = self._terms[self._term_count].assign(next=chains[number].head)
        chains[number].head = self._term_count.to(i32)
        self._term_count += 1
        return term


def _part_of(row: Value, parts: Value) -> Value:
    return (row.view(u64) * 0x9E3779B97F4A7C15 >> 32).view(i64) * parts >> 32


class DistinctRows:
    """A routine's view of one part."""

    def __init__(self, k: Builder, workspace: Workspace, count: Value, width: int) -> None:
        self._k, self._count, self._width = k, count, width
        self._chains, self._terms, self.scratch = workspace.chains, workspace.terms, Row(workspace.row)
        self.first_tile = Tile(0, min(width, 256))  # worth a prefetch; the hardware's own takes over from there

    def peek(self, number: Value) -> Chain:
        return self._chains[number.minimum(self._count - 1)]

    def sum_gradient(self, number: Value, into: Row) -> Value:
        """Add up a chain's terms, and give its row."""
        k, chain = self._k, self._chains[number]
        row, head = chain.row, chain.head
        Row(self._terms[self.peek(number + TERMS_AHEAD).head].gradient).prefetch(self.first_tile)
        for tile in tiles(k, self._width):
            total, link = Accumulator(k, tile), k.variable(head)
            with k.while_(lambda link=link: link != _END):  # type: ignore[misc]
                term = self._terms[link]
                total.add(Row(term.gradient), term.factor)
                link.set(term.next)
            total.store(into)
        return row


class Gradient(NamedTuple):
    """One table's gradient, as `Source` structures."""

    rows: int
    width: int
    sources: Sequence[Any]


class Grouping:
    """The gradients of some tables, scattered into parts. Nothing outside it is written until `run`."""

    def __init__(self, gradients: Sequence[Gradient], threads: int) -> None:
        counts = [sum(source.id_count for source in gradient.sources) for gradient in gradients]
        if max(counts) >= 2**31 or any(source.bags >= 2**31 for each in gradients for source in each.sources):
            raise InputError("one step can take at most 2^31 ids of a table: call step() more often")
        self._threads = threads if sum(counts) >= SERIAL_IDS else 1
        part_ids = min(max(sum(counts) // PARTS_WANTED, PART_IDS[0]), PART_IDS[1])
        self.parts = [min(count // part_ids + (count < part_ids), MOST_PARTS) for count in counts]

        tables: list[Any] = []
        sources: list[Any] = []
        entries = bounds = first_part = 0
        for gradient, parts in zip(gradients, self.parts, strict=True):
            stride = parts + 1 + CACHE_LINE // i64.size  # threads count in their chunks' bounds: keep those apart
            tables.append(
                Table.new(0, 0, gradient.rows, len(sources), len(gradient.sources), parts, first_part, stride)
            )
            first_part += parts
            for source in gradient.sources:
                source.chunks = min((source.id_count + source.bags) // CHUNK_IDS + 1, source.bags)
                source.first_entry, source.first_bound = entries, bounds
                entries += source.id_count
                bounds += source.chunks * stride
                sources.append(source)

        self._tables, self._sources = Table.array(tables), Source.array(sources)
        self._entries = borrow(entries * Entry.itemsize)
        self._bounds, self._sizes = np.empty(bounds, np.int64), np.zeros(first_part, np.int64)
        self._widest = max(gradient.width for gradient in gradients)
        scatter.compiled(None).launch(self._job(), self._threads)
        if any(source.batch.bad_offsets for source in self._sources):
            raise InputError("the offsets of a table's gradient do not rise within its ids")

    def run(self, routines: Sequence[tuple[Compiled, Any]]) -> None:
        """Pass each table's chains to its routine, along with a structure of the routine's own kind."""
        for table, (routine, argument) in zip(self._tables, routines, strict=True):
            table.routine, table.argument = routine.address, ctypes.addressof(argument)
        most = int(self._sizes.max()) + 1
        sizes = (8 * most * i32.size, most * Chain.itemsize, most * Term.itemsize, self._widest * f32.size)
        starts = np.cumsum([0, *(size + -size % CACHE_LINE for size in sizes)]).tolist()
        memory = borrow(self._threads * starts[-1])
        base = memory.ctypes.data
        workspaces = Workspace.array(
            [Workspace.new(*(base + thread * starts[-1] + at for at in starts[:-1])) for thread in range(self._threads)]
        )
        gather.compiled(None).launch(self._job(ctypes.addressof(workspaces)), self._threads)

    def _job(self, workspaces: int = 0) -> Any:
        return Work.new(
            tables=ctypes.addressof(self._tables),
            table_count=len(self._tables),
            sources=ctypes.addressof(self._sources),
            entries=self._entries.ctypes.data,
            bounds=self._bounds.ctypes.data,
            sizes=self._sizes.ctypes.data,
            workspaces=workspaces,
        )
