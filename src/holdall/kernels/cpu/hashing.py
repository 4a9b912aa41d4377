"""XXH64 with seed 0, of many byte strings at once. Saved models depend on these values never changing."""

import numpy as np
from numpy.typing import NDArray

from holdall.codegen import AddressOf, Builder, Job, Number, Pointer, Value, generated, i64, u8, u32, u64
from holdall.errors import InputError

_P1, _P2, _P3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
_P4, _P5 = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5


def xxh64(offsets: NDArray[np.integer], data: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """The hash of each `data[offsets[i]:offsets[i + 1]]`, which is how Arrow lays out text."""
    bounds, data = np.ascontiguousarray(offsets, np.int64), np.ascontiguousarray(data, np.uint8)
    if bounds.ndim != 1 or not bounds.size or bounds[0] < 0 or bounds[-1] > data.size or (np.diff(bounds) < 0).any():
        raise InputError(f"the offsets of a text column must rise within its {data.size} bytes")
    hashes = np.empty(bounds.size - 1, np.uint64)
    job = Strings.new(offsets=bounds.ctypes.data, data=data.ctypes.data, hashes=hashes.ctypes.data, count=hashes.size)
    hash_strings.compiled(None).launch(job)
    return hashes


class Strings(Job):
    offsets = AddressOf(i64)
    data = AddressOf(u8)
    hashes = AddressOf(u64)
    count = Number(i64)


@generated
def hash_strings(k: Builder, spec: None, job: Strings) -> None:
    offsets, data, hashes = job.offsets, job.data, job.hashes
    with k.loop(job.count) as i:
        hashes[i] = _hash(k, data + offsets[i], offsets[i + 1] - offsets[i])


def _hash(k: Builder, text: Pointer, size: Value) -> Value:
    state = k.variable(_P5, u64)
    with k.when(size >= 32):
        lanes = [k.variable(first % 2**64, u64) for first in (_P1 + _P2, _P2, 0, -_P1)]
        with k.loop(0, size & ~31, 32) as stripe:
            for number, lane in enumerate(lanes):
                lane.set(_absorb(lane, (text + stripe).view(u64)[number]))
        state.set(sum(_rotate(lane, bits) for lane, bits in zip(lanes, (1, 7, 12, 18), strict=True)))
        for lane in lanes:
            state.set((state ^ _absorb(0, lane)) * _P1 + _P4)
    state += size.to(u64)

    with k.loop(size & ~31, size & ~7, 8) as at:
        state.set(_rotate(state ^ _absorb(0, (text + at).view(u64)[0]), 27) * _P1 + _P4)
    with k.loop(size & ~7, size & ~3, 4) as at:
        state.set(_rotate(state ^ (text + at).view(u32)[0].to(u64) * _P1, 23) * _P2 + _P3)
    with k.loop(size & ~3, size) as at:
        state.set(_rotate(state ^ text[at].to(u64) * _P5, 11) * _P1)

    state.set((state ^ state >> 33) * _P2)
    state.set((state ^ state >> 29) * _P3)
    return state ^ state >> 32


def _absorb(lane: Value | int, word: Value) -> Value:
    return _rotate(lane + word * _P2, 31) * _P1


def _rotate(word: Value, bits: int) -> Value:
    return word << bits | word >> 64 - bits
