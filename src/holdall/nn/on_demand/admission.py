"""Giving rows to the ids that a batch has brought. See `kernels/cpu/id_map.py`."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from holdall.codegen import Compiled, Type
from holdall.errors import TableFullError
from holdall.kernels.cpu import id_map
from holdall.nn.lazy_gradient import LazyGradient
from holdall.nn.on_demand.directory import Directory
from holdall.nn.on_demand.files import Numbers
from holdall.nn.on_demand.row_map import ENTRIES_AN_ID, ENTRY


class Wanting(NamedTuple):
    """A table that did not find some ids."""

    directory: Directory
    weight: Tensor
    readings: Numbers  # an `id_map.Reading` in each row
    missed: int


def admit(tables: Sequence[Wanting], ids: Tensor, id_type: Type) -> None:
    """If any table has no room, this raises and none has changed."""
    total = sum(table.missed for table in tables)
    seen, entries, fresh = (
        np.zeros(ENTRIES_AN_ID * total, ENTRY),
        np.empty((2, total), ENTRY),
        np.empty((2, total), np.int64),
    )
    intakes, first, starts = (id_map.Intake.new * len(tables))(), 0, []
    bases = [each.ctypes.data for each in (seen, *entries, *fresh)]
    for intake, (directory, _, readings, missed) in zip(intakes, tables, strict=True):
        assert directory.map is not None
        intake.map, intake.readings, intake.reading_count = directory.map.address, readings.ctypes.data, len(readings)
        intake.seen = bases[0] + ENTRIES_AN_ID * first * ENTRY.itemsize, ENTRIES_AN_ID * missed
        intake.newcomers, intake.victims = bases[1] + first * ENTRY.itemsize, bases[2] + first * ENTRY.itemsize
        intake.fresh_ids, intake.fresh_rows = bases[3] + first * 8, bases[4] + first * 8
        starts.append(first)
        first += missed

    def launch(kernel: Compiled, some: Any) -> None:
        job = id_map.Admission.new(ids=ids.data_ptr(), intakes=ctypes.addressof(some), intake_count=len(some))
        kernel.launch(job, torch.get_num_threads() if total >= id_map.SERIAL_IDS // 4 and len(some) > 1 else 1)

    launch(id_map.survey.compiled(id_type), intakes)
    kernel, pins = id_map.admit.compiled(None), []
    try:
        for intake, table in zip(intakes, tables, strict=True):
            pins.append(_make_room(table, intake))
        if any(intake.wanted for intake in intakes):
            launch(id_map.choose.compiled(None), intakes)
        for intake, table, own in zip(intakes, tables, pins, strict=True):
            if intake.found < intake.wanted:
                _refill_heap(table, intake, own[0])
                launch(id_map.choose.compiled(None), (id_map.Intake.new * 1).from_buffer(intake))
            if intake.found < intake.wanted:
                raise _full(table, intake, "the rest are in this batch or have a gradient pending. Step more often, or")
    except BaseException:
        for table in tables:
            table.directory.map.drop_heap()  # type: ignore[union-attr]
        raise

    launch(kernel, intakes)
    for intake, (directory, weight, _, _), start in zip(intakes, tables, starts, strict=True):
        if (map := directory.map) is not None and intake.due:
            new_ids, rows = fresh[:, start : start + intake.due]
            directory.begin(weight, rows, new_ids)
            directory.note_fresh(rows.copy())
            map.admissions, map.evictions = map.admissions + intake.due, map.evictions + intake.wanted
            if intake.wanted and isinstance(gradient := weight.grad, LazyGradient):
                gradient.note_evictions()


def _make_room(table: Wanting, intake: Any) -> tuple[list[Numbers], object]:
    """The pinned rows, and what else the kernel will read."""
    directory, map = table.directory, table.directory.map
    assert map is not None
    directory.require_fit(table.weight)
    intake.wanted = max(0, len(map) + intake.due - map.capacity)
    if intake.wanted and map.options.evict is None:
        raise _full(table, intake, "it may not evict. Choose evict='lru' or 'lfu', or")
    map.make_room(intake.due)
    directory.reserve(table.weight, range(len(map), len(map) + intake.due - intake.wanted))
    if not intake.wanted:
        return [], None
    pinned = [*directory.pins.rows(table.weight)]
    spans = np.array([(rows.ctypes.data, len(rows)) for rows in pinned], np.int64)
    intake.pins, intake.pin_count, intake.pinned = spans.ctypes.data, len(spans), map.pinned().ctypes.data
    return pinned, spans


def _refill_heap(table: Wanting, intake: Any, pinned: list[Numbers]) -> None:
    table.directory.map.refill_heap(intake.wanted + sum(map(len, pinned)))  # type: ignore[union-attr]


def _full(table: Wanting, intake: Any, reason: str) -> TableFullError:
    directory = table.directory
    return TableFullError(
        f"table {directory.config.name!r} is full: a batch brings {intake.due:,} new ids, and {directory.rows:,} rows "
        f"have room for {intake.due - intake.wanted + intake.found:,}, since {reason} raise num_embeddings"
    )
