"""A small lookup that is like an earlier one, from the modules to the output in one native call.

It takes nothing on trust: it finds each table's weight anew, and declines if a tensor is of another kind, a table has
moved, or the batch is bad. The ordinary path then does the work, or words the error.
"""

import ctypes
from collections.abc import Iterable
from operator import or_
from typing import Any

from torch import Tensor

from holdall.codegen import (
    AddressOf,
    ArrayOf,
    Builder,
    Compiled,
    Inline,
    Number,
    Record,
    Value,
    current_target,
    generated,
    i64,
    u8,
)
from holdall.kernels.cpu.lookup import Feature, Lookup
from holdall.nn.cpu.reflection import Facts, Interface, Reflection, interface

_NAMES = "_parameters", "_rows_key"  # of a `Table`'s attributes
_TENSORS = 3  # at the start of a call's list: the ids, the offsets and the output. The modules follow


class Earlier(Record):
    api = Inline(Interface)
    kernel = AddressOf()
    features = ArrayOf(Feature)
    feature_count = Number(i64)
    facts = ArrayOf(Facts)  # of the ids, the offsets and each table
    table_count = Number(i64)
    key_count = Number(i64)
    parameters_name = Number(i64)
    key_name = Number(i64)


class Attempt(Lookup):
    """It starts as zeros."""

    succeeded = Number(i64)


@generated
def look_up_again(k: Builder, spec: None, earlier: Earlier, call: Value, job: Attempt) -> None:
    python, facts = Reflection(k, earlier.api), k.local(Facts)

    def require_as_before(number: Value | int) -> None:
        facts.blur()
        now, before = (each.words() for each in (facts, earlier.facts[number]))
        python.require((now ^ before).fold(or_) == 0)

    vectors = []
    for number in range(_TENSORS):
        python.describe(python.item(call, number), facts)
        python.require((facts.address != 0) | (facts.rows == 0))
        vectors.append((k.pointer(facts.address, u8), facts.rows))
        if number < 2:
            require_as_before(number)
    (ids, id_count), (offsets, offset_count), (out, samples) = vectors
    python.require(samples * earlier.key_count == offset_count - 1)

    python.require(python.length(call) == _TENSORS + earlier.table_count)
    with k.loop(earlier.table_count) as place:
        table = python.item(call, _TENSORS + place)
        parameters, key = (python.attribute(table, name) for name in (earlier.parameters_name, earlier.key_name))
        python.describe(python.entry(parameters, key), facts)
        require_as_before(2 + place)

    job.features = earlier.features
    job.assign(feature_count=earlier.feature_count, batch_size=samples, bag_count=offset_count - 1, out=out)
    job.batch.assign(ids=ids, id_count=id_count, offsets=offsets)
    k.call(earlier.kernel, job)
    job.succeeded = (job.batch.bad_offsets | job.batch.bad_ids == 0).to(i64)


_KEEPS_GIL = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object, ctypes.POINTER(Attempt.new))


class Encore:
    """For even batches with no sample weights, and at most so many ids and bags together."""

    def __init__(self, kernel: Compiled, features: Any, facts: bytes, keys: int, row: Tensor, most: int) -> None:
        """`facts` is the `fingerprint` of the earlier call, and `row` is like one sample's output."""
        known = ctypes.create_string_buffer(facts)
        tables = len(facts) // Facts.itemsize - 3
        places = kernel.address, ctypes.addressof(features), len(features), ctypes.addressof(known)
        self._earlier = ctypes.byref(Earlier.new(interface(), *places, tables, keys, *map(id, _NAMES)))
        self._kept, self._keys, self._most, self._target = (features, known), keys, most, current_target()
        self._new, self._width = row.new_empty, len(row)
        self._native = _KEEPS_GIL(look_up_again.compiled(None).address)

    def __call__(self, tables: Iterable[object], ids: Tensor, offsets: Tensor) -> Tensor | None:
        bags = offsets.numel() - 1
        if not 0 < bags <= self._most - ids.numel() or current_target() is not self._target:
            return None
        out, attempt = self._new(bags // self._keys, self._width), Attempt.new()
        self._native(self._earlier, [ids, offsets, out, *tables], attempt)
        return out if attempt.succeeded else None
