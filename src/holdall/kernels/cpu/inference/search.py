"""Frozen id maps: a binary search of sorted keys.

The searches of a group of ids, in whichever maps, take each step together. So their cache misses overlap.
"""

from collections.abc import Sequence
from typing import NamedTuple

from holdall.codegen import AddressOf, Array, Builder, Number, Record, Value, i32, i64, routine
from holdall.kernels.cpu.id_map import NO_ROW
from holdall.kernels.cpu.inference.team import Worker
from holdall.kernels.cpu.inference.views import View, parts

GROUP = 64  # more searches hide more latency, and fewer are easier to share among threads
STEP_CYCLES = 6  # of one halving


class Stretch(NamedTuple):
    """The ids from the first offset to the last, and their map. `keys` and `rows` are contiguous, and not empty."""

    keys: View
    rows: View
    offsets: View


class Slot(Record):
    """A stretch, in the form that the routine takes."""

    keys = AddressOf(i64)
    rows = AddressOf(i32)
    size = Number(i64)
    start = Number(i64)
    stop = Number(i64)


class Probe(Record):
    """One search. If the id is a key, it is among the `size` from `first`. Outside every stretch, the size is 0."""

    id = Number(i64)
    first = AddressOf(i64)
    size = Number(i64)
    slot = Number(i64)


def scratch_bytes(stretches: int) -> int:
    return GROUP * Probe.itemsize + stretches * Slot.itemsize


def search(k: Builder, worker: Worker, ids: View, stretches: Sequence[Stretch], out: View, cycles: int) -> None:
    """out = ids, with those of each stretch replaced by their rows. `cycles` is for one id."""
    slots = _slots(k, worker)
    for number, (keys, rows, offsets) in enumerate(stretches):
        start, stop = (offsets.load(place).to(i64) for place in (0, offsets.shape[0] - 1))
        slots[number].assign(keys=keys.address, rows=rows.address, size=keys.shape[0], start=start, stop=stop)
    _search_groups(k, worker, ids, out, k.constant(len(stretches), i64), k.constant(cycles, i64))


def _slots(k: Builder, worker: Worker) -> Array[Slot]:
    return Slot(k, (worker.scratch + scratch_bytes(0)).ir).onward()


@routine
def _search_groups(k: Builder, worker: Worker, ids: View, out: View, stretches: Value, cycles: Value) -> None:
    slots, probes = _slots(k, worker), Probe(k, worker.scratch.ir).onward()
    with worker.each(parts(ids.shape[0], GROUP), GROUP * cycles) as group:
        start, largest = group * GROUP, k.variable(1)
        count = (ids.shape[0] - start).minimum(GROUP)
        with k.loop(count) as place:
            probes[place].assign(id=ids.load(start + place).to(i64), first=slots[0].keys, size=0, slot=0)
        with k.loop(stretches) as number:
            slot = slots[number]
            with k.loop(slot.start.maximum(start), slot.stop.minimum(start + count)) as position:
                probes[position - start].assign(first=slot.keys, size=slot.size, slot=number)
                largest.set(largest.maximum(slot.size))
        with k.loop((largest - 1).bit_length()), k.each(probes, count) as probe:
            _halve(probe)
        with k.loop(count) as place:
            probe = probes[place]
            slot = slots[probe.slot]
            row = slot.rows[probe.first.as_number() - slot.keys.as_number() >> 3].to(i64)
            found = (probe.first[0] == probe.id).where(row, NO_ROW)
            out.store(start + place, None, (probe.size > 0).where(found, probe.id))


def _halve(probe: Probe) -> None:
    """It stays inside the keys, in whatever order they are."""
    half = probe.size >> 1
    first, size = probe.first + (probe.first[half] <= probe.id).where(half, 0), probe.size - half
    probe.assign(first=first, size=size)
    (first + (size >> 1)).prefetch()
